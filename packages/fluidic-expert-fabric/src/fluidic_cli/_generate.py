"""`fluidic generate`: rank 0 answers the prompts, and the others serve their experts."""

import json
import sys
import textwrap
import time
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch
import transformers
from torch import Tensor

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import hub_options
from fluidic_cli._loading import first_messages, load_model, load_tokenizer, sampling_of
from fluidic_cli._prompt_file import read_prompts
from fluidic_expert_fabric.serving import Chat, End, Engine, Prompts, Refusal, Request, Text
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
    prompts = read_prompts(arguments.prompts) if arguments.prompts and seat.rank == 0 else None
    model = load_model(arguments, seat)
    if seat.rank == 0:
        tokenizer = load_tokenizer(arguments.model, **hub_options(arguments))
        if prompts is None:
            _answer(model, tokenizer, arguments)
        else:
            with fef.service(model):
                _answer_all(model, tokenizer, arguments, prompts)
    fef.close(model)


def _chat(arguments: Namespace, prompt: str) -> Chat:
    return Chat([*first_messages(arguments), {"role": "user", "content": prompt}], is_parsed=False)


def _answer_all(model: Any, tokenizer: Any, arguments: Namespace, prompts: dict[int, str]) -> None:
    """In batches. Each is printed once those before it are."""
    engine, sampling = Engine(model, tokenizer), sampling_of(arguments, model)
    requests, results = [], []
    for line, prompt in prompts.items():
        requests.append(Request([_chat(arguments, prompt)], sampling, arguments.max_new_tokens))
        try:
            (choice,) = engine.intake.choices(requests[-1], lambda *_: None)
        except Refusal as refusal:
            raise ValueError(f"Line {line} of {arguments.prompts}: {refusal}") from None
        results.append({"prompt": prompt, "text": "", "prompt_tokens": choice.prompt_length})
    start, printed, tokens = time.perf_counter(), 0, 0
    for number, event in engine.stream(requests):
        if isinstance(event, Text):
            results[number]["text"] = f"{results[number]['text']}{event.text}"
        elif isinstance(event, End):
            results[number] |= {"new_tokens": event.tokens, "finish_reason": event.reason}
            tokens += event.tokens
        while printed < len(results) and "new_tokens" in (result := results[printed]):
            text = f"{textwrap.indent(str(result['prompt']), '> ')}\n{result['text']}\n"
            text += "(cut off by the limit on tokens)\n" * (result["finish_reason"] == "length")
            print(json.dumps(result) if arguments.json else text, flush=True)
            printed += 1
    rate = tokens / (time.perf_counter() - start)
    print(f"{tokens} tokens at {rate:.1f} tokens per second, on {engine.runner.description}", file=sys.stderr)


def _answer(model: Any, tokenizer: Any, arguments: Namespace) -> None:
    ids = Prompts(tokenizer).ids_of(_chat(arguments, arguments.prompt), sys.maxsize)
    prompt = torch.tensor([ids], device=model.device)
    length = prompt.shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and length >= limit:
        raise ValueError(f"The prompt has {length} tokens, but the model takes {limit} in all. Shorten it.")
    sampling, settings = sampling_of(arguments, model), {"max_new_tokens": arguments.max_new_tokens}
    settings["do_sample"] = sampling.temperature != 0
    if settings["do_sample"]:
        given = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        settings |= {name: value for name, value in given.items() if value is not None}
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)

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
