"""Block-scaled FP8 checkpoints, turned into ordinary weights as they are read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from fluidic_expert_fabric._checkpoints._reading import StoredTensor
from fluidic_expert_fabric._core import CheckpointError
from fluidic_expert_fabric._experts import expand_fp8

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_REMEDY = "Dequantize it with plain transformers, and then save it or call fef.shard."


@dataclass(frozen=True)
class ScaledTensor:
    """FP8 matrices, and a factor for each `block` of one. `scaled[...]` reads their product as float32."""

    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def paths(self) -> tuple[str, ...]:
        return self.values.path, self.scales.path

    def take(self, rows: Sequence[int]) -> Self:
        return replace(self, values=self.values.take(rows), scales=self.scales.take(rows))

    def __getitem__(self, everything: EllipsisType) -> Tensor:
        return expand_fp8(self.values[...], self.scales[...], self.block)


Lazy: TypeAlias = StoredTensor | ScaledTensor


def take_fp8_block(config: Any) -> tuple[int, int] | None:
    """The block size, if `config` is of a block-scaled FP8 model. It is then changed to describe a plain one."""
    block = None
    for part in (config, config.get_text_config(decoder=True)):
        if (settings := vars(part).pop("quantization_config", None)) is not None:
            block = _block_of(settings.to_dict() if hasattr(settings, "to_dict") else settings)
    return block


def _block_of(settings: Any) -> tuple[int, int]:
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method != "fp8" or settings.get("expert_dtype", "fp8") != "fp8":
        kind = f"{settings['expert_dtype']} experts" if method == "fp8" else getattr(method, "value", method)
        raise ValueError(
            f"The model is quantized with {kind or 'an unnamed method'}. Fluidic's kernels take plain weights, and "
            f"it converts only block-scaled FP8 to them. {_REMEDY}"
        )
    match settings.get("weight_block_size", (128, 128)):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case other:
            raise ValueError(
                f"The FP8 model's weight_block_size is {other!r}, and Fluidic converts only blocks, such as "
                f"[128, 128]. {_REMEDY}"
            )


def with_scales(tensors: Mapping[str, StoredTensor], block: tuple[int, int] | None) -> dict[str, Lazy]:
    """Each FP8 tensor joined with its scales."""
    joined: dict[str, Lazy] = dict(tensors)
    for key, stored in tensors.items():
        if stored.dtype not in _FP8:
            continue
        if block is None:
            raise CheckpointError(
                f"{key} is FP8, but the config has no quantization_config. "
                "Use the config that was saved with these weights, and fef.from_pretrained."
            )
        stem = key.removesuffix(".weight")
        names = [name for name in (f"{key}_scale_inv", f"{stem}.scale", f"{stem}.qscale_weight") if name in tensors]
        if not names:
            raise CheckpointError(f"The checkpoint lacks {key}_scale_inv. Download or copy it again.")
        scales = tensors[names[0]]
        grid = (*stored.shape[:-2], *(math.ceil(n / size) for n, size in zip(stored.shape[-2:], block, strict=False)))
        if scales.shape != grid or len(grid) < 2:
            raise CheckpointError(
                f"{names[0]} has the shape {list(scales.shape)}, but {list(stored.shape)} in blocks of {list(block)} "
                f"needs {list(grid)}. Use the config that was saved with these weights."
            )
        joined[key] = ScaledTensor(stored, scales, block)
        del joined[names[0]]
        # Only kernels that compute in FP8 have a use for these.
        for unused in (f"{stem}.activation_scale", f"{key}_activation_scale"):
            joined.pop(unused, None)
    for key in joined:
        if key.endswith("_scale_inv") and (values := tensors.get(key.removesuffix("_scale_inv"))):
            raise CheckpointError(f"{key} scales a {values.dtype} tensor, and Fluidic converts only FP8. {_REMEDY}")
    return joined
