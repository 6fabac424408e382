"""A newcomer's visit to one rank of a running job, through a store where strangers may read and write too."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fng._board import Board, SealedBoard, Shelf
from fng._errors import SetupError
from fng._rendezvous import GRACE, Rendezvous, beating, polls

# A visitor that has died keeps the next one waiting for no longer.
PATIENCE = 3.0


class Silent(SetupError):
    """The other end has died or stopped."""


class Line:
    """Messages in order, both ways, between two processes that have proven the job's secret to each other."""

    def __init__(self, shelf: Shelf, rank: int, peer: int, patience: float) -> None:
        self._open = self._board = Board(shelf, "line")
        self._rank, self._peer, self._patience = rank, peer, patience
        self._sent = self._received = 0
        self._beat, self._heard_at, self._looked_at = None, time.monotonic(), time.monotonic()

    def seal(self, board: SealedBoard) -> None:
        self._board = board

    def beat(self, count: int) -> None:
        self._open.set(f"beat/{self._rank}", count)

    def check(self) -> None:
        """Raise if the other end has fallen silent."""
        beat, now = self._open.get(f"beat/{self._peer}"), time.monotonic()
        # A pause of this process is not the other's silence.
        if beat != self._beat or now - self._looked_at > self._patience / 2:
            self._beat, self._heard_at = beat, now
        self._looked_at = now
        if now - self._heard_at > self._patience:
            raise Silent(f"Rank {self._peer} fell silent while a rank was joining.")

    def send(self, message: Any) -> None:
        self._board.set(f"{self._rank}/{self._sent}", message)
        self._sent += 1

    def poll(self) -> Any:
        """The next message, or None."""
        message = self._board.get(f"{self._peer}/{self._received}")
        self._received += message is not None
        return message

    def receive(self) -> Any:
        for _ in polls(math.inf):
            if (message := self.poll()) is not None:
                return message
            self.check()


@contextmanager
def proven_line(shelf: Shelf, rank: int, pair: tuple[int, int], world_size: int, host: str | None) -> Iterator[Line]:
    """`pair` is the running rank and the newcomer."""
    line = Line(shelf, rank, sum(pair) - rank, PATIENCE)
    seat = Rendezvous(shelf, rank, world_size, members=pair, check=line.check)
    with beating(line.beat, PATIENCE / 16):
        with seat.meeting(GRACE, host) as meeting:
            meeting.gather("proven", True)
        assert seat.key is not None
        line.seal(SealedBoard(shelf, "line", seat.key))
        yield line
