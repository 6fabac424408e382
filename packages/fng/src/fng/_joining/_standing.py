"""Entering and leaving a service that outlasts its exchanges."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from fng._errors import FabricError
from fng._joining._succession import Exchange, Succession
from fng._rendezvous import polls

# A rank's standing is among its marks. One with none of these is in a service of its own.
LEFT, SERVING, CLOSING, LOADING = (1 << bit for bit in range(56, 60))
STANDING = LEFT | SERVING | CLOSING | LOADING
# How long `serve` waits for a lost rank before it returns to its caller's loop.
_VIGIL_SECONDS = 1.0


class LastingService(Succession[Exchange], ABC):
    """A rank that leaves a service stays in it until all do, and so can take part in changes until then."""

    def __init__(self, rank: int, standing: int) -> None:
        super().__init__(rank)
        self._changing = threading.Lock()  # held for a whole change, and to enter or leave the service
        self._service: AbstractContextManager[None] | None = None
        self._standing, self._ended = standing, threading.Event()
        self._has_started = self._is_leaving = False

    @property
    def is_in_service(self) -> bool:
        return self._service is not None and not self._ended.is_set() and not self._current.grid.ended

    @contextmanager
    def as_guest(self) -> Iterator[None]:
        """A serving call for a thread that the program knows nothing of. Outside the service, it would cast a vote."""
        with ExitStack() as call:
            with self._books:
                if not self.is_in_service:
                    raise FabricError(f"Rank {self._rank} is not in a service.")
                call.enter_context(self.call(serving=True))
            yield

    def serve(self, first: Callable[[], None] | None = None) -> bool:
        if not self._has_started or self._is_leaving:
            result, self._is_leaving = self._current.serve(first), False
            return result
        if self._service is not None and not self._standing:
            raise FabricError("Cannot call serve inside a service, which answers already. Leave the service instead.")
        self._enter(SERVING)
        if first:
            with self.call(serving=True):
                first()
        is_wanted = self._leave()
        with suppress(FabricError):  # another thread may have closed it already
            self._current.watch.is_claimed = is_wanted
        return is_wanted

    @contextmanager
    def service(self) -> Iterator[None]:
        if self._service is not None and not self._standing:
            raise FabricError("This rank is in a service already. Use that one.")
        self._enter(0)
        try:
            yield
        except BaseException as error:
            with suppress(FabricError):
                self._stand(LEFT)
                if isinstance(error, SystemExit):
                    self._current.grid.leave(error)
            raise
        if not self._current.grid.closed:
            self._stand(LEFT)
            self._leave()

    @abstractmethod
    def _before_service(self) -> None: ...

    def _live_with(self, bits: int) -> list[int]:
        """With 0, all live ranks."""
        with self._books:
            grid = self._current.grid
            lost, marks = grid.lost, grid.marks()
        return [rank for rank, mark in enumerate(marks) if rank not in lost and (mark & bits or not bits)]

    def _stand(self, standing: int) -> None:
        with self._books:
            self._standing = standing
            self._current.grid.set_marks(STANDING, standing)

    def _enter(self, standing: int) -> None:
        if threading.get_ident() in self._in_use:
            raise FabricError("Cannot serve or start a service inside another call. Wait until that has returned.")
        self._before_service()
        with self._changing:
            self._stand(standing)
            self._current.watch.keeper = threading.get_ident()
            if self._service is None:
                self._current.keeps_handlers, self._is_leaving = True, False
                (service := self._current.service()).__enter__()
                self._service = service

    def _leave(self) -> bool:
        """Returns whether anybody may still bring work."""
        vigil = time.monotonic() + _VIGIL_SECONDS
        self._current.watch.begin_wait()
        for _ in polls(math.inf):
            self._current.grid.native.check()
            with self._books:
                if staying := set(self._live_with(0)) - set(self._live_with(STANDING)):
                    self._current.watch.break_deadlock(min(staying))
            if self._is_over(vigil):
                with self._changing, self._books:
                    if self._is_over(vigil) and not (self._retiring or self._in_use):
                        is_wanted = bool(self._live_with(LEFT)) or not self._live_with(CLOSING)
                        self._expel_loading_ranks()
                        service, self._service, self._is_leaving = self._service, None, True
                        break
        self._current.forget_handlers()
        if service is not None:
            service.__exit__(None, None, None)
        self._is_leaving = False
        return is_wanted

    def _is_over(self, vigil: float) -> bool:
        live = self._live_with(0)
        if self._live_with(STANDING) != live:
            return False
        if self._live_with(LEFT | CLOSING):
            return True
        return not self._live_with(LOADING) and (len(live) == self._current.grid.world_size or time.monotonic() > vigil)

    def _expel_loading_ranks(self) -> None:
        for rank in set(self._live_with(LOADING)) - {self._rank}:
            self._current.grid.native.expel(rank, f"The service ended while rank {rank} was still loading.")
