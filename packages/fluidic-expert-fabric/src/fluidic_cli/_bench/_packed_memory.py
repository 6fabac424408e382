"""The peak memory of fresh ranks that load a model and run it."""

import json
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import hub_options, model_options
from fluidic_cli._bench import _llama_cpp
from fluidic_cli._bench._results import Memory
from fluidic_cli._memory import resident_bytes
from fluidic_cli._timing import random_tokens
from fluidic_expert_fabric.tooling import model_sizes
from fng.local import report_failure, run_job

_OWN, _RECIPE = ("int4", "int8"), "Q4_K_M"
FORMATS = (*_OWN, _RECIPE.lower())
_RANKS, _PROMPT, _FACTOR, _ALLOWANCE = 2, 128, 1.25, 200_000_000


def measure_packed_memory(arguments: Namespace) -> Iterator[Memory]:
    name, wanted = arguments.model, arguments.formats or FORMATS
    sizes = model_sizes(name, "bfloat16", **model_options(arguments))
    if sizes.expert_formats:
        yield _measure(" and ".join(sizes.expert_formats), name, model_options(arguments), sizes.model_class)
    else:
        for format in (each for each in _OWN if each in wanted):
            keywords = hub_options(arguments) | {"quantize": format, "quantize_dense": format}
            yield _measure(format, name, keywords, sizes.model_class)
    if arguments.source_gguf is None or _RECIPE.lower() not in wanted:
        return
    if _llama_cpp.is_installed():
        yield _measure(_RECIPE, _llama_cpp.quantized_file(arguments.source_gguf, _RECIPE), {}, sizes.model_class)
    else:
        print(f"left out the memory of {_RECIPE}, which llama.cpp makes: {_llama_cpp.INSTALL}", file=sys.stderr)


def _measure(label: str, name: str, keywords: dict[str, Any], model_class: str) -> Memory:
    return max(measure_peaks(f"{label}, worst rank", name, keywords, model_class), key=lambda memory: memory.ratio)


def measure_peaks(label: str, name: str, keywords: dict[str, Any], model_class: str, workers: str = "") -> list[Memory]:
    """By rank. With `workers`, all but rank 0 hold only experts, and look for their files there."""
    with tempfile.TemporaryDirectory() as folder:
        code = f"import sys, {__name__} as part; part.as_a_rank(*sys.argv[1:])"
        run_job([sys.executable, "-P", "-c", code, folder, name, json.dumps(keywords), model_class, workers], _RANKS)
        found = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(_RANKS)]
    return [Memory.of(f"peak with {label}", peak, int(_FACTOR * held) + _ALLOWANCE, 1) for peak, held in found]


def as_a_rank(folder: str, name: str, keywords: str, model_class: str, workers: str) -> None:
    """It writes its peak and the bytes of its weights into a file in the folder."""
    rank = os.environ["RANK"]
    name, dense = (workers, False) if workers and rank != "0" else (name, True)
    transformers.logging.disable_progress_bar()
    try:
        Path(folder, rank).write_text(
            json.dumps(_peak_and_weights(name, json.loads(keywords) | {"dense": dense}, model_class))
        )
    except Exception as error:
        report_failure(str(error))
        os._exit(1)


@torch.no_grad()
def _peak_and_weights(name: str, keywords: dict[str, Any], model_class: str) -> tuple[int, int]:
    with suppress(AttributeError):  # transformers imports a model's code on first use
        getattr(transformers, model_class)
    Path("/proc/self/clear_refs").write_text("5")  # which makes Linux forget the peak so far
    imports = resident_bytes(peak=False)
    model = fef.from_pretrained(name, dtype=torch.bfloat16, device="cpu", **keywords)
    (prompt,) = random_tokens(model.config.get_text_config().vocab_size, 1, _PROMPT)
    if keywords["dense"]:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, do_sample=False)
    stats = fef.stats(model)
    fef.close(model)
    return resident_bytes(peak=True) - imports, stats.expert_bytes + stats.dense_bytes
