"""The pool that owns a cache's pages and their reference counts."""

import mmap
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pim_moe_core.torch import PAGE_TOKENS, PageShape

_LARGE = 16 << 20


class PagePool:
    """A page holds `PAGE_TOKENS` tokens' keys and values for every layer. It is for one thread at a time.

    A layer gets its memory when a step first asks for it, and more once pages were taken that it lacks.

    Args:
        size: the pages to start with.

    Attributes:
        shapes: of the layers that have memory, by their number.
    """

    def __init__(self, size: int = 0) -> None:
        self.shapes: dict[int, PageShape] = {}
        self._layers: dict[int, Tensor] = {}
        self._holders, self._free = [0] * size, list(reversed(range(size)))

    @property
    def pages_in_use(self) -> int:
        return len(self._holders) - len(self._free)

    def take(self, count: int) -> list[int]:
        """Pages that nobody else holds."""
        if (lacking := count - len(self._free)) > 0:
            size = len(self._holders)
            # By a share of its size, so that a long sequence is copied only a few times in all.
            larger = (size + lacking) * 5 // 4 + 1
            self._holders += [0] * (larger - size)
            self._free[:0] = reversed(range(size, larger))
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def copy_of(self, page: int) -> int:
        """A new page with the same tokens."""
        (new,) = self.take(1)
        for number, shape in self.shapes.items():
            pages = self.layer(number, shape, self._layers[number].device)
            pages[new] = pages[page]
        return new

    def fits(self, shapes: Sequence[PageShape]) -> bool:
        """Whether it is empty, or was filled by a model with such layers."""
        return not self.shapes or list(self.shapes.values()) == list(shapes)

    def layer(self, number: int, shape: PageShape, device: torch.device) -> Tensor:
        """[pages, heads, PAGE_TOKENS, key_width + value_width]"""
        old = self._layers.get(number)
        if old is None or old.shape[0] < len(self._holders):
            # An ordinary tensor, which may also be written outside of inference mode.
            with torch.inference_mode(False):
                new = _zeros(len(self._holders), shape, device)
            if old is not None:
                new[: len(old)] = old
            self._layers[number], self.shapes[number] = new, shape
        return self._layers[number]

    def read(self, number: int, table: Sequence[int], end: int) -> tuple[Tensor, Tensor]:
        """The keys and the values [heads, end, width] of one sequence, whose pages are `table`."""
        layer, shape = self._layers[number], self.shapes[number]
        pages = torch.as_tensor(table[: -(-end // PAGE_TOKENS)], dtype=torch.int64, device=layer.device)
        rows = layer[pages].transpose(0, 1).flatten(1, 2)[:, :end]
        return rows[..., : shape.key_width], rows[..., shape.key_width :]


def _zeros(count: int, shape: PageShape, device: torch.device) -> Tensor:
    """On the CPU, a large pool takes its memory only as its pages are written."""
    if device.type != "cpu" or count * shape.page_bytes < _LARGE:
        return torch.zeros(count, *shape.page, dtype=shape.dtype, device=device)
    memory = mmap.mmap(-1, count * shape.page_bytes, mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=shape.dtype).view(count, *shape.page)
