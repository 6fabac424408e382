"""Block-scaled FP8, as checkpoints store it and as transformers' `FP8Experts` hold it."""

import itertools

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._experts._store import ExpertStore


def expand_fp8(values: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype = torch.float32) -> Tensor:
    """FP8 matrices [..., outputs, inputs] times the factor of each value's block, multiplied in float32."""
    if scales.dtype == torch.uint8:  # bare exponents
        scales = scales.view(torch.float8_e8m0fnu)
    # Gate and up may each have been quantized by itself, and then each ends in a smaller block.
    halves = 1 if scales.shape[-2] == -(-values.shape[-2] // block[0]) else 2
    out = torch.empty(values.shape, dtype=dtype, device="cpu")
    for matrix in itertools.product(*map(range, values.shape[:-2])):
        by_column = scales[matrix].float().repeat_interleave(block[1], -1)[:, : values.shape[-1]]
        targets, bands = (
            [band for half in each[matrix].chunk(halves) for band in half.split(block[0])] for each in (out, values)
        )
        for target, band, factors in zip(targets, bands, by_column, strict=True):
            target.copy_(band.float() * factors)
    return out


def is_fp8(module: nn.Module) -> bool:
    return type(module).__name__ == "FP8Experts"


class Fp8Store(ExpertStore):
    """Our kernels cannot run it. It gives its `matrices` to a mesh."""

    def unusual_feature(self) -> str | None:
        return super().unusual_feature() or ("4-bit weights" if self.dtype == torch.int8 else None)

    def sources(self, index: int) -> list[Tensor]:
        return [*super().sources(index), getattr(self.module, f"{self.matrix_names[index]}_scale_inv")]

    def matrices(self, index: int, dtype: torch.dtype) -> Tensor:
        values, scales = (each.detach() for each in self.sources(index))
        return expand_fp8(values, scales, self.module.block_size or (values.shape[1], values.shape[2]), dtype)

    def _has_usual_gate(self) -> bool:
        return all(vars(self.module).get(name) is None for name in ("limit", "swiglu_alpha", "gate_softcap"))
