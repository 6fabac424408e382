"""Random layers in every packed format, which are the same in every process."""

import itertools
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from fluidic_cli._bench._machine import cache_bytes
from pim_moe_core.torch import QUANTIZED, Packed, moe, quantize

Sizes = tuple[int, int, int, int]  # H, F, the experts and top-k
# Rows are made once and then repeated, which is quicker to make and as slow to use.
_FRESH_ROWS = 384


class ColdLayers:
    """So many layers that each has left the cache before its next turn. A call runs the next."""

    def __init__(self, format: str, sizes: Sizes) -> None:
        first = random_layer(format, sizes)
        self.expert_bytes = sum(stack.nbytes for stack in first) // sizes[2]
        copies = (list(map(_copy_of, first)) for _ in range(cold_count(self.expert_bytes * sizes[2]) - 1))
        self._layers: Iterator[list[Any]] = itertools.cycle([first, *copies])

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = next(self._layers)
        return moe(x, expert_ids, weights, gate_up, down)


def cold_count(layer_bytes: int) -> int:
    return 4 * cache_bytes() // layer_bytes + 1


def random_layer(format: str, sizes: Sizes) -> list[Any]:
    """The stacks gate_up and down. "bf16" gives ordinary tensors."""
    hidden, width, experts, _ = sizes
    generator, stacks = torch.Generator().manual_seed(0), list[Any]()
    for outputs, inputs in (2 * width, hidden), (hidden, width):
        chosen = (torch.arange(experts * outputs) % _FRESH_ROWS).view(experts, outputs)
        if format == "bf16" or format in QUANTIZED:
            values = (torch.randn(_FRESH_ROWS, inputs, generator=generator) / inputs**0.5).bfloat16()
            rows = values if format == "bf16" else quantize(values, format)
        else:
            rows = _random_blocks(format, inputs, generator)
        stacks.append(rows.with_data(rows.data[chosen]) if isinstance(rows, Packed) else rows[chosen])
    return stacks


def _random_blocks(format: str, inputs: int, generator: torch.Generator) -> Packed:
    """Only llama.cpp quantizes to GGUF's types. So these are random blocks, picked for their sane scales."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (8192, size), dtype=torch.uint8, generator=generator)
    with np.errstate(all="ignore"):
        largest = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)).abs().amax(1)
    sane = blocks[(largest > 0.005) & (largest < 0.2)]
    chosen = torch.randint(len(sane), (_FRESH_ROWS, -(-inputs // weights)), generator=generator)
    return Packed(sane[chosen].flatten(1), format, inputs)


def _copy_of(stack: Packed | Tensor) -> Packed | Tensor:
    return stack.with_data(stack.data.clone()) if isinstance(stack, Packed) else stack.clone()
