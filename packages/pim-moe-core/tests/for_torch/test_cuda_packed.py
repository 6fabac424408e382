"""Packed weights on CUDA tensors."""

import pytest
import torch

from emulator import DEVICE, on_a_gpu  # noqa: F401
from layers import assert_matches, every_dtype, random_layer
from packed_layers import EVERY_FORMAT, assert_layer_matches, random_packed
from pim_moe_core.torch import ClampedSwiGLU, _cuda_matmul, linear, moe, quantize


@pytest.mark.sanitized
@pytest.mark.quick
@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_weights_equal_an_independent_librarys_bit_for_bit(format):
    for shape in (2, 19, 768), (1, 37, 70):
        packed, values = random_packed(format, *shape)
        assert torch.equal(packed.to(DEVICE).dequantize().cpu(), values)


@every_dtype
def test_layer_and_gradients_equal_reference(dtype):
    assert_layer_matches(("int4",) * 3, (20, 96, 40, 5, 2), dtype, DEVICE)
    gate = ClampedSwiGLU(alpha=1.702, offset=1.0, interleaved=True)
    for options in {}, {"activation": gate}:
        assert_layer_matches(("fp8", "int4", "f16"), (20, 96, 40, 5, 2), dtype, DEVICE, **options)
    packed, values = random_packed("int4", 24, 64)
    x = torch.randn(2, 3, 64).to(dtype)
    assert_matches(linear(x.to(DEVICE), packed.to(DEVICE)).cpu(), x.double() @ values.double().T, dtype)


def test_only_the_experts_in_use_are_expanded_and_one_at_a_time(monkeypatch):
    x, _, weights, *stacks = random_layer(80, 64, 32, 9, 2, device=DEVICE)
    packed, expand, expanded = [quantize(stack, "int4") for stack in stacks], _cuda_matmul.expand, []
    assert all(each.device == x.device for each in packed)
    monkeypatch.setattr(
        _cuda_matmul, "expand", lambda stack, dtype: expanded.append(len(stack)) or expand(stack, dtype)
    )
    moe(x, torch.tensor([[1, 7]] * 80, device=DEVICE), weights, *packed)
    assert expanded == [1] * 4
