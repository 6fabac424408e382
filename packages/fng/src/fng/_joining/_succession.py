"""Which exchange a call takes, and when one that has been replaced is closed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

from fng._errors import FabricError
from fng._exchange import BaseExchange, Counters

Exchange = TypeVar("Exchange", bound=BaseExchange)
# The mark of a rank that makes no more calls in an old generation.
DONE = 1 << 60


class Generation(Generic[Exchange]):
    """A job that keeps one exchange for good."""

    def __init__(self, exchange: Exchange) -> None:
        self._current = exchange

    @property
    def exchange(self) -> Exchange:
        """That of this thread's call, and otherwise the newest."""
        return self._current

    @property
    def exchanges(self) -> list[Exchange]:
        """All that still answer."""
        return [self._current]

    def call(self, serving: bool, confirm: bool = False) -> AbstractContextManager[bool]:
        return self._current.call(serving, confirm)

    def serve(self, first: Callable[[], None] | None = None) -> bool:
        return self._current.serve(first)

    def service(self) -> AbstractContextManager[None]:
        return self._current.service()

    def counters(self) -> Counters:
        return self._current.counters()

    def last(self, error: BaseException | None) -> Exchange:
        """Before closing: the only exchange that is left."""
        return self._current


class Succession(Generation[Exchange]):
    """The newest exchange, and those before it, which answer until no rank has a call left in them."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._retiring: list[Exchange] = []
        self._retired: Counters | None = None
        self._in_use: dict[int, list[Exchange]] = {}  # by thread
        self._books = threading.RLock()  # for those three and the newest exchange

    @property
    def exchange(self) -> Exchange:
        calls = self._in_use.get(threading.get_ident())
        return calls[-1] if calls else self._current

    @property
    def exchanges(self) -> list[Exchange]:
        with self._books:
            return [*self._retiring, self._current]

    @contextmanager
    def call(self, serving: bool, confirm: bool = False) -> Iterator[bool]:
        """Each takes the newest exchange, also one inside another call."""
        thread = threading.get_ident()
        outer = self._in_use.get(thread, [])
        try:
            with self._books:
                self._in_use[thread] = [*outer, exchange := self._current]
            serving = serving or bool(outer and outer[-1] is not exchange)
            with exchange.call(serving, confirm) as mode:
                yield mode
        finally:
            with self._books:
                self._in_use[thread] = outer
                if not outer:
                    del self._in_use[thread]

    def counters(self) -> Counters:
        with self._books:
            parts = [each.counters() for each in self._retiring] + [self._retired] * (self._retired is not None)
            return sum(filter(None, parts), self._current.counters())

    def _retire(self, at_once: bool = False) -> bool:
        """Close the old generations that no rank uses any more. Returns whether none is left."""
        for old in self.exchanges[:-1]:
            with self._books:
                if old not in self._retiring:
                    continue
                if not at_once and any(old in calls for calls in self._in_use.values()):
                    self._is_done(old, is_used=True)
                    continue
                if not (at_once or self._is_done(old, is_used=False)):
                    continue
                self._retiring.remove(old)
                self._retired = old.counters() + self._retired if self._retired else old.counters()
            old.retire()
        return not self._retiring

    def _is_done(self, old: Exchange, is_used: bool) -> bool:
        grid, newest = old.grid, self._current.grid
        try:
            # After several faults, one that has failed to switch could go on there as a job of its own.
            for rank in set(newest.lost) - {*grid.lost, self._rank}:
                grid.native.expel(rank, newest.native.reasons())
            grid.native.check()
            if not is_used:
                grid.set_marks(DONE, DONE)
            return (
                grid.ended
                or newest.ended
                or all(mark & DONE or rank in grid.lost for rank, mark in enumerate(grid.marks()))
            )
        except FabricError as error:  # the others may have stayed there, and gone on without this rank
            newest.leave(error)
            return True
