"""The part of an exchange that knows no array library: its calls in step, and its end."""

import ctypes
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from fng import _native
from fng._errors import FabricError, OutOfStep, RankLost, StepAborted, describe
from fng._grid import Grid
from fng._row_format import RowFormat
from fng._serving import Server

_MOST_JSON = 256 << 20


@dataclass(frozen=True)
class Counters:
    """Totals since connecting. The lists count (row, key) pairs."""

    sent_per_key: list[int]
    received_per_key: list[int]
    sent_per_rank: list[int]
    bytes_sent: int

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(
            list(map(operator.add, self.sent_per_key, other.sent_per_key)),
            list(map(operator.add, self.received_per_key, other.received_per_key)),
            list(map(operator.add, self.sent_per_rank, other.sent_per_rank)),
            self.bytes_sent + other.bytes_sent,
        )


class BaseExchange(Server):
    """`Server` describes the arguments."""

    # Exceptions with which all ranks leave a call in step at the same point, and that abort nothing.
    _early_ends: ClassVar[tuple[type[Exception], ...]] = ()

    def __init__(self, grid: Grid, row_format: RowFormat, owners: Sequence[int], local_keys: Sequence[int]) -> None:
        super().__init__(grid, row_format, owners, local_keys)
        self._last_counters = self.counters()

    def _await_device(self) -> None:
        """Before a call's end is confirmed: wait for rounds that are only queued, and raise if one has failed."""

    def counters(self) -> Counters:
        return Counters(*self._open.counters()) if self._open else self._last_counters

    def call(self, serving: bool, confirm: bool = False) -> AbstractContextManager[bool]:
        """One call, in step or serving. Inside another, it takes that one's mode, which it gives.

        A serving call ends once every rank has ended its own or is in `serve`, and answers their rows until
        then. Inside a service it ends at once. An error in a call in step makes the peers' matching call raise
        StepAborted.

        Args:
            confirm: end a call in step with an empty exchange. Use it if the call can raise after its last one.
        """
        engine = self._engine
        return engine.call(serving) if serving or engine.mode() is not None else self._call_in_step(confirm)

    @contextmanager
    def _call_in_step(self, confirm: bool) -> Iterator[bool]:
        self.directory.before_step()
        with self._engine.call(False):
            exchange = self._exchange
            try:
                yield False
                if confirm:
                    self._await_device()
                    exchange.confirm_step()
            except (Exception, GeneratorExit) as error:
                # If the job has ended meanwhile, the caller's own error is still the one to report.
                with suppress(FabricError):
                    if not isinstance(error, self._early_ends) and not _has_voted(error):
                        exchange.abort_step(f"Rank {self.grid.rank} raised in this call. {describe(error)}")
                raise
            except BaseException as error:
                self._leave(error)
                raise

    @contextmanager
    def together(self, name: str) -> Iterator[Callable[[Any], list[Any]]]:
        """A call in step that ends its span with a vote: it returns on all ranks or raises on all. Gives `gather`."""
        with self.call(serving=False):
            self._await_device()
            self.announce(name)
            yield self.gather
            self._exchange.commit()

    def announce(self, name: str) -> None:
        """In step. Raises unless all ranks are in the call of this name."""
        remedy = "Make the same calls on every rank, and so give each the same number of batches."
        try:
            names = self.gather(name)
        except OutOfStep as error:
            error.add_note(f"Rank {self.grid.rank} is in {name}. {remedy}")
            raise
        for rank, theirs in zip(self.members, names, strict=True):
            if theirs != name:
                raise OutOfStep(f"Rank {rank} is in {theirs}, while rank {self.grid.rank} is in {name}. {remedy}")

    def gather(self, value: Any) -> list[Any]:
        """Every member's JSON `value`, in step."""
        with self._in_step():
            text = json.dumps(value).encode()
            sizes = {rank: ctypes.c_uint32(len(text)) for rank in self.members}
            self._share_objects(sizes)
            if max(size.value for size in sizes.values()) > _MOST_JSON:
                raise FabricError(f"A rank shares more than {_MOST_JSON} bytes of JSON. Send it as a tensor.")
            texts = {rank: ctypes.create_string_buffer(size.value) for rank, size in sizes.items()}
            texts[self.grid.rank].raw = text
            self._share_objects(texts)
            return [json.loads(each.raw) for each in texts.values()]

    def gather_by_rank(self, value: Any) -> list[Any]:
        """The same with an entry for each rank. That of one which is no member is this rank's own."""
        values = dict(zip(self.members, self.gather(value), strict=True))
        return [values.get(rank, value) for rank in range(self.grid.world_size)]

    def _share_objects(self, parts: Mapping[int, Any]) -> None:
        extents = {rank: (ctypes.addressof(part), ctypes.sizeof(part)) for rank, part in parts.items()}
        self._exchange.share(self._by_rank(extents))

    def _by_rank(self, extents: Mapping[int, tuple[int, int]]) -> list[tuple[int, int]]:
        return [extents.get(rank, (0, 0)) for rank in range(self.grid.world_size)]

    def close(self, error: BaseException | None = None) -> None:
        """Serve until every rank is closing, then release the heaps. With an `error`, leave at once."""
        if error is None:
            self.close_together([self])
        else:
            self._release(error)

    def retire(self, error: BaseException | None = None) -> None:
        """Release the heaps at once, when no rank needs this exchange any more. Its successor keeps the layers."""
        if (engine := self._running) is not None:
            engine.stop()
        self._layers, self.responders = [], {}
        self._release(error)

    @staticmethod
    def close_together(exchanges: Sequence["BaseExchange"]) -> None:
        """Close several exchanges of one rank, serving all of them, since a peer may still need any."""
        exchanges = [each for each in exchanges if not (each.grid.closed or each.grid.forked)]
        try:
            _native.close_engines([each._engine for each in exchanges if not each.grid.ended])
        except BaseException as error:
            for each in exchanges:
                each._release(error)
            raise
        for each in exchanges:
            each._release(None)

    def _in_step(self) -> AbstractContextManager[bool]:
        engine = self._engine
        if mode := engine.mode():
            with engine.call(True):  # which has its own words for a layer's function
                raise FabricError(
                    "This call moves in step, so it cannot be part of a serving call. Use a layer, or make it outside."
                )
        return self._call_in_step(False) if mode is None else engine.call(False)

    def _release(self, error: BaseException | None) -> None:
        if error is not None:
            self.grid.leave(error)
        if (engine := self._running) is not None:
            engine.stop()
        self._last_counters = self.counters()
        self.grid.close(error)
        self._open = self._running = None
        # A closed exchange may be kept for its counters, and must then keep no weights.
        self._prepared = []
        self._layers.clear()
        self.responders.clear()


def _has_voted(error: BaseException) -> bool:
    return isinstance(error, StepAborted) or (isinstance(error, RankLost) and not error.fatal)
