"""One expert layer in one process on all cores, through transformers' own module."""

import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from fluidic_cli._bench._limits import all_cores, layer_seconds
from fluidic_cli._bench._machine import cache_bytes, has_amx
from fluidic_cli._bench._results import Speed
from fluidic_cli._peer import IMPLEMENTATIONS
from fluidic_cli._timing import OURS, Race, race, random_routing

HIDDEN, WIDTH, EXPERTS, TOP_K = 1024, 512, 32, 8
WIDE = {"Mixtral": (4096, 14336, 8, 2), "DeepSeek-V3": (7168, 2048, 16, 8)}


def measure_layer(arguments: Namespace) -> Iterator[Speed]:
    for name, dtype, target, floor in (
        ("bf16", torch.bfloat16, 2, 1 if has_amx() else 1.5),
        ("fp32", torch.float32, 1.3, 1),
    ):
        sizes = HIDDEN, WIDTH, EXPERTS, TOP_K
        for tokens, result, limit in _races(sizes, dtype, arguments.tokens or (1, 16, 128, 512, 2048)):
            yield Speed.of(f"layer {name}, T={tokens}", result, target, limit, floor)


def measure_wide_layers(arguments: Namespace) -> Iterator[Speed]:
    for name, sizes in WIDE.items():
        for tokens, result, limit in _races(sizes, torch.bfloat16, arguments.tokens or (1, 128)):
            yield Speed.of(f"{name}'s layer bf16, T={tokens}", result, 1, limit)


def _races(
    sizes: tuple[int, int, int, int], dtype: torch.dtype, counts: Sequence[int]
) -> Iterator[tuple[int, Race, float]]:
    hidden, width, experts, top_k = sizes
    layers = itertools.cycle(cold_layers(dtype, hidden, width, experts))
    contenders = {each: partial(run_next, layers, each) for each in (OURS, *IMPLEMENTATIONS)}
    for tokens in counts:
        routing = partial(random_routing, torch.randn(tokens, hidden, dtype=dtype), experts, top_k)
        with all_cores():
            result = race(contenders, routing, budget=3, together=False, least=5)
        yield tokens, result, layer_seconds(tokens, *sizes, dtype)


def cold_layers(dtype: torch.dtype, hidden: int, width: int, experts: int, least: int = 4) -> list[Any]:
    """So many that each has left the cache before its next turn."""
    config = MixtralConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=experts)
    layer_bytes = 3 * hidden * width * experts * dtype.itemsize
    with torch.device("meta"):
        count = max(least if layer_bytes < 1 << 30 else 1, 4 * cache_bytes() // layer_bytes + 1)
        layers = [MixtralExperts(config) for _ in range(count)]
    for layer in layers:
        stacks = zip(layer.state_dict(), random_stacks(experts, hidden, width, dtype), strict=True)
        layer.load_state_dict(dict(stacks), assign=True)
    return layers


def random_stacks(experts: int, hidden: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    """All experts have the same values, which is quicker to make and as slow to use."""
    shapes = (1, 2 * width, hidden), (1, hidden, width)
    return [torch.empty(shape).uniform_(-0.05, 0.05).to(dtype).repeat(experts, 1, 1) for shape in shapes]


def run_next(layers: Iterator[Any], implementation: str, *inputs: Tensor) -> Tensor:
    layer = next(layers)
    layer.config._experts_implementation_internal = implementation
    y: Tensor = layer(*inputs)
    return y
