"""`fluidic generate`: rank 0 answers the prompt, and the others serve their experts."""

import json
import sys
import time
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from torch import Tensor

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import hub_options, job_options, model_options
from fng import Rendezvous

_DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, quiet: bool) -> None:
        super().__init__(tokenizer, skip_prompt=True, **_DECODING)
        self.quiet = quiet
        self.times: list[float] = []  # of the prompt, and then of each new token

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        if not self.quiet:
            super().put(value)

    def end(self) -> None:
        if not self.quiet:
            super().end()


def run(arguments: Namespace, seat: Rendezvous) -> None:
    if seat.rank == 0:
        print(
            f"Loading {arguments.model} on {seat.world_size} rank{'s' * (seat.world_size > 1)}",
            file=sys.stderr,
        )
    else:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        enable_progress_bars()  # any rank may be the one that downloads a file
    model = fef.from_pretrained(
        arguments.model,
        dtype=arguments.dtype,
        device=arguments.device,
        **model_options(arguments),
        **job_options(arguments),
    )
    if seat.rank == 0:
        _answer(model, arguments)
    fef.close(model)


def _answer(model: Any, arguments: Namespace) -> None:
    tokenizer = load_tokenizer(arguments.model, **hub_options(arguments))
    prompt = torch.tensor([encode(tokenizer, arguments.prompt)], device=model.device)
    length = prompt.shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and length >= limit:
        raise ValueError(f"The prompt has {length} tokens, but the model takes {limit} in all. Shorten it.")
    settings = {"max_new_tokens": arguments.max_new_tokens}
    if arguments.temperature is not None:
        settings["do_sample"] = arguments.temperature > 0
    if arguments.temperature:
        settings["temperature"] = arguments.temperature

    streamer = _Streamer(tokenizer, quiet=arguments.json)
    new = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=streamer, **settings)[0, length:]
    start, first, last = streamer.times[0], streamer.times[1], streamer.times[-1]
    # The first token's time is mostly the prompt's, so it counts only when it is the only one.
    rate = (len(new) - 1) / (last - first) if len(new) > 1 else 1 / (first - start)
    stats = fef.stats(model)
    if arguments.json:
        result = {
            "text": tokenizer.decode(new, **_DECODING),
            "prompt_tokens": length,
            "new_tokens": len(new),
            "seconds_to_first_token": first - start,
            "tokens_per_second": rate,
            "ranks": fef.world_size(model),
            "stats": asdict(stats),
        }
        print(json.dumps(result, indent=2))
    else:
        print(
            f"The step is {'native' if stats.native else f'not native, because {stats.why_not_native}'}.",
            file=sys.stderr,
        )
        print(
            f"{len(new)} tokens at {rate:.1f} tokens per second, after {first - start:.2f} s for the prompt's {length}",
            file=sys.stderr,
        )


def load_tokenizer(name: str, **keywords: Any) -> Any:
    reason = "its files are missing"
    try:
        tokenizer = fef.load_tokenizer(name, **keywords)
        # Without files, transformers makes a tokenizer that knows only its special tokens.
        if len(tokenizer) > len(tokenizer.all_special_tokens) + 1:
            return tokenizer
    except (OSError, ValueError) as error:
        # Those of a GGUF file have a remedy of their own.
        if isinstance(error, fef.CheckpointError) and error.__cause__ is None:
            raise
        reason = str(error.__cause__ or error).partition("\n")[0]
    raise fef.CheckpointError(f"Cannot load the tokenizer of {name} ({reason}). Save it into the model's folder.")


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """The prompt in the chat template, if there is one. Control tokens that the user typed stay text."""

    def ids(text: str, **options: bool) -> list[int]:
        return list(tokenizer(text, **({"add_special_tokens": False} | options)).input_ids)

    def chat(text: str) -> str:
        turns = [{"role": "user", "content": text}]
        return str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))

    if not tokenizer.chat_template:
        return ids(prompt, add_special_tokens=True, split_special_tokens=True)
    as_text = ids(prompt, split_special_tokens=True)
    if as_text == ids(prompt):
        return ids(chat(prompt))
    before, _, after = chat("\0").partition("\0")
    return ids(before) + as_text + ids(after)
