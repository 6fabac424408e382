"""A real model in bf16 across the ranks: its peak memory, decoding and prefill."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import job_options, memory_options, model_options
from fluidic_cli._bench._results import Memory, Speed
from fluidic_cli._bench._scrubbing import measure_scrubbing
from fluidic_cli._memory import resident_bytes
from fluidic_cli._peer import IMPLEMENTATIONS, all_to_all_twin
from fluidic_cli._timing import OURS, race, random_tokens
from fluidic_expert_fabric.tooling import model_sizes

_BATCHES, _CONTEXT = (1, 8), 16


def measure_model(arguments: Namespace, mesh: DeviceMesh) -> Iterator[Speed | Memory]:
    transformers.logging.disable_progress_bar()
    if formats := model_sizes(arguments.model, "bfloat16", **model_options(arguments)).expert_formats:
        raise ValueError(
            f"The part `model` runs transformers on the same weights, and it cannot run experts in {formats[0]}. "
            "Pass --quantize off to expand them, or --only quantized."
        )
    # That has also imported the model's code.
    imports = resident_bytes(peak=False)
    model = fef.from_pretrained(
        arguments.model,
        dtype=torch.bfloat16,
        device="cpu",
        **model_options(arguments),
        **job_options(arguments),
        **memory_options(arguments),
    )
    experts, ranks = len(fef.stats(model).rows_per_expert), fef.world_size(model)
    if experts % ranks:
        raise ValueError(f"The peer cannot split {experts} experts over {ranks} ranks. Use a divisor.")
    tokens = partial(random_tokens, model.config.vocab_size)
    lengths = arguments.tokens or (512,)

    # All of our work runs once before the peer's, whose buffers would count as our peak.
    with torch.no_grad():
        caches = {batch: model(*tokens(batch, _CONTEXT), logits_to_keep=1).cache for batch in _BATCHES}
        for batch, cache in caches.items():
            model(*tokens(batch, 1), cache=cache)
        for length in lengths:
            model(*tokens(1, length), logits_to_keep=1)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    by_rank: list[Any] = [None] * ranks
    dist.all_gather_object(by_rank, Memory.of("model, worst rank", resident_bytes(peak=True) - imports, weights, 1.2))
    yield max(by_rank, key=lambda memory: memory.ratio)

    models = {OURS: model} | {f"all-to-all {name}": all_to_all_twin(model, mesh, name) for name in IMPLEMENTATIONS}
    for batch, cache in caches.items():
        # The peers would turn our cache into one of transformers' own.
        plain = copy.deepcopy(cache)
        decoders = {name: partial(_decode, each, cache if name == OURS else plain) for name, each in models.items()}
        result = race(decoders, partial(tokens, batch, 1), budget=15, together=True, least=5)
        yield Speed.of(f"model decoding, batch {batch}", result, 2.5)
    for length in lengths:
        prefills = {name: partial(each, logits_to_keep=1) for name, each in models.items()}
        # Decoding has warmed every contender, and one prefill can take a minute.
        result = race(prefills, partial(tokens, 1, length), budget=30, together=True, least=1, warm_up=False)
        yield Speed.of(f"model prefill, T={length}", result, 2.5)
    yield measure_scrubbing(model, partial(_decode, model, caches[1], *tokens(1, 1)))
    fef.close(model)


def _decode(model: Any, cache: Any, tokens: torch.Tensor) -> None:
    model(tokens, cache=cache)
    cache.crop(-1)  # so that every step has the same context
