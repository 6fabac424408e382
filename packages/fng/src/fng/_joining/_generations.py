"""A job's exchange, and the exchanges that take its place when a rank comes back or the table changes."""

import logging
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Generic, Protocol, TypeVar

from fng._errors import FabricError, RankLost, SetupError, describe
from fng._exchange import BaseExchange, Counters
from fng._grid import PROTOCOL
from fng._joining._changes import TOPIC, Change, Post, change_seat
from fng._joining._door import Door
from fng._joining._line import PATIENCE, Line
from fng._joining._lobby import Arrival, Newcomer, slot_is_taken
from fng._rendezvous import Rendezvous, polls, rank_names

_logger = logging.getLogger("fng")
Exchange = TypeVar("Exchange", bound=BaseExchange)

# The top byte of a rank's marks. A rank with none of the first four is in a service of its own.
LEFT, SERVING, CLOSING, LOADING, DONE = (1 << bit for bit in range(56, 61))
_STANDING = LEFT | SERVING | CLOSING | LOADING
_TEND_SECONDS = 0.05
# How long `serve` waits for a lost rank before it returns to its caller's loop.
_VIGIL_SECONDS = 1.0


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


class Steward(Protocol[Exchange]):
    """What the generations ask of the code above them, on any thread."""

    def connect(self, seat: Rendezvous, is_loading: bool) -> Exchange:
        """Collective. An exchange over a new grid, with the table that the ranks' offers give."""

    def note_switch(self, exchange: Exchange) -> None:
        """It is about to be the newest."""

    def briefing(self) -> Any:
        """JSON for a newcomer. A `SetupError` turns it away."""

    def before_service(self, is_newcomer: bool) -> None:
        """This rank's program enters a service or `serve`."""


class Generations(Generation[Exchange]):
    """A rank that leaves a service stays in it until all do, and so can take part in changes until then.

    Until `start`, it is like its base class. A newcomer's is in the service from the beginning.
    """

    def __init__(self, seat: Arrival, steward: Steward[Exchange]) -> None:
        self._seat, self._steward, self._rank = seat, steward, seat.rank
        self._retiring: list[Exchange] = []
        self._retired: Counters | None = None
        self._in_use: dict[int, list[Exchange]] = {}  # by thread
        self._books = threading.RLock()  # for those three and the newest exchange
        self._changing = threading.Lock()  # held for a whole change, and to enter or leave the service
        self._change: Change | None = None
        self._post, self._ended = Post(seat.rank, self._handle), threading.Event()
        self._service: AbstractContextManager[None] | None = None
        self._threads: list[threading.Thread] = []
        self._has_started = self._is_leaving = False
        # A newcomer stands as LOADING until a generation has been made in which it is not.
        self._is_loading = isinstance(seat, Newcomer)
        self._standing, self._is_announced = LOADING * self._is_loading, not self._is_loading
        if isinstance(seat, Newcomer):
            self._current, self._service = seat.enter(self._connect, lambda each: self._discard(each[0]))
            self._steward.note_switch(self._current)
            self._in_thread(self._tend)
        else:
            self._current = steward.connect(seat, self.is_loading)
        self._current.responders[TOPIC] = self._post.respond

    @property
    def key(self) -> bytes:
        """What only the job's ranks know. It stays when they come and go."""
        assert self._seat.key is not None
        return self._seat.key

    @property
    def exchange(self) -> Exchange:
        calls = self._in_use.get(threading.get_ident())
        return calls[-1] if calls else self._current

    @property
    def exchanges(self) -> list[Exchange]:
        with self._books:
            return [*self._retiring, self._current]

    @property
    def is_in_service(self) -> bool:
        return self._service is not None and not self._ended.is_set() and not self._current.grid.ended

    @property
    def is_loading(self) -> bool:
        """Whether this is a newcomer whose program has not yet entered the service. It stays so during a change."""
        return self._is_loading

    @property
    def is_settled(self) -> bool:
        """Whether the newest generation's table is the only one by which any rank routes."""
        return not (self._changing.locked() or self._retiring)

    def start(self) -> None:
        """The job has loaded. From now on it lets newcomers in, whenever all its ranks are in a service."""
        self._has_started = True
        door = Door(self._seat.lobby, self.key, self._receive, self._yield_to)
        self._in_thread(lambda: door.watch(self._state, self._ended))
        if not isinstance(self._seat, Newcomer):
            self._in_thread(self._tend)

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
        return self._leave()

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

    def counters(self) -> Counters:
        with self._books:
            parts = [each.counters() for each in self._retiring] + [self._retired] * (self._retired is not None)
            return sum(filter(None, parts), self._current.counters())

    def last(self, error: BaseException | None) -> Exchange:
        if self._current.grid.forked:
            return self._current
        with self._books:
            self._ended.set()
        if error is not None:
            for exchange in self.exchanges:
                exchange.grid.leave(error)
        with self._changing, suppress(FabricError):
            self._service = None
            self._stand(CLOSING)
            self._expel_loading_ranks()
        for _ in polls(math.inf):
            if self._retire(at_once=error is not None or threading.get_ident() in self._in_use):
                break
        # One that is inside torch's store when the interpreter ends would abort the process.
        for thread in self._threads:
            thread.join(PATIENCE)
        return self._current

    def change(self, newcomer: int | None = None, line: Line | None = None) -> bool:
        """Try to make the next generation with all live ranks, and return whether that has worked."""
        if not self._changing.acquire(timeout=0 if line is None else 1):
            return False
        if not self.is_in_service:
            self._changing.release()
            return False
        grid = self._current.grid
        terms = {"id": secrets.token_hex(16), "proposer": self._rank, "newcomers": [] if line is None else [newcomer]}
        terms |= {"generation": grid.id, "members": self._live_with(0)}
        self._change = Change(self._current, self._post, terms, line)
        return self._take_part(self._change, line)

    def _take_part(self, change: Change, line: Line | None = None) -> bool:
        """It holds `_changing`, and lets go of it."""
        old, terms, made, is_agreed = self._current, change.terms, None, False
        told = None  # a newcomer that has the terms
        try:
            if terms["proposer"] != self._rank or change.invite():
                if line:
                    line.send(terms | {"marks": old.grid.marks()})
                    told = line
                change.begin()
                seat = change_seat(change, self._rank, old.grid.world_size, terms, self.key, change.check)
                made = self._connect(seat, old.grid.marks(), old)
        except Exception as error:
            log = _logger.warning if told or not isinstance(error, FabricError) else _logger.info
            log("Rank %d could not change the job. %s", self._rank, describe(error))
        try:
            with suppress(FabricError):  # the job has ended for this rank
                is_agreed = change.agree(made is not None)
            change.end()
            if made and is_agreed:
                self._switch(*made, terms["newcomers"])
            elif made:
                self._discard(made[0])
            if told:
                with suppress(FabricError):
                    told.send(is_agreed)
        finally:
            self._change = None
            self._changing.release()
        return is_agreed

    def _connect(
        self, seat: Rendezvous, marks: list[int], old: Exchange | None = None
    ) -> tuple[Exchange, AbstractContextManager[None]]:
        exchange = self._steward.connect(seat, self.is_loading)
        try:
            if old:
                exchange.follow(old, prepares=not self.is_loading)
            exchange.responders[TOPIC] = self._post.respond
            # A newcomer starts with its predecessor's, by which it can tell what the job expects of it.
            exchange.grid.inherit_marks(_lasting(marks))
            if old:
                old.grid.pass_marks_to(exchange.grid, ~DONE)
            else:
                exchange.grid.set_marks(_STANDING, self._standing)
            exchange.route_again()
            (service := exchange.service()).__enter__()
        except BaseException:
            self._discard(exchange)
            raise
        return exchange, service

    def _discard(self, exchange: Exchange) -> None:
        exchange.retire(SetupError("It goes on in the generation before."))

    def _switch(self, exchange: Exchange, service: AbstractContextManager[None], newcomers: list[int]) -> None:
        for rank in newcomers:
            self._post.forget(rank)
        self._steward.note_switch(exchange)
        with self._books:
            old, self._current, self._service = self._current, exchange, service
            self._retiring.append(old)
            self._is_announced = not self._is_loading
            with suppress(FabricError):  # a rank may have set one during the change, and then been lost
                exchange.grid.inherit_marks(_lasting(old.grid.marks()))

    def _handle(self, sender: int, message: Any) -> bool:
        if (terms := message.get("terms")) is None:
            if (change := self._change) is not None and change.terms["id"] == message["id"]:
                change.take(sender, message)
            return True
        if not self._changing.acquire(blocking=False):
            return False
        if not (self.is_in_service and terms["generation"] == self._current.grid.id):
            self._changing.release()
            return False
        self._change = change = Change(self._current, self._post, terms)
        self._in_thread(lambda: self._take_part(change))
        return True

    def _receive(self, rank: int, line: Line) -> None:
        """On the door's thread."""
        errand = line.receive()
        try:
            with self.as_guest():
                # One that has only just died or stopped is lost by the time that this returns.
                if self._post.send(self.exchange, rank, {"id": None}):
                    raise SetupError(slot_is_taken(rank))
                if closing := self._live_with(CLOSING):
                    raise SetupError(f"The job is closing on {rank_names(closing)}. Start it again when it has ended.")
            briefing = self._steward.briefing()
        except SetupError as error:
            line.send({"refusal": str(error)})
            raise
        except FabricError as error:
            return line.send({"later": str(error)})
        if errand == "brief":
            return line.send({"briefing": briefing, "key": self.key.hex(), "protocol": PROTOCOL})
        if not self.change(rank, line):
            line.send({"later": "A rank is outside the service, or busy with another change."})

    def _yield_to(self, ranks: list[int]) -> None:
        text = f"The network was cut, and the job has gone on with {rank_names(ranks)}. Start this rank again."
        self._current.grid.leave(RankLost(text), end_job=True)

    def _state(self) -> tuple[tuple[int, ...], bool] | None:
        with suppress(FabricError):
            if self.is_in_service:
                return self._current.grid.lost, len(self._live_with(_STANDING)) < len(self._live_with(0))
        return None

    def _live_with(self, bits: int) -> list[int]:
        """With 0, all live ranks."""
        with self._books:
            grid = self._current.grid
            lost, marks = grid.lost, grid.marks()
        return [rank for rank, mark in enumerate(marks) if rank not in lost and (mark & bits or not bits)]

    def _stand(self, standing: int) -> None:
        with self._books:
            self._standing = standing
            self._current.grid.set_marks(_STANDING, standing)

    def _enter(self, standing: int) -> None:
        if threading.get_ident() in self._in_use:
            raise FabricError("Cannot serve or start a service inside another call. Wait until that has returned.")
        self._steward.before_service(self._is_loading)
        if not self._is_announced:
            self._announce()
        with self._changing:
            self._stand(standing)
            if self._service is None:
                self._current.keeps_handlers, self._is_leaving = True, False
                (service := self._current.service()).__enter__()
                self._service = service

    def _announce(self) -> None:
        with self._changing:
            self._is_loading = False
        grid, start = self._current.grid, time.monotonic()
        while not (self._is_announced or self.change()):
            self._current.grid.native.check()
            if time.monotonic() - start > grid.options.step_timeout:
                raise SetupError(
                    f"Rank {self._rank} has loaded, but the job has not taken it in. See the other ranks' output."
                )
            time.sleep(random.uniform(0, 2 * _TEND_SECONDS))

    def _leave(self) -> bool:
        """Returns whether anybody may still bring work."""
        vigil = time.monotonic() + _VIGIL_SECONDS
        for _ in polls(math.inf):
            self._current.grid.native.check()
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
        if self._live_with(_STANDING) != live:
            return False
        if self._live_with(LEFT | CLOSING):
            return True
        return not self._live_with(LOADING) and (len(live) == self._seat.world_size or time.monotonic() > vigil)

    def _expel_loading_ranks(self) -> None:
        for rank in set(self._live_with(LOADING)) - {self._rank}:
            self._current.grid.native.expel(rank, f"The service ended while rank {rank} was still loading.")

    def _tend(self) -> None:
        while not self._ended.wait(_TEND_SECONDS):
            self._retire()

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

    def _in_thread(self, work: Callable[[], object]) -> None:
        (thread := threading.Thread(target=work, name="fng-keeper", daemon=True)).start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]


def _lasting(marks: list[int]) -> list[int]:
    return [mark & ~(_STANDING | DONE) for mark in marks]
