"""What the tests of the fused CUDA kernels share."""

import torch

from emulator import DEVICE
from layers import assert_matches, random_layer
from packed_layers import EVERY_FORMAT, random_packed
from pim_moe_core._formats import BLOCKS
from pim_moe_core.torch import ClampedSwiGLU, _cuda_few, _cuda_tiles, _packed, moe, reference

GPT_OSS = ClampedSwiGLU(0.7, 1.702, 1, interleaved=True)
READABLE = [each for each in EVERY_FORMAT if each not in ("f32", "f16", "bf16", "fp8_16x12")]


def assert_two_layers_match(shape, dtype):
    """A plain one, and one with biases, gpt-oss's gate and routing weights of its own dtype."""
    x, ids, weights, gate_up, down = random_layer(*shape, dtype, DEVICE)
    biases = {"gate_up_bias": gate_up[:, :, 0] * 8, "down_bias": down[:, :, 0] * 2}
    for some, options in (weights, {}), (weights.to(dtype), biases | {"activation": GPT_OSS}):
        y = moe(x, ids, some.masked_fill(ids < 0, torch.nan), gate_up, down, **options)
        assert_matches(y, reference.moe(x, ids, some, gate_up, down, **options), dtype)


def forget_grids():
    for cached in _packed._grid, _cuda_few._layer, _cuda_few._linear, _cuda_tiles._layer, _cuda_tiles._matmul:
        cached.cache_clear()


def has_long_blocks(format):
    return format in BLOCKS and BLOCKS[format][0] > 32


def shifted(tensor):
    """The same values, one element past an aligned address."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)


def packed_layer(format, tokens, hidden, width, experts, top_k, dtype):
    """The inputs, the packed stacks, and their values."""
    inputs = random_layer(tokens, hidden, 1, experts, top_k, dtype, DEVICE)[:3]
    stacks = random_packed(format, experts, 2 * width, hidden), random_packed(format, experts, hidden, width, seed=1)
    return inputs, *([each.to(DEVICE) for each in both] for both in zip(*stacks, strict=True))
