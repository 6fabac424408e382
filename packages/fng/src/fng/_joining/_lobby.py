"""Where a process finds out whether its job is starting or running, and how it then gets in."""

import hashlib
import logging
import math
import random
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fng._board import Board, Shelf, Store
from fng._errors import SetupError
from fng._grid import PROTOCOL
from fng._joining._changes import change_seat
from fng._joining._line import Line, Silent, proven_line
from fng._rendezvous import GRACE, Rendezvous, compare, not_joined, polls, rank_names

_logger = logging.getLogger("fng")
_KNOCK_SECONDS, _CHECK_SECONDS = 0.1, 1.0
Result = TypeVar("Result")


class TurnedAway(SetupError):
    """Trying again would not help."""


class OneEntrance:
    """For a store that outlives the ranks. The lowest live rank watches it."""

    def __init__(self, store: Store, rank: int) -> None:
        self.own, self._rank = store, rank

    def watched(self, lost: Collection[int]) -> list[Store]:
        return [self.own] * set(lost).issuperset(range(self._rank))

    def drop(self, store: Store) -> None:
        """There is no other."""

    def close(self) -> None:
        """Its owner closes it."""


@dataclass
class Lobby:
    """One job's part of a store. A process may be in several jobs, which `number` tells apart."""

    seat: Rendezvous
    number: int
    timeout: float
    host: str | None

    def __post_init__(self) -> None:
        self.entrances = self.seat.entrances() if self.seat.entrances else OneEntrance(self.seat.store, self.seat.rank)
        self.prefix = f"fng/lobby/{self.number}"
        self.board = Board(self.entrances.own, self.prefix)

    def knock(self, nonce: str, while_waiting: Callable[[float], bool]) -> int | None:
        """The running rank that has answered, or None once `while_waiting` is true."""
        seat, knocked, visit = self.seat, -math.inf, Board(self.entrances.own, f"{self.prefix}/{nonce}/visit")
        for waited in polls(math.inf):
            if answer := visit.get("answer", _is_answer):
                sponsor, world_size = answer
                if world_size != seat.world_size:
                    raise TurnedAway(
                        f"The job that runs there has {world_size} ranks, and this process expects {seat.world_size}. "
                        "Start it as the others were, or give another job its own MASTER_PORT."
                    )
                if sponsor == seat.rank:
                    raise TurnedAway(slot_is_taken(seat.rank))
                visit.set("chosen", sponsor)
                return int(sponsor)
            if while_waiting(waited):
                break
            # Only a knock that changes is heard, since an old one may lie there for days.
            if waited - knocked > _KNOCK_SECONDS * (1 + random.random()):
                self.board.set("knock", [seat.rank, nonce, knocked := waited])
        return None

    @contextmanager
    def visit(self, sponsor: int, nonce: str) -> Iterator[Line]:
        shelf, seat = Shelf(self.entrances.own, f"{self.prefix}/{nonce}"), self.seat
        with proven_line(shelf, seat.rank, (sponsor, seat.rank), seat.world_size, self.host) as line:
            yield line


@dataclass(kw_only=True)
class Arrival(Rendezvous):
    """The seat of a rank whose job takes lost ranks back."""

    lobby: Lobby


@dataclass(kw_only=True)
class Newcomer(Arrival):
    """That of one whose job is running.

    Attributes:
        briefing: what the job's `Steward` tells a newcomer.
        sponsor: the rank that has told it.
    """

    briefing: Any = field(default=None, repr=False)
    sponsor: int = 0

    def decline(self, error: BaseException, timeout: float = GRACE) -> None:
        """Nobody is waiting."""

    @contextmanager
    def busy(self) -> Iterator[None]:
        yield

    def ask(self, errand: str, then: Callable[[Line, Any], Result], answered: tuple[int, str] | None = None) -> Result:
        """Visit the job until a visit succeeds. `then` gets the reply."""
        lobby, start, reason = self.lobby, time.monotonic(), "No rank of it has answered."
        while time.monotonic() - start < lobby.timeout:
            sponsor, nonce = answered or (None, secrets.token_hex(16))
            if not answered:
                sponsor = lobby.knock(nonce, lambda _: time.monotonic() - start > lobby.timeout)
            if sponsor is None:
                break
            self.sponsor, answered, line = sponsor, None, None
            try:
                with lobby.visit(sponsor, nonce) as line:
                    line.send(errand)
                    if refusal := (reply := line.receive()).get("refusal"):
                        raise TurnedAway(refusal)
                    if "later" not in reply:
                        return then(line, reply)
                    reason = reply["later"]
            except TurnedAway:
                raise
            except SetupError as error:
                if line is None and not isinstance(error, Silent):  # the proof has failed
                    raise
                reason = str(error)
                _logger.warning("Rank %d tries again to join. %s", self.rank, reason)
            time.sleep(random.uniform(0.05, 0.3))
        raise SetupError(
            f"Rank {self.rank} was not let into the running job within {lobby.timeout:g} s. {reason} Only a job whose "
            "ranks are all in a service or in serve lets one in."
        )

    def enter(self, connect: Callable[[Rendezvous, list[int]], Result], discard: Callable[[Result], None]) -> Result:
        """`connect` takes part in the meeting of the job's next generation. It also gets the ranks' last marks."""

        def meet(line: Line, terms: Any) -> Result:
            assert self.key is not None
            store = _Relayed(line)
            connected = connect(
                change_seat(store, self.rank, self.world_size, terms, self.key, store.check), terms["marks"]
            )
            try:
                while store.verdict is None:
                    store.take(line.receive())
                if not store.verdict:
                    raise SetupError("The job has called the change off.")
            except BaseException:
                discard(connected)
                raise
            return connected

        return self.ask("enter", meet)


class _Relayed:
    """A meeting's store, of which the sponsor keeps the original."""

    def __init__(self, line: Line) -> None:
        self._line, self._values = line, dict[str, bytes]()
        self.verdict: bool | None = None

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._line.send({key: value.hex()})

    def get(self, key: str) -> bytes | None:
        # What follows the verdict is no value.
        while key not in self._values and self.verdict is None and (message := self._line.poll()) is not None:
            self.take(message)
        return self._values.get(key)

    def take(self, message: Any) -> None:
        if isinstance(message, bool):
            self.verdict = message
        else:
            self._values |= {key: bytes.fromhex(text) for key, text in message.items()}

    def check(self) -> None:
        if self.verdict is False:
            raise SetupError("The job has called the change off.")
        self._line.check()


def slot_is_taken(rank: int) -> str:
    return (
        f"Rank {rank} of the job that runs there is alive. Give each process its own rank, and each job its own "
        "MASTER_PORT. To replace that rank, end its process first."
    )


def arrive(seat: Rendezvous, timeout: float, host: str | None = None) -> Arrival:
    """Wait until all ranks are starting, or until one that is running answers. It then gives a `Newcomer`."""
    lobby, nonce = Lobby(seat, seat.meetings, timeout, host), secrets.token_hex(16)
    text = f"The ranks differ in rejoin, which rank {seat.rank} has set. Use the same value on every rank."
    Board(seat.store, f"fng/{seat.meetings}").set("failed", text)
    seat.meetings += 1
    roll = _Roll(lobby, nonce)
    if (sponsor := lobby.knock(nonce, roll.is_complete)) is None:
        store = Shelf(lobby.entrances.own, f"{lobby.prefix}/{roll.view}")
        return Arrival(store, seat.rank, seat.world_size, seat.hosts_store, check=roll.check, lobby=lobby)
    newcomer = Newcomer(seat.store, seat.rank, seat.world_size, is_first=False, lobby=lobby)
    reply = newcomer.ask("brief", lambda _, reply: reply, (sponsor, nonce))
    compare({sponsor: {"protocol": reply["protocol"]}, seat.rank: {"protocol": PROTOCOL}})
    newcomer.briefing, newcomer.key = reply["briefing"], bytes.fromhex(reply["key"])
    return newcomer


class _Roll:
    """Each starting rank posts a nonce, and a digest of all. What a dead one has left there fits no such digest."""

    def __init__(self, lobby: Lobby, nonce: str) -> None:
        self._lobby, self._seat, self._nonce = lobby, lobby.seat, nonce
        self._nonces: list[str | None] = []
        self._checked_at, self._has_warned = time.monotonic(), False
        self._posted: list[Any] = []
        self.view = ""

    def is_complete(self, waited: float) -> bool:
        seat, entries = self._seat, self._entries()
        self._nonces = [entry and entry[0] for entry in entries]
        self._nonces[seat.rank] = self._nonce
        self.view = view = hashlib.blake2b(repr(self._nonces).encode(), digest_size=16).hexdigest()
        # Ranks that differ in their number find no common digest, so they name each other.
        odd = {
            rank: each for rank, each in enumerate(entries) if each and rank != seat.rank and each[2] != seat.world_size
        }
        if self._posted != (entry := [self._nonce, view, seat.world_size, [each[0] for each in odd.values()]]):
            self._lobby.board.set(f"starting/{seat.rank}", entry)
            self._posted = entry
        for rank, (_, _, world_size, named) in odd.items():
            if self._nonce in named:
                compare({rank: {"world_size": world_size}, seat.rank: {"world_size": seat.world_size}})
        missing = [rank for rank, entry in enumerate(entries) if rank != seat.rank and not (entry and entry[1] == view)]
        if missing and waited > self._lobby.timeout:
            absent = [rank for rank in missing if not entries[rank]]
            raise not_joined(absent or missing, seat.world_size, self._lobby.timeout)
        if missing and waited > GRACE and not self._has_warned:
            self._has_warned = True
            absent = [rank for rank in missing if not entries[rank]]
            _logger.warning("Rank %d is waiting for %s to join.", seat.rank, rank_names(absent or missing))
        return not missing

    def check(self) -> None:
        if time.monotonic() - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = time.monotonic()
        for rank, entry in enumerate(self._entries()):
            if entry and entry[0] != self._nonces[rank]:
                raise SetupError(
                    f"Another process has come as rank {rank} while the job was starting. Give each its own rank, "
                    "and start them again."
                )

    def _entries(self) -> list[Any]:
        return [self._lobby.board.get(f"starting/{rank}", _is_entry) for rank in range(self._seat.world_size)]


def _is_entry(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, str, int, list]


def _is_answer(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [int, int] and 0 <= value[0] < value[1]
