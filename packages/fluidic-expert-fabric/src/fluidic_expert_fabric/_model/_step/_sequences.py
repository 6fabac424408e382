"""A padded batch of transformers, kept as ragged sequences in a pool."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fluidic_expert_fabric._model._step._pages import PagePool
from pim_moe_core.torch import PAGE_TOKENS, Ragged


class Sequences(NamedTuple):
    """A change makes new ones, so that an error or an interrupt leaves the old ones whole. They are then spent.

    Attributes:
        tables: each sequence's pages, perhaps with spare ones.
        lengths: each sequence's tokens, without padding.
        columns: the batch's length, with padding.
        mask: [sequences, columns] bool, or None if there is no padding. Padding is in no page.
    """

    pool: PagePool
    tables: Sequence[list[int]] = ()
    lengths: Sequence[int] = ()
    columns: int = 0
    mask: Tensor | None = None

    def extended(self, ids: Tensor, positions: Tensor, mask: Tensor | None, logits: int) -> tuple[Ragged, Self]:
        """The step for ids and positions [sequences, N], and the sequences once it has run.

        Args:
            mask: of all columns. The last `logits` of them, whose logits are wanted, have no padding.
        """
        count, new = ids.shape
        if mask is None:
            counts, ids, positions = [new] * count, ids.reshape(-1), positions.reshape(-1)
        else:
            present = mask[:, -new:]
            counts, ids, positions = present.sum(1).tolist(), ids[present], positions[present]
        tables, before = self.tables or [[] for _ in counts], self.lengths or [0] * count
        lengths = [old + more for old, more in zip(before, counts, strict=True)]
        self._make_room(tables, before, lengths)
        starts, table = np.cumsum([0, *counts], dtype=np.int32), np.zeros((count, max(map(len, tables))), np.int32)
        for row, pages in zip(table, tables, strict=True):
            row[: len(pages)] = pages
        arrays = starts, np.array(lengths, np.int32), table, (starts[1:, None] + np.arange(-logits, 0)).ravel()
        batch = Ragged(ids.long(), positions.long(), *map(torch.from_numpy, arrays))
        return batch, type(self)(self.pool, tables, lengths, self.columns + new, mask)

    def selected(self, rows: Sequence[int]) -> Self:
        """These sequences. One that is named twice shares its pages."""
        tables = [list(self.tables[row]) for row in rows]
        self.pool.hold(page for pages in tables for page in pages)
        mask = None if self.mask is None else self.mask[list(rows)]
        return self._replace(tables=tables, lengths=[self.lengths[row] for row in rows], mask=mask)

    def release(self) -> None:
        self.pool.release(page for pages in self.tables for page in pages)

    def cropped(self, columns: int) -> Self:
        if self.mask is None:
            return self._replace(lengths=[columns] * len(self.lengths), columns=columns)
        mask = self.mask[:, :columns]
        return self._replace(lengths=mask.sum(1).tolist(), columns=columns, mask=mask)

    def padded(self, layer: int) -> tuple[Tensor, Tensor]:
        """The keys and the values [sequences, heads, columns, width], with zeros for padding."""
        rows = [self.pool.read(layer, pages, 0, end) for pages, end in zip(self.tables, self.lengths, strict=True)]
        keys, values = (self._pad(each) for each in zip(*rows, strict=True))
        return keys, values

    def _pad(self, rows: Sequence[Tensor]) -> Tensor:
        if self.mask is None:
            return torch.stack(list(rows))
        heads, _, width = rows[0].shape
        padded = rows[0].new_zeros(len(rows), heads, self.columns, width)
        for whole, own, present in zip(padded, rows, self.mask, strict=True):
            whole[:, present] = own
        return padded

    def _make_room(self, tables: Sequence[list[int]], before: Sequence[int], lengths: Sequence[int]) -> None:
        """Afterwards each sequence alone holds the pages that it is about to write. That changes none of its tokens."""
        pool, needed = self.pool, [-(-length // PAGE_TOKENS) for length in lengths]
        for pages, old, end in zip(tables, before, needed, strict=True):
            for index in range(old // PAGE_TOKENS, min(end, len(pages))):
                if pool.is_shared(shared := pages[index]):
                    pages[index] = pool.copy_of(shared)
                    pool.release([shared])
        lacking = [max(0, end - len(pages)) for pages, end in zip(tables, needed, strict=True)]
        if any(lacking):
            fresh = iter(pool.take(sum(lacking)))
            for pages, count in zip(tables, lacking, strict=True):
                pages += [next(fresh) for _ in range(count)]
