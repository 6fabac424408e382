"""Making the exchange that takes a job's last one's place, when a rank comes back or the table changes."""

import logging
import math
import random
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol

from fng._errors import FabricError, RankLost, SetupError, describe
from fng._grid import PROTOCOL
from fng._joining._changes import TOPIC, Change, Post, change_seat
from fng._joining._door import Door
from fng._joining._line import PATIENCE, Line
from fng._joining._lobby import Arrival, Newcomer, slot_is_taken
from fng._joining._standing import CLOSING, LOADING, STANDING, LastingService
from fng._joining._succession import DONE, Exchange
from fng._rendezvous import Rendezvous, polls, rank_names

_logger = logging.getLogger("fng")
_TEND_SECONDS = 0.05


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


class Generations(LastingService[Exchange]):
    """A job that takes lost ranks back.

    Until `start`, it is like a `Generation`. A newcomer's is in the service from the beginning.
    """

    def __init__(self, seat: Arrival, steward: Steward[Exchange]) -> None:
        # A newcomer stands as LOADING until a generation has been made in which it is not.
        self._is_loading = isinstance(seat, Newcomer)
        super().__init__(seat.rank, LOADING * self._is_loading)
        self._seat, self._steward, self._is_announced = seat, steward, not self._is_loading
        self._change: Change | None = None
        self._post = Post(seat.rank, self._handle)
        self._threads: list[threading.Thread] = []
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
                exchange.grid.set_marks(STANDING, self._standing)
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
            with suppress(FabricError):
                exchange.watch.keeper = old.watch.keeper  # not this thread, which has only made it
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
                return self._current.grid.lost, len(self._live_with(STANDING)) < len(self._live_with(0))
        return None

    def _before_service(self) -> None:
        self._steward.before_service(self._is_loading)
        if not self._is_announced:
            self._announce()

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

    def _tend(self) -> None:
        while not self._ended.wait(_TEND_SECONDS):
            self._retire()

    def _in_thread(self, work: Callable[[], object]) -> None:
        (thread := threading.Thread(target=work, name="fng-keeper", daemon=True)).start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]


def _lasting(marks: list[int]) -> list[int]:
    return [mark & ~(STANDING | DONE) for mark in marks]
