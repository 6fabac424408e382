"""What `generate`, `chat` and `serve` share: loading by the flags, and the part of the ranks without prompts."""

import os
import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any

import transformers
from huggingface_hub.utils import enable_progress_bars
from transformers.utils.peft_utils import find_adapter_config_file

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import LASTING, is_started_alone, job_options, memory_options, model_options
from fluidic_expert_fabric.serving import Sampling
from fng import Rendezvous
from fng.local import LEFT


def load_model(arguments: Namespace, seat: Rendezvous, rejoin: bool = False) -> Any:
    if arguments.adapter and not os.path.isfile(os.path.join(arguments.adapter, "adapter_config.json")):
        raise ValueError(f"There is no adapter_config.json in {arguments.adapter}. Pass a folder that PEFT has saved.")
    if (fronts := getattr(arguments, "fronts", 1)) > seat.world_size:
        raise ValueError(f"--fronts is {fronts}, but the job has only {seat.world_size} ranks. Pass no more than that.")
    if seat.rank == 0:
        print(f"Loading {arguments.model} on {seat.world_size} rank{'s' * (seat.world_size > 1)}", file=sys.stderr)
    elif is_started_alone(arguments):
        print(f"Rank {seat.rank} is loading its part of {arguments.model}", file=sys.stderr)
    else:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        enable_progress_bars()  # any rank may be the one that downloads a file
    how = {"dtype": arguments.dtype, "device": arguments.device} | model_options(arguments)
    how |= job_options(arguments) | memory_options(arguments)
    is_dense = seat.rank < fronts or _has_adapter(arguments)
    how |= {"dense": is_dense, "expert_device": arguments.expert_device, "rejoin": rejoin}
    if arguments.command in LASTING:
        how |= {"shares": arguments.shares, "cache_tokens": arguments.cache_tokens or arguments.max_context or 0}
    model = fef.from_pretrained(arguments.model, **how)
    return fef.load_adapter(model, arguments.adapter).eval() if arguments.adapter else model


def _has_adapter(arguments: Namespace) -> bool:
    """PEFT needs the whole model, also on a rank that runs only its experts."""
    if arguments.adapter:
        return True
    with suppress(OSError, ValueError):  # a worker needs no files, and a front says what is wrong with the name
        where = {"revision": arguments.revision, "local_files_only": is_started_alone(arguments)}
        return find_adapter_config_file(arguments.model, **where) is not None
    return False


def serve_experts(model: Any, arguments: Namespace) -> None:
    """Until the job ends. An error here must not end rank 0 too, which may go on, or else tells its users why not."""
    if is_started_alone(arguments):
        print(f"Rank {fef.rank(model)} serves its experts", file=sys.stderr)
    try:
        while fef.serve(model):
            pass
        if arguments.command != "serve" and is_started_alone(arguments) and 0 in fef.stats(model).lost_ranks:
            leave(model, "Rank 0 is lost. Start all ranks again.")
        fef.close(model)
    except Exception as error:
        leave(model, " ".join(str(error).split()))


def leave(model: Any, reason: str, status: int = LEFT) -> None:
    print(f"fluidic: Rank {fef.rank(model)} leaves. {reason}", file=sys.stderr, flush=True)
    os._exit(status)


def sampling_of(arguments: Namespace, model: Any) -> Sampling:
    """Greedy, unless the model's settings or a flag ask for sampling."""
    samples = model.generation_config.do_sample or arguments.top_p is not None
    temperature = 0 if arguments.temperature is None and not samples else arguments.temperature
    return Sampling(temperature, arguments.top_p, seed=arguments.seed)


def first_messages(arguments: Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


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
