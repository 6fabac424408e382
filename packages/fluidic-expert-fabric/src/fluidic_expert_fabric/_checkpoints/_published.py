"""Reading quantized safetensors: each matrix's codes and scales become one packed weight, with no rounding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, Self

import torch
from torch import Tensor

from fluidic_expert_fabric._checkpoints._reading import Lazy, StoredTensor
from fluidic_expert_fabric._checkpoints._schemes import REMEDY, Scheme
from fluidic_expert_fabric._core import CheckpointError
from fluidic_expert_fabric._experts import PackedWeight, expand_fp8
from pim_moe_core.torch import Packed, fp8_format, from_codes, integer_format

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_BYTES = torch.uint8, torch.int8
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu


@dataclass(frozen=True)
class PackedTensor:
    """Matrices on disk. `stored[...]` reads them as a `PackedWeight`.

    Attributes:
        scales: one for each `block` of weights, unless `codes` are whole packed rows already.
    """

    codes: StoredTensor
    scales: StoredTensor | None
    format: str
    depth: int
    block: tuple[int, int] = 1, 32
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        if self.scales is None:
            return tuple(Packed(self.codes.blank(), self.format, self.depth, self.transposed).shape)
        *stack, rows = self.codes.shape[: len(self.scales.shape) - 1]
        return (*stack, self.depth, rows) if self.transposed else (*stack, rows, self.depth)

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.codes.path, self.scales.path) if self.scales else (self.codes.path,)

    def take(self, rows: Sequence[int]) -> Self:
        return replace(self, codes=self.codes.take(rows), scales=self.scales and self.scales.take(rows))

    def first_bytes(self, count: int) -> bytes:
        return self.codes.first_bytes(count)

    def blank(self) -> Tensor:
        return self._joined(self.codes.blank(), self.scales.blank() if self.scales else None)

    def __getitem__(self, everything: EllipsisType) -> Tensor:
        return self._joined(self.codes[...], self.scales[...] if self.scales else None)

    def _joined(self, codes: Tensor, scales: Tensor | None) -> Tensor:
        if scales is None:
            return PackedWeight(Packed(codes, self.format, self.depth, self.transposed), torch.float32)
        if codes.dtype == torch.float8_e5m2:
            return (
                torch.empty_like(codes, dtype=torch.float32) if codes.is_meta else expand_fp8(codes, scales, self.block)
            )
        in_words, (height, width) = codes.dtype == torch.int32, self.block
        codes = codes.view(torch.uint8).flatten(scales.ndim - 1)
        if self.format.startswith("fp8"):
            scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
            scales = scales.float().repeat_interleave(min(height, codes.shape[-2]), -2)[..., : codes.shape[-2], :]
        elif width > 32:
            scales = scales.repeat_interleave(-(-min(width, self.depth) // 32), -1)[..., : -(-self.depth // 32)]
        if in_words and self.format.startswith(("int8", "q8")):  # they are stored 128 too large
            codes = codes ^ 128
        packed = from_codes(self.format, codes, scales, self.depth)
        return PackedWeight(packed.mT if self.transposed else packed, torch.float32)


def with_scales(tensors: Mapping[str, StoredTensor], scheme: Scheme | None) -> dict[str, Lazy]:
    """The tensors under the names of the weights, each quantized one joined with its scales."""
    left: dict[str, Any] = dict(tensors)
    for key, stored in tensors.items():
        if key not in left or (join := _joiner(key, stored, tensors, scheme)) is None:
            continue
        if scheme is None:
            raise CheckpointError(
                f"{key} is {'FP8' if stored.dtype in _FP8 else 'quantized'}, but the config has no "
                "quantization_config. Use the config that was saved with these weights, and fef.from_pretrained."
            )
        name, packed = join(key, left.pop(key), left, scheme)
        left[name] = packed
        # Only kernels that round their inputs in the same way have a use for these.
        stem = name.removesuffix(".weight")
        for unused in f"{stem}.activation_scale", f"{name}_activation_scale", f"{stem}.input_scale":
            left.pop(unused, None)
    for key in left:
        if key.endswith("_scale_inv") and (values := tensors.get(key.removesuffix("_scale_inv"))):
            raise CheckpointError(f"{key} scales a {values.dtype} tensor, which Fluidic does not read. {REMEDY}")
    return left


def _joiner(key: str, stored: StoredTensor, tensors: Mapping[str, StoredTensor], scheme: Scheme | None) -> Any:
    if scheme and key in scheme.formats:
        return _whole_rows
    if key.endswith(".weight_packed"):
        return _compressed
    if stored.dtype in _FP8:
        return _fp8
    if stored.dtype in _BYTES and key.endswith("_blocks"):
        return _blocks
    return _fp4 if stored.dtype in _BYTES and any(name in tensors for name in _scale_names(key)) else None


def _scale_names(key: str) -> list[str]:
    stem = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{stem}.scale", f"{stem}.qscale_weight"]


def _taken(left: dict[str, Any], *names: str) -> StoredTensor:
    if (name := next((name for name in names if name in left), None)) is None:
        raise CheckpointError(f"The checkpoint lacks {names[0]}. Download or copy it again.")
    stored: StoredTensor = left.pop(name)
    return stored


def _check_scales(
    scales: StoredTensor, shape: Sequence[int], block: Sequence[int], dtypes: Sequence[torch.dtype]
) -> None:
    grid = (*shape[:-2], *(math.ceil(n / size) for n, size in zip(shape[-2:], block, strict=False)))
    if scales.shape != grid or len(grid) < 2 or not all(shape):
        raise CheckpointError(
            f"{scales.name} has the shape {list(scales.shape)}, but {list(shape)} in blocks of {list(block)} "
            f"needs {list(grid)}. Use the config that was saved with these weights."
        )
    if scales.dtype not in dtypes:
        raise CheckpointError(f"{scales.name} holds scales in {scales.dtype}, which Fluidic does not read. {REMEDY}")


def _fp8(key: str, codes: StoredTensor, left: dict[str, Any], scheme: Scheme) -> tuple[str, PackedTensor]:
    if scheme.block is None:
        raise CheckpointError(f"{key} is FP8, but the config names another quantization. {REMEDY}")
    scales = _taken(left, *_scale_names(key))
    _check_scales(scales, codes.shape, scheme.block, (*_EXPONENTS, torch.float32, torch.bfloat16, torch.float16))
    return key, PackedTensor(codes, scales, fp8_format(scheme.block), codes.shape[-1], scheme.block)


def _fp4(key: str, codes: StoredTensor, left: dict[str, Any], scheme: Scheme) -> tuple[str, PackedTensor]:
    """DeepSeek V4's experts."""
    return key, _mxfp4(codes, _taken(left, *_scale_names(key)), codes.shape)


def _blocks(key: str, codes: StoredTensor, left: dict[str, Any], scheme: Scheme) -> tuple[str, PackedTensor]:
    """gpt-oss' experts, which the model holds transposed."""
    name = key.removesuffix("_blocks")
    packed = _mxfp4(codes, _taken(left, f"{name}_scales"), (*codes.shape[:-2], math.prod(codes.shape[-2:])))
    return name, replace(packed, transposed=True)


def _mxfp4(codes: StoredTensor, scales: StoredTensor, shape: Sequence[int]) -> PackedTensor:
    depth = 2 * math.prod(shape[-1:])
    _check_scales(scales, (*shape[:-1], depth), (1, 32), _EXPONENTS)
    return PackedTensor(codes, scales, "mxfp4", depth)


def _compressed(key: str, codes: StoredTensor, left: dict[str, Any], scheme: Scheme) -> tuple[str, PackedTensor]:
    name = key.removesuffix("_packed")
    if extra := [other for end in ("zero_point", "g_idx", "global_scale") if (other := f"{name}_{end}") in left]:
        raise CheckpointError(f"{extra[0]} belongs to a quantization that Fluidic does not read. {REMEDY}")
    scales = _taken(left, f"{name}_scale")
    if codes.dtype == torch.uint8:
        left.pop(f"{name}_shape", None)
        return name, _mxfp4(codes, scales, codes.shape)
    sizes = _taken(left, f"{name}_shape")
    shape = sizes[...].tolist() if sizes.shape == (len(codes.shape),) and not sizes.dtype.is_floating_point else [0]
    fitting = [
        (bits, group or shape[-1])
        for bits, group in scheme.groups
        if codes.dtype == torch.int32 and shape[-1] > 0 and codes.shape == (*shape[:-1], -(-shape[-1] * bits // 32))
    ]
    if not fitting:
        raise CheckpointError(
            f"{key} is {list(codes.shape)} in {codes.dtype}, which fits neither {sizes.name} nor the config's "
            "number of bits. Use the config that was saved with these weights, or download them again."
        )
    bits, group = next((each for each in fitting if scales.shape[-1:] == (-(-shape[-1] // each[1]),)), fitting[0])
    _check_scales(scales, shape, (1, group), (torch.float32, torch.bfloat16, torch.float16))
    return name, PackedTensor(codes, scales, integer_format(bits, scales.dtype), shape[-1], (1, group))


def _whole_rows(key: str, data: StoredTensor, left: dict[str, Any], scheme: Scheme) -> tuple[str, PackedTensor]:
    try:
        format, depth, transposed = scheme.formats[key]
        Packed(data.blank(), format, depth, transposed)
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{key} does not fit its entry in the quantization_config: {error} Use the config that was saved with "
            "these weights."
        ) from None
    return key, PackedTensor(data, None, format, depth, transposed=transposed)
