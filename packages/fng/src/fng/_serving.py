"""The serving side of an exchange: what its native engine asks of Python, and how a rank waits for work."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol, TypeAlias

from fng import _native
from fng._directory import Directory
from fng._errors import FabricError, RankLost, Refused
from fng._grid import Grid
from fng._row_format import RowFormat

_logger = logging.getLogger("fng")

# (a question, the most bytes of an answer) -> the answer, or None to refuse
Responder: TypeAlias = Callable[[bytes, int], bytes | None]


class NativeHandler(NamedTuple):
    """Answers a layer's rows in host memory with no Python. csrc/engine/host.h has the function's signature.

    Attributes:
        keys: it takes only the local keys below this, and only the variant 0. Other rows go to the Python handler.
        owner: keeps the context and the weights alive.
    """

    function: int
    context: int
    keys: int
    owner: object


class Relay(Protocol):
    """A C function with which native code sends a layer's rows to their owners. csrc/engine/bindings.cpp has it."""

    @property
    def function(self) -> int: ...

    @property
    def context(self) -> int: ...

    def raise_error(self) -> None:
        """That for which the function has returned false."""


class Watch(Protocol):
    """Notices a deadlock in a wait that is not the engine's own. csrc/engine/engine.h describes it."""

    keeper: int
    is_claimed: bool

    def begin_wait(self) -> None: ...

    def break_deadlock(self, peer: int, /) -> None: ...


class _Layer(NamedTuple):
    handler: Callable[..., Any]
    prepare: Callable[[], NativeHandler | None] | None


class Server:
    """Takes over `grid` and its whole heap.

    A row goes once to each rank that owns one of its keys, and arrives with each key replaced by its local key.

    Args:
        owners: for each key, its rank. The same on all ranks, unless the grid survives losses and keys have copies.
        local_keys: for each key, what this rank calls it, or -1 where it is another's.

    Attributes:
        directory: finds other owners, if the grid survives losses.
        responders: by topic, what answers a peer's `ask` while this rank serves.
        members: the ranks that move in step. A lost one leaves when a call raises RankLost for it.
        on_fewer_members: if set, it is called then.
        keeps_handlers: whether it keeps those that it prepares, for an exchange that will `follow` it.
    """

    def __init__(self, grid: Grid, row_format: RowFormat, owners: Sequence[int], local_keys: Sequence[int]) -> None:
        self.grid, self.row_format = grid, row_format
        self.owners, self.local_keys = owners, local_keys
        self.capacity = row_format.capacity(grid.world_size, grid.heap_bytes)
        self.directory = Directory()
        self.responders: dict[str, Responder] = {}
        self.members = tuple(rank for rank in range(grid.world_size) if rank not in grid.absent)
        self.on_fewer_members: Callable[[], None] | None = None
        self._layers: list[_Layer] = []
        self._routing = threading.RLock()
        self._losses_seen, self._losses_told = 0, len(grid.absent)
        self._prepared: list[NativeHandler | None] = []
        self._inherits = self.keeps_handlers = False
        # Forgotten at the next call, so that a repaired copy needs no announcement.
        self._refused: set[tuple[int, int]] = set()
        self._avoided: tuple[int, ...] = ()
        base = grid.allocate(grid.heap_bytes)
        exchange = _native.Exchange(grid.native, row_format.layout(self.capacity), base, owners, local_keys)
        self._open: _native.Exchange | None = exchange
        self._running: _native.Engine | None = _native.Engine(exchange, self, grid.job, grid.id)

    @property
    def _exchange(self) -> _native.Exchange:
        self.grid.native  # noqa: B018  (raises once closed)
        assert self._open is not None
        return self._open

    @property
    def _engine(self) -> _native.Engine:
        if (engine := self._running) is None:
            raise self.grid.closed_error()
        return engine

    @property
    def watch(self) -> Watch:
        return self._engine

    @property
    def in_call(self) -> bool:
        """Whether this thread is."""
        return self._mode() is not None

    @property
    def in_serving_call(self) -> bool:
        return bool(self._mode())

    def add_layer(self, handler: Callable[..., Any], prepare: Callable[[], NativeHandler | None] | None = None) -> int:
        """Returns the layer's number, which must be the same on all ranks.

        Args:
            handler: answers the layer's served rows.
            prepare: called whenever this rank begins to serve. What it returns answers until then in Python's stead.
        """
        self._layers.append(_Layer(handler, prepare))
        return len(self._layers) - 1

    def follow(self, before: "Server", prepares: bool) -> None:
        """Answer as `before` does, in the middle of whose service this one is about to begin its own.

        Args:
            prepares: whether to make native handlers if `before` has none.
        """
        self._layers, self.responders, self._prepared = before._layers, before.responders, before._prepared
        self._inherits, self.keeps_handlers = bool(self._prepared) or not prepares, True

    def forget_handlers(self) -> None:
        """After a service. They keep the weights alive, which this rank may now replace."""
        self.keeps_handlers, self._prepared = False, []

    def route_again(self) -> None:
        """Ask the directory for the owners before the next request."""
        self._losses_seen = -1
        self._engine.forget_losses()

    def bypass_native_handlers(self) -> None:
        """From any thread: all rows go to Python, until this rank next begins to serve."""
        self._prepared[:] = [None] * len(self._prepared)
        if (engine := self._running) is not None:
            engine.bypass()

    def relay(self) -> Relay:
        """For one thread, inside a serving call, and for rows in host memory."""
        return self._engine.relay()

    def ask(self, rank: int, topic: str, question: bytes) -> bytes | None:
        """The answer of that rank's responder, in a serving call. None if it refuses or is lost."""
        engine = self._engine
        with engine.call(True):
            return engine.ask(rank, topic.encode() + b"\0" + question)

    @property
    def most_bytes(self) -> int:
        """Of an answer, and of a question with its topic."""
        return self._exchange.most_bytes()

    def serve(self, first: Callable[[], None] | None = None) -> bool:
        """Answer the other ranks until all of them are in `serve` too, or closing. It has no deadline.

        Returns whether anybody is left who may bring work.

        Args:
            first: runs before that as part of this call, so the peers need none that matches it.
        """
        return self._engine.serve(first)

    def service(self) -> AbstractContextManager[None]:
        """Inside it a thread answers the other ranks, and serving calls wait for none of theirs. Leaving is `serve`."""
        return self._engine.service()

    def avoid(self, ranks: Collection[int]) -> None:
        """For the rest of this call, send `ranks` no row that another can take. The call must have no backward pass."""
        with self._routing:
            if (ranks := tuple(ranks)) != self._avoided:
                self._follow_losses()
                self._engine.note_detour()
                self._avoided = ranks
                self._reroute()

    def relocate(self, owners: Sequence[int], local_keys: Sequence[int]) -> None:
        """Give the keys other owners and local keys. All ranks call it after one commit."""
        with self._routing:
            self._exchange.relocate(owners, local_keys)
            self.owners, self.local_keys = owners, local_keys
            self._refused.clear()
            self._losses_seen = self.grid.world_size - len(self.members)
            # The new owners may include a rank that has been lost since the commit.
            self._engine.forget_losses()

    @contextmanager
    def or_leave(self, kind: type[BaseException] = BaseException) -> Iterator[None]:
        """If the block raises, this rank leaves the job. For work that peers rely on, and that no vote can undo."""
        try:
            yield
        except kind as error:
            self._leave(error)
            raise

    def _mode(self) -> bool | None:
        return None if (engine := self._running) is None else engine.mode()

    def _follow_losses(self) -> None:
        """Send no more rows to a rank that is lost."""
        if self.grid.options.survive and (losses := self.grid.native.losses()) > self._losses_seen:
            self._refused.clear()
            self._reroute()
            if losses > self._losses_told:
                self._losses_told = losses
                _logger.warning("Rank %d goes on. %s", self.grid.rank, self.grid.native.reasons().strip())

    def _reroute(self) -> None:
        lost = self.grid.lost
        if (owners := self.directory.owners(lost, self._refused)) is None:
            if outage := self.directory.outage(lost, self._refused):
                self.route_again()
                raise outage
            if not self._refused:
                self.grid.native.end_job("Start the job again.")
            self.grid.native.check()  # a rank that has ended the job counts as lost here, and has given the cause
            refusals = ", ".join(f"rank {rank} for id {key}" for rank, key in sorted(self._refused))
            error = FabricError(f"An id has no sound copy left. These refused: {refusals}. Start the job again.")
            self.grid.leave(error, end_job=True)
            raise error
        if self._avoided:
            owners = self.directory.detours(owners, self._avoided, lost, self._refused, self.in_serving_call)
        self._exchange.reroute(owners)
        self.owners, self._losses_seen = owners, len(lost)

    # The engine calls the rest by name. An interrupt may end any of them, and it is then called again.

    def _room(self, count: int) -> Any:
        """New rows with their keys and weights, whose method `addresses` says where those lie."""
        raise NotImplementedError("Serving rows takes a front end, such as fng.torch.Exchange.")

    def _sums(self, handler: Callable[..., Any], rows: Any, variant: int) -> tuple[int, object]:
        """The address of the handler's result, and what keeps that alive."""
        raise NotImplementedError

    def _prepare(self) -> list[NativeHandler | None]:
        if self._inherits:
            self._inherits = False
            return list(self._prepared)
        with self.or_leave(Exception):
            self.directory.before_serving()
            layers = () if self.directory.may_refuse() else self._layers
            handlers = [layer.prepare() if layer.prepare else None for layer in layers]
            if self.keeps_handlers:
                self._prepared = list(handlers)
            return handlers

    def _compute(self, layer: int, variant: int, rows: Any) -> tuple[int, object] | int:
        """The sums, or a key that this rank refuses."""
        with self.or_leave(Exception):
            if layer >= len(self._layers):
                raise FabricError(
                    f"A peer sent rows for layer {layer}, but rank {self.grid.rank} has made only "
                    f"{len(self._layers)}. Make all layers on every rank before the first call."
                )
            key = self.directory.refusal(rows.keys)
            try:
                return self._sums(self._layers[layer].handler, rows, variant) if key is None else key
            except Refused as refusal:
                return refusal.key

    def _respond(self, message: bytes, most: int) -> bytes | None:
        topic, _, question = message.partition(b"\0")
        with self.or_leave(Exception):
            responder = self.responders.get(topic.decode())
            answer = responder(question, most) if responder else None
            if answer is not None and len(answer) > most:
                raise ValueError(f"The answer about {topic.decode()} has {len(answer)} bytes. Give at most {most}.")
            return answer

    def _route(self, refusals: Sequence[tuple[int, int]]) -> None:
        with self._routing:
            self._follow_losses()
            if refusals:
                self._engine.note_detour()
                self._refused.update(refusals)
                self._reroute()

    def _forget_detours(self) -> None:
        with self._routing:
            self._refused.clear()
            self._avoided = ()
            try:
                self._route(())
                self._reroute()
            except RankLost as error:  # in an outage, only a call with rows should raise
                if error.fatal:
                    raise

    def _explain(self, error: RankLost) -> RankLost:
        if not error.fatal and not self.grid.closed:
            self.members = tuple(self._exchange.members())
            try:
                self._route(())
            except RankLost as last:
                error = last
            if self.on_fewer_members:
                self.on_fewer_members()
        return self.directory.explain(error)

    def _leave(self, error: BaseException) -> None:
        # A rank that is alone keeps nobody waiting, and can simply make its next call.
        if self.grid.world_size > 1:
            self.grid.leave(error)
