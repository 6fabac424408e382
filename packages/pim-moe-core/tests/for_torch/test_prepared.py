"""The layer as a C function, for fng's engine."""

import ctypes
import itertools
import random

import pytest
import torch

from layers import random_layer, transposed
from packed_layers import EVERY_LOOP, random_packed
from pim_moe_core import cpu_paths, use_cpu_path
from pim_moe_core.torch import ClampedSwiGLU, Packed, PreparedLayer, moe


def run(handler, x, ids, weights, ends):
    y, ends, weights = torch.empty_like(x), torch.tensor(ends), weights.float()
    function = ctypes.CFUNCTYPE(ctypes.c_char_p, *[ctypes.c_void_p] * 8)(handler.function)
    addresses = (each.data_ptr() for each in (x, ids, weights, ends))
    return function(handler.context, *addresses, len(ends), ids.shape[1], y.data_ptr()) or y


@pytest.mark.quick
@pytest.mark.parametrize("path", cpu_paths())
@pytest.mark.parametrize(
    "kind", [torch.bfloat16, torch.float32, torch.float16, "transposed", "iq4_xs", "joined", *EVERY_LOOP], ids=str
)
def test_batches_that_share_a_call_get_the_bits_that_they_get_alone(kind, path):
    dtype, draw = kind if isinstance(kind, torch.dtype) else torch.bfloat16, random.Random(0)
    x, ids, weights, *stacks = random_layer(200, 512, 256, 4, 2, dtype)
    if kind == "joined":  # of formats whose loops change at different numbers of rows
        gate_up = Packed.joined(*(random_packed(format, 4, 256, 512)[0] for format in ("q6_k", "q4_k")))
        stacks = [gate_up, random_packed("q6_k", 4, 512, 256)[0]]
    elif isinstance(kind, str):
        stacks = [transposed(each) if kind == "transposed" else random_packed(kind, *each.shape)[0] for each in stacks]
    bias, gate = torch.randn(4, 512).to(dtype), ClampedSwiGLU(2.0)
    with use_cpu_path(path):
        handler = PreparedLayer().handler(dtype, *stacks, gate, down_bias=bias)
        for _ in range(6):
            ends = list(itertools.accumulate(draw.choice([1, 1, 2, 3, 5, 8, 20, 50]) for _ in range(4)))
            batches = zip(*(each[: ends[-1]].tensor_split(ends[:-1]) for each in (x, ids, weights)), strict=True)
            alone = torch.cat([moe(*batch, *stacks, activation=gate, down_bias=bias) for batch in batches])
            assert torch.equal(run(handler, x[: ends[-1]], ids, weights, ends), alone)


def test_it_follows_weights_that_move_and_reports_a_bad_id():
    x, ids, weights, gate_up, down = random_layer(3, 64, 32, 4, 2)
    prepared = PreparedLayer()
    first = prepared.handler(x.dtype, gate_up, down)
    assert prepared.handler(x.dtype, gate_up, down).context == first.context
    moved = prepared.handler(x.dtype, gate_up, down * 2)
    assert torch.equal(run(moved, x, ids, weights, [3]), 2 * run(first, x, ids, weights, [3]))
    assert b"expert id 4" in run(moved, x, ids * 0 + 4, weights, [3])
    assert prepared.handler(torch.bfloat16, gate_up, down) is None
