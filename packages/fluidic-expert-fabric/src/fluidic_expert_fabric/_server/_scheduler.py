"""Which tokens of which sequences go into the next step. It sees only token ids and pages."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import torch

from fluidic_expert_fabric._server._prefixes import Prefixes, key_of
from pim_moe_core.torch import PAGE_TOKENS, Ragged


@dataclass(eq=False, kw_only=True)
class Tokens:
    """One sequence.

    Attributes:
        ids: its prompt, and then what it has generated.
        scored: the logits of all positions from here on are wanted. Those of its last position always are.
        done: how many of its ids are in its pages.
        cached: how many it found in the cache when it first started, or None until then.
        keys: of its first whole pages.
    """

    ids: list[int]
    scored: int
    done: int = 0
    cached: int | None = None
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)

    @property
    def left(self) -> int:
        return len(self.ids) - self.done

    @property
    def first_wanted(self) -> int:
        return min(self.scored, len(self.ids) - 1)

    def wanted(self, count: int) -> range:
        """Those of the next `count` positions whose logits are wanted."""
        return range(max(self.done, self.first_wanted), self.done + count)

    def keys_of(self, tokens: int) -> list[bytes]:
        """Of the whole pages among the first `tokens`."""
        for start in range(len(self.keys) * PAGE_TOKENS, tokens - PAGE_TOKENS + 1, PAGE_TOKENS):
            self.keys.append(key_of(b"".join(self.keys[-1:]), self.ids[start : start + PAGE_TOKENS]))
        return self.keys[: tokens // PAGE_TOKENS]


T = TypeVar("T", bound=Tokens)


class Scheduler(Generic[T]):
    """Sequences start in the order of their arrival, and get more pages as they grow.

    If none is left, the youngest gives up its own and waits again. Each must fit into the cache alone, so the oldest
    always gets on.

    Args:
        most: the sequences that may run at once.
        shares: whether pages can be used again.
    """

    def __init__(self, prefixes: Prefixes, most: int, shares: bool = True) -> None:
        self.prefixes, self.most, self._shares = prefixes, most, shares
        self.waiting: deque[T] = deque()
        self.running: list[T] = []

    def remove(self, sequence: T) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.prefixes.release(sequence.pages)
        sequence.pages, sequence.done = [], 0

    def plan(self, budget: int) -> dict[T, int]:
        """The tokens of each sequence: one if it generates, and `budget` for all prompts together."""
        if self._grow():
            self._admit()
        counts = {each: 1 for each in self.running if each.left == 1}
        if prompts := [each for each in self.running if each.left > 1]:
            # A short prompt need not wait for a long one, and many short ones cannot starve it.
            counts[prompts[0]] = first = min(prompts[0].left, (budget + 1) // 2)
            budget -= first
            for each in sorted(prompts, key=lambda each: each.left):
                if more := min(budget, each.left - counts.get(each, 0)):
                    counts[each], budget = counts.get(each, 0) + more, budget - more
        return counts

    def advance(self, sequence: T, count: int) -> None:
        """After a step."""
        whole, sequence.done = sequence.done // PAGE_TOKENS, sequence.done + count
        if self._shares and sequence.done // PAGE_TOKENS > whole:
            for key, page in zip(sequence.keys_of(sequence.done)[whole:], sequence.pages[whole:], strict=False):
                self.prefixes.publish(key, page)

    def _grow(self) -> bool:
        """Whether all have found room."""
        count = len(self.running)
        for sequence in list(self.running):
            while 0 < len(sequence.pages) < _pages_for(len(sequence.ids)):
                if taken := self.prefixes.take(1):
                    sequence.pages += taken[0]
                else:
                    self.remove(youngest := self.running[-1])
                    self.waiting.appendleft(youngest)
        return len(self.running) == count

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) == self.most:
                return
            keys = sequence.keys_of(sequence.first_wanted) if self._shares else []
            if any(_will_fill(other, keys) for other in self.running):
                continue
            needed = _pages_for(len(sequence.ids))
            if not (taken := self.prefixes.take(needed, keys)):
                return
            sequence.pages, sequence.done = taken[0], taken[1] * PAGE_TOKENS
            sequence.cached = sequence.done if sequence.cached is None else sequence.cached
            self.waiting.remove(sequence)
            self.running.append(sequence)


def ragged(counts: Mapping[T, int]) -> Ragged:
    ids: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    starts, table = [0], np.zeros((len(counts), max(len(each.pages) for each in counts)), np.int32)
    for pages, (each, count) in zip(table, counts.items(), strict=True):
        rows += (len(ids) + position - each.done for position in each.wanted(count))
        ids += each.ids[each.done : each.done + count]
        positions += range(each.done, each.done + count)
        starts.append(len(ids))
        pages[: len(each.pages)] = each.pages
    lengths = [each.done + count for each, count in counts.items()]
    wide, narrow = np.int64, np.int32
    arrays = (ids, wide), (positions, wide), (starts, narrow), (lengths, narrow), (table, narrow), (rows, wide)
    return Ragged(*(torch.from_numpy(np.asarray(values, dtype)) for values, dtype in arrays))


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _will_fill(other: Tokens, keys: list[bytes]) -> bool:
    """Whether it is about to compute a page with one of these keys, which is then worth waiting for."""
    page = other.done // PAGE_TOKENS
    return other.left > 1 and page < min(len(keys), len(other.keys)) and keys[page] == other.keys[page]
