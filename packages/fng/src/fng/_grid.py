"""The grid: one rank's heap and its links to all the others."""

import os
import secrets
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from fng import _native
from fng._address import LAST_OFFSET
from fng._checks import check_count, check_seconds
from fng._errors import FabricError, SetupError, describe
from fng._rendezvous import Rendezvous, compare
from fng.transports import TRANSPORTS, verbs
from fng.transports._pcie import ADDRESS
from fng.transports._wiring import Wiring
from fng.transports.shm import SharedMemory

if TYPE_CHECKING:
    from typing_extensions import Buffer

_LINE = 64
_WRITTEN = 1 << 63  # in a rank's marks
# Ranks refuse to connect unless they lay out and read a heap alike.
PROTOCOL = 10
_LAST_WORD = 2**64 - 1
# With its id, this tells a process from those of other hosts.
_TOKEN = secrets.randbits(64)


@dataclass(frozen=True)
class GridOptions:
    """How a rank connects and how long it waits.

    Attributes:
        transport: "shm", "verbs", "tcp" or "nixl" for all peers, or "auto" for the first of the first three that
            reaches each.
        peer_timeout: seconds without a heartbeat before a rank counts as lost.
        step_timeout: seconds to wait for a live rank, or for one to join.
        sparse: take the heap's memory only when it is touched. A shortage then kills the process.
        host: a name for this rank's host. By default FNG_HOST, or else one that ranks which can share memory share.
        survive: go on without a lost rank. Otherwise the first loss ends the job.
        gpu: the PCI address of this rank's GPU, such as "0000:3b:00.0". The rank takes the RDMA card nearest to it.
    """

    transport: str = "auto"
    peer_timeout: float = 10.0
    step_timeout: float = 300.0
    sparse: bool = False
    host: str | None = None
    survive: bool = False
    gpu: str | None = None

    def __post_init__(self) -> None:
        if self.transport not in ("auto", *TRANSPORTS):
            raise ValueError(f'There is no transport {self.transport!r}. Use "auto", "shm", "verbs", "tcp" or "nixl".')
        if not isinstance(self.host, str | None):
            raise TypeError(f"host is {self.host!r}. Pass a string that is equal on the ranks of one host.")
        if self.gpu is not None and not (isinstance(self.gpu, str) and ADDRESS.fullmatch(self.gpu)):
            raise ValueError(f'gpu is {self.gpu!r}. Pass a PCI address as sysfs writes it, such as "0000:3b:00.0".')
        check_seconds("peer_timeout", self.peer_timeout)
        check_seconds("step_timeout", self.step_timeout)


class Grid:
    """One rank of a job. Making it is collective, and returns once every rank has connected.

    Args:
        heap_bytes: the size of each rank's heap, which starts as zeros.
        settings: JSON values that must be equal on all ranks. A difference raises on all of them.
        offer: a JSON value of this rank's own.

    Attributes:
        offers: each rank's.
        absent: the ranks that were lost before it was made. Their entries in the lists mean nothing.
        is_first: false if it takes another grid's place in a running job. A failure to make it then ends no job.
        hosts: each rank's host, numbered from 0.
        transports: how this rank reaches each one: "shm", "verbs", "tcp" or "nixl", "local" for itself, or "none".
        job: equal for the grids in which the same processes have the same ranks. It differs between the ranks.
        id: tells this grid from others, and is the same on all ranks.
        rdma: the end of the verbs transport, while any peer is reached through it.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        heap_bytes: int,
        options: GridOptions = GridOptions(),
        settings: Mapping[str, Any] | None = None,
        offer: Any = None,
    ) -> None:
        self.absent, self.is_first, self._marking = rendezvous.absent, rendezvous.is_first, threading.Lock()
        self.rank, self.world_size, self.options = rendezvous.rank, rendezvous.world_size, options
        self._inherited: Sequence[int] = [0] * self.world_size
        self._heir: tuple[Grid, int] | None = None
        self._pid = os.getpid()
        self._allocated = 0
        self._lost: tuple[int, ...] = ()
        self._native: _native.Grid | None = None
        self.rdma: verbs.Endpoint | None = None
        with rendezvous.meeting(options.step_timeout, options.host) as meeting:
            self.heap_bytes = _whole_lines(check_count("heap_bytes", heap_bytes, 0, LAST_OFFSET // 2))
            agreed = {"protocol": PROTOCOL, "transport": options.transport}
            agreed |= {**(settings or {}), "survive": options.survive}
            meeting.gather("settings", agreed | {"heap_bytes": self.heap_bytes}, compare)
            size = self.heap_bytes + _native.liveness_bytes(self.world_size)
            host = options.host or os.environ.get("FNG_HOST")
            with closing(SharedMemory(self.rank, size, options.sparse, host)) as memory:
                try:
                    self._connect(memory, Wiring(meeting, memory, options.transport, options.peer_timeout, options.gpu))
                    ours = [_TOKEN, self._pid, secrets.randbits(64), offer]
                    linked = meeting.gather("linked", ours, self._watch_for_losses())
                    self.id, self.offers = linked[0][2], [each[3] for each in linked]
                    processes = tuple(tuple(each[:2]) for each in linked)
                    self.job = hash((self.rank, processes if self.is_first else self.id)) % 2**64
                except BaseException as error:
                    # Said before the heap closes, so that peers report this and not a missing heap.
                    with suppress(FabricError):  # the store itself may be what failed
                        meeting.fail(error)
                    self.leave(error, end_job=self.is_first)
                    self.close()
                    # Or the error's frames would keep the heap registered.
                    traceback.clear_frames(error.__traceback__)
                    raise

    @property
    def native(self) -> _native.Grid:
        if self._native is None:
            raise self.closed_error()
        if self.forked:
            raise FabricError("A forked process cannot use its parent's rank. Make these calls in the parent.")
        return self._native

    @property
    def closed(self) -> bool:
        return self._native is None

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def lost(self) -> tuple[int, ...]:
        """The ranks that have died, fallen silent or left with an error."""
        return self._lost if self.closed else tuple(self.native.lost())

    @property
    def ended(self) -> bool:
        """Whether the job is over for this rank."""
        return self.closed or self.native.ended() or (bool(self.lost) and not self.options.survive)

    def closed_error(self) -> FabricError:
        return FabricError(f"Rank {self.rank} has closed its connections. Connect again to go on.")

    def start_surviving(self) -> None:
        """Go on without lost ranks from now on. All ranks call it at one point, such as after a commit."""
        self.native.start_surviving()
        self.options = replace(self.options, survive=True)

    def allocate(self, size: int) -> int:
        """The offset of `size` unused bytes. Ranks that allocate alike get the same offsets."""
        offset = self._allocated
        if offset + check_count("size", size, 0, LAST_OFFSET) > self.heap_bytes:
            raise ValueError(f"The heap has {self.heap_bytes - offset} bytes left, not {size}. Raise heap_bytes.")
        self._allocated += _whole_lines(size)
        return offset

    def put(self, address: int, data: "Buffer") -> None:
        """Write contiguous `data` at a global address. Its rank takes no part, and sees it after a signal."""
        self.native.put(check_count("address", address, 0, _LAST_WORD), data)

    def put_rows(self, address: int, data: "Buffer", row_bytes: int, rows: Sequence[int]) -> None:
        """Write the chosen rows of `data` at a global address, one after another."""
        self.native.put_rows(
            check_count("address", address, 0, _LAST_WORD), data, check_count("row_bytes", row_bytes), rows
        )

    def signal(self, address: int, value: int) -> None:
        """Write 8 bytes that the target sees only after this thread's earlier puts to it."""
        self.native.signal(check_count("address", address, 0, _LAST_WORD), check_count("value", value, 0, _LAST_WORD))

    def wait(self, offset: int, value: int, *, source: int) -> int:
        """Wait until rank `source` has set the local signal at `offset` to at least `value`, and return it."""
        offset, value = (
            check_count("offset", offset, 0, LAST_OFFSET),
            check_count("value", value, 0, _LAST_WORD),
        )
        return self.native.wait(offset, value, check_count("source", source, 0, self.world_size - 1))

    def read(self, offset: int, size: int) -> bytes:
        """A copy of part of this rank's heap."""
        return self.native.read(
            check_count("offset", offset, 0, LAST_OFFSET), check_count("size", size, 0, LAST_OFFSET)
        )

    def set_marks(self, mask: int, value: int) -> None:
        """Set those bits of a word that all ranks can read. They see it before anything that this rank sends later."""
        with self._marking:
            now = self._marks_of(self.rank) & ~mask | value & mask | _WRITTEN
            if now != self.native.mark_of(self.rank):
                self.native.set_mark(now)
            if heir := self._heir:
                with suppress(FabricError):  # it may have been discarded
                    heir[0].set_marks(mask & heir[1], value)

    def marks(self) -> list[int]:
        """Each rank's word, of 63 bits. It outlasts its rank."""
        return list(map(self._marks_of, range(self.world_size)))

    def inherit_marks(self, words: Sequence[int]) -> None:
        """Each stands until its rank sets a mark here, which one that is lost in between never does."""
        self._inherited = words

    def pass_marks_to(self, heir: "Grid", mask: int) -> None:
        """Those bits of this rank's word, now and whenever it sets one here."""
        with self._marking:
            self._heir = heir, mask
            heir.set_marks(mask, self._marks_of(self.rank))

    def _marks_of(self, rank: int) -> int:
        word = self.native.mark_of(rank)
        return word & ~_WRITTEN if word else self._inherited[rank]

    def cut(self, peer: int) -> None:
        """Drop all that this rank sends to `peer` from now on, as a broken cable would. For drills and tests."""
        if check_count("peer", peer, 0, self.world_size - 1) == self.rank:
            raise ValueError(f"Rank {peer} has no link to itself to cut. Name another rank.")
        self.native.cut(peer)

    def leave(self, error: BaseException, *, end_job: bool = False) -> None:
        """Drop out, with `error`'s text as the reason. With `end_job`, not even ranks that survive losses go on."""
        if not (self.closed or self.forked):
            self.native.leave(f"Rank {self.rank} left the job. {describe(error)}", end_job)

    def close(self, error: BaseException | None = None) -> None:
        """Release the heaps. Without an `error` this is no loss, and only a peer that needs this rank raises."""
        if self.closed or self.forked:
            return
        if error is not None:
            self.leave(error)
        self._lost = self.lost
        native, self._native, self.rdma, self._heir = self.native, None, None, None
        native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(error)

    def _connect(self, memory: SharedMemory, wiring: Wiring) -> None:
        ranks, options = range(self.world_size), self.options
        patience = options.peer_timeout, options.step_timeout, options.survive
        self.hosts, self.transports = wiring.hosts, tuple(wiring.transports.get(rank, "none") for rank in ranks)
        self._native = _native.Grid(memory.heap, [wiring.ways.get(rank) for rank in ranks], self.rank, *patience)
        self.rdma = wiring.rdma

    def _watch_for_losses(self) -> Callable[[dict[int, Any]], None]:
        """A loss ends the job only if some rank has still not linked when the store is read after that loss."""
        troubled = False

        def watch(linked: dict[int, Any]) -> None:
            nonlocal troubled
            if troubled and len(linked) + len(self.absent) < self.world_size:
                self.native.check()
                if not self.is_first:
                    raise SetupError(self.native.reasons())
                self.native.end_job("Start the job again.")
            troubled = self.native.ended() or self.native.losses() > len(self.absent)

        return watch


def _whole_lines(size: int) -> int:
    return -(-size // _LINE) * _LINE
