"""What the operations of a `Program` read and write."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fng.torch import dtype_name
from pim_moe_core.torch._packed import Packed


@dataclass(frozen=True)
class View:
    """The same columns of each token's row of a buffer: `heads` runs of `width`, which begin `step` apart.

    Attributes:
        start: of the buffer, in bytes for each token that the arena holds, or -1 for the program's result.
        row: the buffer's own width.
    """

    start: int
    row: int
    dtype: torch.dtype
    width: int
    offset: int = 0
    heads: int = 1
    step: int = 0

    def by_heads(self, width: int) -> Self:
        if self.heads != 1 or width < 1 or self.width % width:
            raise ValueError(f"Cannot cut {self.heads} x {self.width} columns into heads of {width}.")
        return replace(self, width=width, heads=self.width // width, step=width)

    def split(self, width: int) -> tuple[Self, Self]:
        """Each head's first `width` columns, and its others."""
        if not 0 < width < self.width:
            raise ValueError(f"Cannot cut {self.width} columns after {width}.")
        return replace(self, width=width), replace(self, width=self.width - width, offset=self.offset + width)

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads, self.width

    def arguments(self) -> tuple[int, int, int, int, int, int, str]:
        dtype = "int64" if self.dtype == torch.int64 else dtype_name(self.dtype)
        return self.start, self.row * self.dtype.itemsize, self.offset, self.width, self.heads, self.step, dtype


class Product(NamedTuple):
    """out = x @ matrix.T + bias. With several heads, each takes its own share of the matrix's rows.

    Attributes:
        rows: those of each share that count.
        transposed: makes it x @ matrix.
    """

    matrix: Tensor | Packed
    bias: Tensor | None
    out: View
    rows: slice = slice(None)
    transposed: bool = False


class Rule(NamedTuple):
    """How a router's logits choose experts.

    Attributes:
        sigmoid: whether the scores are the logits' sigmoids, and not their softmax.
        normalizes: whether the chosen scores are divided by their sum. Then they are multiplied by `scale`.
        bias: is added to the sigmoids for the choice alone.
        groups: of experts. Only the `kept_groups` whose best two have the largest sum take part.
    """

    top_k: int
    sigmoid: bool = False
    normalizes: bool = True
    scale: float = 1.0
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1


class Arena:
    """The memory of a program's buffers, for passes of up to `tokens`."""

    def __init__(self, tokens: int, token_bytes: int) -> None:
        self.tokens, self.memory = tokens, torch.empty(tokens * token_bytes, dtype=torch.uint8, device="cpu")

    def __getitem__(self, view: View) -> Tensor:
        """[tokens, heads, width]"""
        buffer = self.memory[view.start * self.tokens :].view(view.dtype)[view.offset :]
        return buffer.as_strided((self.tokens, *view.shape), (view.row, view.step, 1))
