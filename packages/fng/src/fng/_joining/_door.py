"""The thread on which a running rank answers processes that want to join."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fng._board import Board, SealedBoard, Shelf, Store
from fng._errors import FabricError, SetupError
from fng._joining._line import PATIENCE, Line, proven_line
from fng._joining._lobby import Lobby
from fng._rendezvous import polls

_logger = logging.getLogger("fng")
_LOOK_SECONDS, _BEACON_SECONDS = 0.05, 0.5


class Door:
    """It also finds out when a cut network has left two parts of the job, each of which counts the other as lost.

    Args:
        receive: gets a proven newcomer's rank and the line to it.
        yield_to: gets the ranks of another part that should go on in place of this one.
    """

    def __init__(
        self, lobby: Lobby, key: bytes, receive: Callable[[int, Line], None], yield_to: Callable[[list[int]], None]
    ) -> None:
        self._lobby, self._seat, self._key, self._receive, self._yield_to = lobby, lobby.seat, key, receive, yield_to
        self._seen: dict[tuple[int, str], Any] = {}
        self._visits: list[tuple[str, Shelf]] = []
        self._beacon_at, self._beacons = 0.0, 0

    def watch(self, state: Callable[[], tuple[tuple[int, ...], bool] | None], ended: threading.Event) -> None:
        """`state` gives the lost ranks and whether any other has work, or None outside a service."""
        entrances, jobs = self._lobby.entrances, self._seat.jobs
        jobs[self._lobby.number] = lambda: (state() or ((), False))[1]
        while not ended.wait(_LOOK_SECONDS):
            if (now := state()) is None:
                continue
            stores = entrances.watched(now[0])
            self._seen = {key: value for key, value in self._seen.items() if key[0] in map(id, stores)}
            shows = bool(now[0]) and self._seat.entrances and time.monotonic() - self._beacon_at > _BEACON_SECONDS
            for store in stores:
                try:
                    if knock := self._news(store, Board(store, self._lobby.prefix), "knock", self._is_knock):
                        self._answer(store, *knock[:2])
                        self._forget_visits(stores)
                    if shows:
                        # All jobs of a process must choose the same part, or each part would lose one of them.
                        self._compare_parts(store, now[0], any(has_work() for has_work in list(jobs.values())))
                except FabricError:
                    entrances.drop(store)
        del jobs[self._lobby.number]
        entrances.close()

    def _news(self, store: Store, board: Board, name: str, valid: Callable[[Any], bool] = lambda _: True) -> Any:
        """The value, if it has changed since the last look."""
        value, key = board.get(name, valid), (id(store), name)
        before, self._seen[key] = self._seen.get(key, value), value
        return value if value != before else None

    def _is_knock(self, value: Any) -> bool:
        is_shaped = isinstance(value, list) and list(map(type, value[:2])) == [int, str]
        return is_shaped and len(value[1]) == 32 and value[1].isalnum()

    def _answer(self, store: Store, rank: int, nonce: str) -> None:
        seat, shelf = self._seat, Shelf(store, f"{self._lobby.prefix}/{nonce}")
        if any(nonce == each for each, _ in self._visits):
            return
        self._visits.append((nonce, shelf))
        board = Board(shelf, "visit")
        board.set("answer", [seat.rank, seat.world_size])
        if rank == seat.rank or not 0 <= rank < seat.world_size:
            return
        chosen = next((each for _ in polls(PATIENCE) if (each := board.get("chosen")) is not None), None)
        if chosen != seat.rank:
            return
        try:
            with proven_line(shelf, seat.rank, (seat.rank, rank), seat.world_size, self._lobby.host) as line:
                self._receive(rank, line)
        except SetupError as error:
            _logger.warning("A process did not get in as rank %d. %s", rank, error)

    def _forget_visits(self, stores: list[Store]) -> None:
        """All but the last few, in which a newcomer may still be reading."""
        for (_, shelf), store in itertools.product(self._visits[:-4], stores):
            with suppress(FabricError):
                shelf.clear(store)
        del self._visits[:-4]

    def _compare_parts(self, store: Store, lost: tuple[int, ...], has_work: bool) -> None:
        """Both parts watch rank 0's store. That with work goes on, or else the larger, or else that with rank 0."""
        board, ranks = SealedBoard(store, f"{self._lobby.prefix}/parts", self._key), range(self._seat.world_size)
        ours = [rank for rank in ranks if rank not in lost]
        self._beacon_at, self._beacons = time.monotonic(), self._beacons + 1
        board.set(str(ours[0]), [has_work, ours, self._beacons])
        for first in lost:
            if news := self._news(store, board, str(first)):
                they_have_work, theirs, _ = news
                if set(theirs).isdisjoint(ours) and (they_have_work, len(theirs), ours) > (has_work, len(ours), theirs):
                    self._yield_to(theirs)
