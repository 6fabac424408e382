"""A batch of transformers that is padded on the left, kept as ragged sequences in a pool."""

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
        columns: the batch's length, with padding, which is in no page.
    """

    pool: PagePool
    tables: Sequence[list[int]] = ()
    lengths: Sequence[int] = ()
    columns: int = 0

    def extended(self, ids: Tensor, positions: Tensor, lengths: Sequence[int], logits: int) -> tuple[Ragged, Self]:
        """The step for ids and positions [sequences, N], and the sequences once it has run.

        Args:
            lengths: the sequences' new ones. Each gains at least its last `logits` columns, whose logits are wanted.
        """
        count, new = ids.shape
        tables, before = self.tables or [[] for _ in lengths], self.lengths or [0] * count
        counts = [length - old for old, length in zip(before, lengths, strict=True)]
        if min(counts) == new:
            ids, positions = ids.reshape(-1), positions.reshape(-1)
        else:
            present = torch.arange(new, 0, -1, device=ids.device) <= ids.new_tensor(counts)[:, None]
            ids, positions = ids[present], positions[present]
        self._make_room(tables, before, lengths)
        starts, table = np.cumsum([0, *counts], dtype=np.int32), np.zeros((count, max(map(len, tables))), np.int32)
        for row, pages in zip(table, tables, strict=True):
            row[: len(pages)] = pages
        arrays = starts, np.array(lengths, np.int32), table, (starts[1:, None] + np.arange(-logits, 0)).ravel()
        batch = Ragged(ids.long(), positions.long(), *map(torch.from_numpy, arrays))
        return batch, type(self)(self.pool, tables, lengths, self.columns + new)

    def selected(self, rows: Sequence[int]) -> Self:
        """These sequences. One that is named twice shares its pages."""
        tables = [list(self.tables[row]) for row in rows]
        self.pool.hold(page for pages in tables for page in pages)
        return self._replace(tables=tables, lengths=[self.lengths[row] for row in rows])

    def release(self) -> None:
        self.pool.release(page for pages in self.tables for page in pages)

    def cropped(self, columns: int) -> Self:
        return self._replace(lengths=[max(0, each - self.columns + columns) for each in self.lengths], columns=columns)

    def padded(self, layer: int) -> tuple[Tensor, Tensor]:
        """The keys and the values [sequences, heads, columns, width], with zeros for padding."""
        rows = [self.pool.read(layer, pages, end) for pages, end in zip(self.tables, self.lengths, strict=True)]
        keys, values = (self._pad(each) for each in zip(*rows, strict=True))
        return keys, values

    def _pad(self, rows: Sequence[Tensor]) -> Tensor:
        return torch.stack([torch.nn.functional.pad(own, (0, 0, self.columns - own.shape[1], 0)) for own in rows])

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
