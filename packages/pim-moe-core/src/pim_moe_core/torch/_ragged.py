"""The input of a step: several sequences' new tokens, and where their caches lie."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pim_moe_core import _native

PAGE_TOKENS: int = _native.PAGE_TOKENS
_DTYPES = torch.int64, torch.int64, torch.int32, torch.int32, torch.int32, torch.int64


class Ragged(NamedTuple):
    """T tokens of S sequences, end to end.

    Attributes:
        ids: [T] int64.
        positions: [T] int64, for the rotary embedding.
        query_starts: [S + 1] int32, where each sequence's tokens begin, and then T.
        context_lengths: [S] int32, each sequence's tokens in the cache once the new ones are there.
        block_table: [S, M] int32, the page for every `PAGE_TOKENS` tokens of each sequence. The rest is not read.
        logit_rows: [L] int64, the tokens whose logits are wanted, in rising order.
    """

    ids: Tensor
    positions: Tensor
    query_starts: Tensor
    context_lengths: Tensor
    block_table: Tensor
    logit_rows: Tensor

    def sizes(self) -> tuple[int, int, int, int]:
        """T, S, M and L. It raises unless the tensors fit each other."""
        shapes = [each.shape for each in self]
        if [len(shape) for shape in shapes] == [1, 1, 1, 1, 2, 1] and tuple(each.dtype for each in self) == _DTYPES:
            (tokens,), (positions,), (starts,), (lengths,), (sequences, pages), (logits,) = shapes
            if tokens == positions and starts - 1 == lengths == sequences:
                return tokens, sequences, pages, logits
        found = ", ".join(f"{name} {list(each.shape)} {each.dtype}" for name, each in self._asdict().items())
        raise ValueError(f"A step cannot take {found}. Pass the shapes and dtypes that help(Ragged) gives.")


class PageShape(NamedTuple):
    """One layer's cache is [pages, heads, PAGE_TOKENS, key_width + value_width]."""

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype

    @property
    def page(self) -> tuple[int, int, int]:
        return self.heads, PAGE_TOKENS, self.key_width + self.value_width

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page) * self.dtype.itemsize
