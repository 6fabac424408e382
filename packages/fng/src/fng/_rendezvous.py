"""How ranks find each other: through a key-value store, which they need only while they connect."""

import json
import logging
import math
import os
import reprlib
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from fng._board import Board, SealedBoard, Store
from fng._checks import check_count
from fng._errors import FabricError, SetupError, describe
from fng._native import MOST_RANKS

_logger = logging.getLogger("fng")

# How long a rank waits for others only to tell them of its error, or before it says whom it awaits.
GRACE = 10.0
_LONGEST_FAILURE = 10_000
_BEAT_SECONDS = 1.0


class MemoryStore:
    """A store for ranks that are threads of one process."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)


@contextmanager
def beating(beat: Callable[[int], None], seconds: float) -> Iterator[None]:
    """During the block, a thread calls `beat` with a count, at this interval."""
    ended = threading.Event()

    def run() -> None:
        count = 0
        with suppress(FabricError):  # the block finds out for itself that the store is gone
            while not ended.wait(seconds):
                beat(count := count + 1)

    threading.Thread(target=run, name="fng-beat", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def polls(timeout: float) -> Iterator[float]:
    """Yield the seconds waited, at growing intervals, until `timeout` has passed."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < timeout:
        yield waited
        time.sleep(min(0.001 + waited / 10, 0.05))
    yield waited


class Entrances(Protocol):
    """The stores at which a process may look for a job that is running."""

    @property
    def own(self) -> Store:
        """That of this process. It is the same whichever time the process has been started."""

    def watched(self, lost: Collection[int]) -> list[Store]:
        """Those at which this rank should look for newcomers now."""

    def drop(self, store: Store) -> None:
        """It has failed."""

    def close(self) -> None: ...


@dataclass
class Rendezvous:
    """One rank's seat in a job. The ranks' first grids connect to each other, then their second, and so on.

    Attributes:
        hosts_store: whether the store ends with this rank's process, which then waits for its readers.
        key: what only the job's ranks know, once they have proven themselves to each other.
        members: the ranks that take part, if not all do. The first leads the proof.
        is_first: false if the job is running already.
        check: is called in every wait, and raises to end it.
        entrances: makes those of a job that takes lost ranks back, if it has others than `store`.
        jobs: for each of this seat's jobs that takes lost ranks back, whether any of its live ranks has work.
    """

    store: Store
    rank: int
    world_size: int
    hosts_store: bool = False
    meetings: int = field(default=0, init=False)
    key: bytes | None = field(default=None, kw_only=True, repr=False)
    members: tuple[int, ...] = field(default=(), kw_only=True)
    is_first: bool = field(default=True, kw_only=True)
    check: Callable[[], None] = field(default=lambda: None, kw_only=True, repr=False, compare=False)
    entrances: Callable[[], Entrances] | None = field(default=None, kw_only=True, repr=False)
    jobs: dict[int, Callable[[], bool]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_count("world_size", self.world_size, 1, MOST_RANKS)
        check_count("rank", self.rank, 0, self.world_size - 1)
        self.members = self.members or tuple(range(self.world_size))

    @property
    def absent(self) -> tuple[int, ...]:
        return tuple(sorted(set(range(self.world_size)) - set(self.members)))

    @contextmanager
    def busy(self) -> Iterator[None]:
        """For work that may take hours, such as a download. Ranks that wait in the next meeting go on waiting."""
        board = Board(self.store, f"fng/{self.meetings}")
        with beating(lambda count: board.set("busy", [self.rank, count]), _BEAT_SECONDS):
            yield

    @contextmanager
    def meeting(self, timeout: float, host: str | None = None) -> Iterator["Meeting"]:
        """Take part in the next meeting. An error inside the block reaches the other ranks too.

        Args:
            host: as in `GridOptions`. Ranks on different hosts need the job's secret.
        """
        meeting = Meeting(self, f"fng/{self.meetings}", timeout, host)
        self.meetings += 1
        meeting.enter()
        try:
            yield meeting
        except BaseException as error:
            with suppress(FabricError):  # the store itself may be what failed
                meeting.fail(error)
                if isinstance(error, Exception):
                    meeting.adjourn()
            raise
        meeting.adjourn()

    def decline(self, error: BaseException, timeout: float = GRACE) -> None:
        """Stay away from the next meeting, and make it raise `error`'s text on the other ranks."""
        with suppress(FabricError), self.meeting(timeout) as meeting:
            meeting.fail(error)


def _anything(value: Any) -> bool:
    return True


class Meeting:
    """In the first one that gathers anything, the ranks prove that they belong to the job. All else is sealed."""

    def __init__(self, seat: Rendezvous, prefix: str, timeout: float, host: str | None) -> None:
        self.seat, self.timeout = seat, timeout
        self._prefix, self._host = prefix, host or os.environ.get("FNG_HOST") or None
        self._absent: set[int] = set()
        # Where ranks say that they come and go, and where they say all else. The two differ only in that first meeting.
        self._door = self._board = SealedBoard(seat.store, prefix, seat.key) if seat.key else Board(seat.store, prefix)
        self._all_proven = seat.key is not None

    def enter(self) -> None:
        if self._door.get(f"entered/{self.seat.rank}") is True:
            raise SetupError(
                f"Another process has already joined as rank {self.seat.rank}. Give each process its own "
                "RANK, and each job its own MASTER_PORT. A lost rank can join again only with rejoin=True."
            )
        self._door.set(f"entered/{self.seat.rank}", True)

    def gather(self, topic: str, value: Any, watch: Callable[[dict[int, Any]], None] = lambda _: None) -> list[Any]:
        """Every rank's JSON `value`. `watch` sees what has arrived so far, and raises to end the wait.

        The first member's value stands in for that of a rank which is none.
        """
        self._prove()
        values = self._gather(topic, value, watch)
        self._all_proven = True
        return [values.get(rank, values[self.seat.members[0]]) for rank in range(self.seat.world_size)]

    def swap(self, topic: str, cards: Mapping[int, bytes]) -> dict[int, bytes]:
        """Give each of these ranks its card, and return theirs."""
        self._prove()
        for peer, card in cards.items():
            self._board.set(f"{topic}/for {peer}/{self.seat.rank}", card.hex())
        theirs = self._collect(f"{topic}/for {self.seat.rank}", cards)
        return {peer: bytes.fromhex(text) for peer, text in theirs.items()}

    def fail(self, error: BaseException) -> None:
        if self._failure() is None:
            named = isinstance(error, SetupError)
            text = str(error) if named else f"Rank {self.seat.rank} could not start. {describe(error)}"
            self._board.set("failed", text)
            self._door.set("absent", sorted(self._absent))

    def adjourn(self) -> None:
        if not self.seat.hosts_store:
            # The host may go as soon as it has read this.
            with suppress(FabricError):
                self._door.set(f"left/{self.seat.rank}", True)
            return
        absent = self._door.get("absent", lambda value: isinstance(value, list)) or []
        readers = {rank for rank in range(self.seat.world_size) if rank != self.seat.rank and rank not in absent}
        for _ in polls(min(self.timeout, GRACE)):
            readers = {rank for rank in readers if self._door.get(f"left/{rank}") is None}
            if not readers:
                return

    def _prove(self) -> None:
        seat = self.seat
        if isinstance(self._board, SealedBoard) or seat.world_size == 1:
            return
        # A rank that is alone does not pay for this import.
        from fng._proof import Proof, is_hello

        def compare_sizes(hellos: dict[int, Any]) -> None:
            compare({rank: {"world_size": hello["world_size"]} for rank, hello in hellos.items()})

        with closing(Proof(seat.rank, seat.world_size, self._host)) as proof:
            hellos = self._gather("hello", proof.hello, compare_sizes, is_hello)
            seat.key = proof.earn_key(hellos, self._door, self._collect)
        self._board = SealedBoard(seat.store, self._prefix, seat.key)

    def _gather(
        self, topic: str, value: Any, watch: Callable[[dict[int, Any]], None], valid: Callable[[Any], bool] = _anything
    ) -> dict[int, Any]:
        rank, ranks = self.seat.rank, self.seat.members
        self._board.set(f"{topic}/{rank}", value)
        # This rank's own value is not taken from the store, where it may have been replaced.
        own = {rank: json.loads(json.dumps(value))}
        others = [each for each in ranks if each != rank]
        values = own | self._collect(topic, others, valid, lambda arrived: watch(own | arrived))
        return {each: values[each] for each in ranks}

    def _collect(
        self,
        topic: str,
        ranks: Iterable[int],
        valid: Callable[[Any], bool] = _anything,
        watch: Callable[[dict[int, Any]], None] = lambda _: None,
    ) -> dict[int, Any]:
        values: dict[int, Any] = {}
        missing = list(ranks)
        announced, busy, since = False, None, 0.0
        for waited in polls(math.inf):
            found = {rank: self._board.get(f"{topic}/{rank}", valid) for rank in missing}
            values |= {rank: value for rank, value in found.items() if value is not None}
            missing = [rank for rank in missing if rank not in values]
            if missing and (failure := self._failure()):
                raise SetupError(failure)
            watch(values)
            if not missing:
                return values
            self.seat.check()
            if waited > _BEAT_SECONDS and busy != (busy := Board(self.seat.store, self._prefix).get("busy")):
                since = waited
            if waited - since >= self.timeout:
                break
            if waited > GRACE and not announced:
                _logger.warning("Rank %d is waiting for %s to join.", self.seat.rank, rank_names(missing))
                announced = True
        self._absent.update(missing)
        raise not_joined(missing, self.seat.world_size, self.timeout)

    def _failure(self) -> str | None:
        """A rank that fails before it has the job's key can say so only in the open, as a stranger could too."""
        if not self._all_proven and (text := self._door.get("failed", lambda value: isinstance(value, str))):
            self.seat.key = None  # all start over in the next meeting
            return "".join(each if each.isprintable() or each == "\n" else "?" for each in text[:_LONGEST_FAILURE])
        return self._board.get("failed") if isinstance(self._board, SealedBoard) else None


def compare(settings: dict[int, dict[str, Any]]) -> None:
    """Raise unless these ranks' settings are equal."""
    (first, ours), *others = sorted(settings.items())
    brief = reprlib.Repr()
    brief.maxlist, brief.maxstring = 32, 200
    for rank, theirs in others:
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise SetupError(
                    f"The ranks differ in {name}: rank {first} has {brief.repr(ours.get(name))} and rank {rank} "
                    f"has {brief.repr(theirs.get(name))}. Use the same value on every rank."
                )


def not_joined(missing: list[int], world_size: int, timeout: float) -> SetupError:
    return SetupError(
        f"{rank_names(missing).capitalize()} of {world_size} did not join within {timeout:g} s. "
        "Start every rank with the same WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or raise step_timeout."
    )


def rank_names(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
