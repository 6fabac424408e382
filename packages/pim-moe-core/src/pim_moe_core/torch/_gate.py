"""The gates that the fused kernel knows beside plain SwiGLU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class ClampedSwiGLU(NamedTuple):
    """An `activation` for `moe` that runs inside the kernel when no gradient is needed.

    With g = min(gate, limit), it is g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + offset).
    gpt-oss has ClampedSwiGLU(7, 1.702, 1, interleaved=True).

    Attributes:
        interleaved: whether gate and up take turns in a row, in place of all gates coming first.
    """

    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0
    interleaved: bool = False

    def __call__(self, rows: Tensor) -> Tensor:
        gate, up = (rows[..., 0::2], rows[..., 1::2]) if self.interleaved else rows.chunk(2, -1)
        if self == SWIGLU:
            return torch.nn.functional.silu(gate) * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + self.offset) * (gate * torch.sigmoid(gate * self.alpha))


SWIGLU = ClampedSwiGLU()
