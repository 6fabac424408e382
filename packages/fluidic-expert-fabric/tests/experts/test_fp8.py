"""The one expander of block-scaled FP8, against a plain loop over the blocks."""

import pytest
import torch

from fluidic_expert_fabric._experts import expand_fp8
from fp8_files import quantize


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(5, 7), (8, 12), (3, 9, 4), (0, 5, 7)], ids=str)
@pytest.mark.parametrize("powers_of_two", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_equals_the_plain_loop(shape, powers_of_two, dtype):
    values, scales, meant = quantize(torch.randn(shape), (4, 3), powers_of_two)
    assert torch.equal(expand_fp8(values, scales, (4, 3), dtype), meant.to(dtype))


@pytest.mark.quick
def test_gate_and_up_may_each_end_in_a_smaller_block():
    halves = [quantize(torch.randn(2, 5, 7), (4, 3), False) for _ in range(2)]
    values, scales, meant = (torch.cat(parts, 1) for parts in zip(*halves, strict=True))
    assert torch.equal(expand_fp8(values, scales, (4, 3)), meant)
