"""The health of ranks and banks, and the log of its changes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from fng import check_count

_LOG_LENGTH = 4096


class State(IntEnum):
    """Less is better. What is degraded still gives right answers, but is slow or likely to fail."""

    HEALTHY = 0
    DEGRADED = 1
    LOST = 2


@dataclass(frozen=True)
class Change:
    """`rank`, or only its bank of `expert`, went into `state` at `time`, in seconds since the epoch."""

    rank: int
    expert: int | None
    state: State
    reason: str
    time: float = field(default_factory=time.time, compare=False)


class Health:
    """What one process knows of every rank and bank. All start healthy, and any thread may call any method.

    A bank goes by its rank and its expert, because its index changes when its neighbours move.
    """

    def __init__(self, num_ranks: int) -> None:
        self.num_ranks = check_count("num_ranks", num_ranks)
        self._lock = threading.Lock()
        # Replaced and never changed, so readers need no lock.
        self._faults: dict[tuple[int, int | None], Change] = {}
        self._log: deque[Change] = deque(maxlen=_LOG_LENGTH)
        self._changes = 0
        # Called on the marking thread before the version changes. It must mark nothing.
        self.on_change: Callable[[Change], None] | None = None

    def mark(self, rank: int, state: State, reason: str, expert: int | None = None) -> bool:
        """Set the state of a rank, or of its bank of `expert`, and return whether that changed anything.

        A lost rank stays lost, and so do its banks, until `replace`. A lost bank of a live rank may be repaired and
        marked healthy.
        """
        rank = check_count("rank", rank, 0, self.num_ranks - 1)
        expert = None if expert is None else check_count("expert", expert, 0)
        if not isinstance(state, State):
            raise TypeError(f"state is {state!r}. Pass State.HEALTHY, State.DEGRADED or State.LOST.")
        with self._lock:
            before = self._faults.get((rank, expert))
            if self.state(rank) is State.LOST or state is (before.state if before else State.HEALTHY):
                return False
            change = Change(rank, expert, state, reason)
            faults = self._faults | {(rank, expert): change}
            if state is State.HEALTHY:
                del faults[rank, expert]
            self._faults = faults
            self._log.append(change)
            if self.on_change:
                self.on_change(change)
            # Last, so that whoever sees the new version also sees the new state.
            self._changes += 1
        return True

    def replace(self, rank: int, reason: str) -> None:
        """Another process has taken the rank's place, so all that was known of it is void."""
        with self._lock:
            self._faults = {key: change for key, change in self._faults.items() if key[0] != rank}
            self._log.append(Change(rank, None, State.HEALTHY, reason))
            self._changes += 1

    def state(self, rank: int, expert: int | None = None) -> State:
        """Of a rank, or of its bank of `expert`. A bank is no healthier than its rank."""
        if not 0 <= rank < self.num_ranks:
            raise ValueError(f"There is no rank {rank}. Use 0 to {self.num_ranks - 1}.")
        faults = self._faults
        return max((faults[key].state for key in ((rank, None), (rank, expert)) if key in faults), default=State(0))

    @property
    def version(self) -> int:
        """The number of changes so far. Read it before building a table, and build again once it differs."""
        return self._changes

    @property
    def faults(self) -> tuple[Change, ...]:
        """The latest change of everything that is not healthy: what a peer needs to `mark` to know the same."""
        return tuple(self._faults.values())

    @property
    def log(self) -> tuple[Change, ...]:
        """The last 4096 changes, oldest first."""
        with self._lock:
            return tuple(self._log)

    def copy(self) -> "Health":
        """The states at one instant, with an empty log. Changes to either leave the other alone."""
        other = Health(self.num_ranks)
        other._faults = self._faults
        return other


def snapshot(health: Health | None, num_ranks: int) -> Health:
    """A view that no other thread changes during a calculation. None is all healthy."""
    if health is None:
        return Health(num_ranks)
    if not isinstance(health, Health):
        raise TypeError(f"health is a {type(health).__name__}. Pass a pim_hbm_bypass.Health.")
    if health.num_ranks != num_ranks:
        raise ValueError(f"health has {health.num_ranks} ranks and the placement {num_ranks}. Use Health({num_ranks}).")
    return health.copy()
