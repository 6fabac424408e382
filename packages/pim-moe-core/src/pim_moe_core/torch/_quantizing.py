"""Making packed weights: from ordinary ones, and from the separate codes and scales that safetensors files hold."""

import math

import torch
from torch import Tensor

from fng.torch import check_tensor, dtype_name
from pim_moe_core._formats import BLOCKS, QUANTIZED, line_bytes, parts_of
from pim_moe_core.torch import _cpu
from pim_moe_core.torch._packed import Packed

_SCALES = {
    "int4": torch.bfloat16, "q4_0": torch.float16, "int4_f32": torch.float32, "mxfp4": torch.uint8,
    "int8": torch.bfloat16, "q8_0": torch.float16, "int8_f32": torch.float32,
}  # fmt: skip
_FP8_BLOCK, _FP8_MOST = 128, 448


def quantize(weights: Tensor, format: str) -> Packed:
    """Round a matrix [outputs, inputs], or a stack of them, to "int8", "int4", "mxfp4" or "fp8".

    The result lies on the same device, and has the same bytes on every machine.
    """
    if format not in QUANTIZED:
        raise ValueError(f"Cannot quantize to {format!r}. Use one of: {', '.join(QUANTIZED)}.")
    if not (isinstance(weights, Tensor) and weights.is_meta):
        stacked = isinstance(weights, Tensor) and weights.ndim != 2
        check_tensor("weights", weights, ("experts",) * stacked + ("outputs", "inputs"))
    dtype_name(weights.dtype)
    *stack, outputs, inputs = weights.shape
    packed = Packed(weights.new_empty(*stack, outputs, line_bytes(format, inputs), dtype=torch.uint8), format, inputs)
    if not weights.is_meta:
        sources, targets = (each if stack else each[None] for each in (weights.detach(), packed.data))
        for matrix, target in zip(sources, targets, strict=True):
            # A few rows at a time, which bounds the copies.
            step = _FP8_BLOCK * max(1, (1 << 13) // inputs)
            for rows, part in zip(matrix.split(step), target.split(step), strict=True):
                rows = rows.cpu().contiguous()
                part.copy_(_to_fp8(rows) if format == "fp8" else _cpu.quantize(rows, format))
    return packed


def from_codes(format: str, codes: Tensor, scales: Tensor, inputs: int) -> Packed:
    """Packed weights from their two parts, with no rounding.

    Args:
        format: MXFP4, FP8, or one of the integer formats with 4 or 8 bits and no min.
        codes: uint8 [..., outputs, bytes]. With 4 bits, the even weight is a byte's low nibble, and an integer code is
            8 more than its value. With 8, it is in two's complement.
        scales: [..., outputs, blocks], in the dtype that the format keeps.
    """
    scale_bytes = scales.contiguous().view(torch.uint8)
    if parts_of(format, inputs)[0].block:
        return Packed(torch.cat([codes, scale_bytes], -1), format, inputs)
    blocks, width = scales.shape[-1], BLOCKS[format][1] - scales.element_size()
    codes = torch.nn.functional.pad(codes, (0, blocks * width - codes.shape[-1])).unflatten(-1, (blocks, width))
    if width == 16:
        codes = torch.stack(_swap_nibbles(*codes.chunk(2, -1)), -1).flatten(-2)
    return Packed(torch.cat([scale_bytes.unflatten(-1, (blocks, -1)), codes], -1).flatten(-2), format, inputs)


def to_codes(packed: Packed) -> tuple[Tensor, Tensor]:
    """The inverse of `from_codes`, for the matrices as they lie. The codes of a padded block are all there."""
    data = packed.data
    if packed.parts[0].block:
        return data[..., : packed.depth].contiguous(), _viewed(data[..., packed.depth :], torch.float32)
    blocks, dtype = data.unflatten(-1, (-1, BLOCKS[packed.format][1])), _SCALES[packed.format]
    codes = blocks[..., dtype.itemsize :]
    if codes.shape[-1] == 16:
        codes = torch.cat(_swap_nibbles(codes[..., 0::2], codes[..., 1::2]), -1)
    return codes.flatten(-2).contiguous(), _viewed(blocks[..., : dtype.itemsize], dtype)[..., 0]


def integer_format(bits: int, scales: torch.dtype) -> str:
    """The one that keeps such scales as they are."""
    size = 4 * bits + scales.itemsize
    return next(name for name, dtype in _SCALES.items() if dtype == scales and BLOCKS[name][1] == size)


def _viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape).copy_(data).view(dtype)


def _swap_nibbles(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The low nibbles of both, and the high ones."""
    return a & 15 | b << 4, a >> 4 | b & 240


def _to_fp8(rows: Tensor) -> Tensor:
    outputs, inputs = rows.shape
    height, width = (math.ceil(size / _FP8_BLOCK) * _FP8_BLOCK for size in rows.shape)
    padded = torch.nn.functional.pad(rows.float(), (0, width - inputs, 0, height - outputs))
    blocks = padded.view(-1, _FP8_BLOCK, width // _FP8_BLOCK, _FP8_BLOCK)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / _FP8_MOST).clamp(min=torch.finfo(torch.float32).tiny)
    if not scales.isfinite().all():
        raise ValueError("A weight is infinite or NaN, which no packed format can hold.")
    codes = (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8).view(height, width)[:outputs, :inputs]
    return from_codes("fp8", codes, scales[:, 0, :, 0].repeat_interleave(_FP8_BLOCK, 0)[:outputs], inputs).data
