"""The placement table: which banks of which ranks hold each expert, and which copy a token takes."""

import functools
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self

from pim_hbm_bypass._health import Health, State, snapshot
from pim_hbm_bypass._shares import by_host, shares


class Distance(IntEnum):
    """How far a token travels to an expert. Less is nearer."""

    LOCAL = 0
    HOST = 1
    REMOTE = 2


@dataclass(frozen=True, init=False)
class Placement:
    """`experts[rank][bank]` is the expert in that bank. A rank may hold any number, or none.

    An expert has one bank or several, each on another rank.

    Attributes:
        hosts: the number of each rank's host. By default all ranks share one.
        drained: the ranks that hold nothing, and that no plan gives anything until they are restored.
    """

    experts: tuple[tuple[int, ...], ...]
    hosts: tuple[int, ...]
    drained: tuple[int, ...]
    _holders: tuple[tuple[int, ...], ...] = field(init=False, repr=False, compare=False)

    def __init__(
        self, experts: Iterable[Iterable[int]], hosts: Iterable[int] | None = None, drained: Iterable[int] = ()
    ) -> None:
        table = tuple(tuple(map(operator.index, held)) for held in experts)
        object.__setattr__(self, "experts", table)
        object.__setattr__(self, "_holders", _holders_in(table))
        object.__setattr__(self, "hosts", _checked_hosts(hosts, len(table)))
        object.__setattr__(self, "drained", tuple(sorted(set(map(operator.index, drained)))))
        for rank in self.drained:
            if self._held_by(rank):
                raise ValueError(f"Rank {rank} is drained, but holds {list(table[rank])}. Use drain to empty it.")

    @classmethod
    def even(cls, num_experts: int, num_ranks: int, replicas: int = 1, hosts: Iterable[int] | None = None) -> Self:
        """Runs of neighbouring experts, with the remainder on the first ranks: 10 on 4 is 3, 3, 2, 2.

        An expert's copies are on as many hosts as can be. Ranks differ by at most one bank, unless the hosts differ
        so much in size that this would put two copies on one of them.
        """
        _check_counts(num_experts, num_ranks)
        return cls.shared(num_experts, [None] * num_ranks, None, replicas, hosts)

    @classmethod
    def shared(
        cls,
        num_experts: int,
        limits: Sequence[int | None],
        speeds: Sequence[float] | None = None,
        replicas: int = 1,
        hosts: Iterable[int] | None = None,
    ) -> Self:
        """As `even`, for ranks that differ. Their shares follow their speeds, as far as their limits allow.

        Keeping an expert's copies on different hosts comes before the speeds.

        Args:
            limits: the most banks of each rank, or None for any number.
            speeds: each rank's, in any one unit. By default they are equal.
        """
        num_experts, replicas, num_ranks = operator.index(num_experts), operator.index(replicas), len(limits)
        _check_counts(num_experts, num_ranks)
        check_replicas(replicas, num_ranks)
        numbers = _checked_hosts(hosts, num_ranks)
        sizes = shares(num_experts, limits, speeds, replicas, numbers)
        # The experts are dealt round and round, host by host. A run of up to E has none twice, and one of E has all.
        on_host = by_host(sizes, numbers)
        # Where a host has some twice, the hosts that lack some come first, so that their runs overlap least.
        last = {host for host, size in on_host.items() if size >= num_experts}
        last = last if max(on_host.values()) > num_experts else set()
        ranks = range(num_ranks)
        order = ranks if replicas == 1 else sorted(ranks, key=lambda rank: (numbers[rank] in last, numbers[rank]))
        table, start = {}, 0
        for rank in order:
            table[rank] = sorted(slot % num_experts for slot in range(start, start + sizes[rank]))
            start += sizes[rank]
        return cls((table[rank] for rank in ranks), numbers)

    @property
    def num_ranks(self) -> int:
        return len(self.experts)

    @property
    def num_experts(self) -> int:
        return len(self._holders)

    @property
    def replicas(self) -> int:
        """The largest number of copies of an expert."""
        return max(map(len, self._holders))

    def on_hosts(self, hosts: Iterable[int] | None) -> Self:
        """The same table, with the ranks on other hosts."""
        return type(self)(self.experts, hosts, self.drained)

    def holders(self, expert: int) -> tuple[int, ...]:
        """The ranks that hold a copy, in rising order."""
        if not 0 <= expert < self.num_experts:
            raise ValueError(f"The placement has no expert {expert}. Use 0 to {self.num_experts - 1}.")
        return self._holders[expert]

    def banks(self, rank: int) -> list[int]:
        """[E], each expert's bank on `rank`, or -1 where it is elsewhere."""
        bank = {expert: index for index, expert in enumerate(self._held_by(rank))}
        return [bank.get(expert, -1) for expert in range(self.num_experts)]

    def distance(self, rank: int, other: int) -> Distance:
        self._held_by(rank)
        self._held_by(other)
        if rank == other:
            return Distance.LOCAL
        return Distance.HOST if self.hosts[rank] == self.hosts[other] else Distance.REMOTE

    def distances(self, rank: int) -> list[Distance]:
        """[E], how far each expert's nearest copy is from `rank`."""
        return [min(self.distance(rank, holder) for holder in holders) for holders in self._holders]

    def candidates(self, rank: int, health: Health | None = None) -> list[tuple[int, ...]]:
        """[E], each expert's holders in the order in which `rank` tries them.

        Healthy copies come before degraded ones, and then the nearer first. Lost ones are left out, which never
        changes the order of the others. Equals take turns, from one expert to the next and one sender to the next.
        """
        states = snapshot(health, self.num_ranks)
        return [self._in_order(expert, tiers, states) for expert, tiers in enumerate(self._tiers(rank))]

    def owners(self, rank: int = 0, health: Health | None = None) -> list[int]:
        """[E], where `rank` sends each expert's tokens: its first candidate, or -1 if it has none."""
        states = snapshot(health, self.num_ranks)
        faulty, owners = {fault.rank for fault in states.faults}, []
        for expert, tiers in enumerate(self._tiers(rank)):
            # Only a fault makes it worth listing all copies, of which there may be a thousand.
            if (owner := _first_in_turn(self._holders[expert], *tiers[0])) in faulty:
                owner = (*self._in_order(expert, tiers, states), -1)[0]
            owners.append(owner)
        return owners

    def lost_with(self, ranks: Iterable[int], health: Health | None = None) -> tuple[int, ...]:
        """The experts that have no copy left without these ranks, and without what `health` says is lost."""
        gone, states = set(ranks), snapshot(health, self.num_ranks)
        for rank in gone:
            self._held_by(rank)
        return tuple(
            expert
            for expert, holders in enumerate(self._holders)
            if all(holder in gone or states.state(holder, expert) is State.LOST for holder in holders)
        )

    @functools.cached_property
    def _holder_bits(self) -> list[int]:
        return [sum(1 << rank for rank in holders) for holders in self._holders]

    def _tiers(self, rank: int) -> Iterator[list[tuple[int, int]]]:
        """Each expert's sets of equally near holders, nearest first: a bit for each rank, and whose turn it is."""
        self._held_by(rank)
        own, home = 1 << rank, self.hosts[rank]
        near = sum(1 << other for other, host in enumerate(self.hosts) if host == home)
        earlier = sum(1 << other for other, host in enumerate(self.hosts) if host < home) | near & (own - 1)
        reaches = own, near - own, ~near
        seen: dict[int, int] = {}
        for holders in self._holder_bits:
            # Holders serve themselves, so only the other senders count.
            sender, tiers = (earlier & ~holders).bit_count(), []
            for reach in reaches:
                if equals := holders & reach:
                    before = seen.get(equals, 0)
                    seen[equals] = before + 1
                    tiers.append((equals, sender + before))
            yield tiers

    def _in_order(self, expert: int, tiers: Iterable[tuple[int, int]], states: Health) -> tuple[int, ...]:
        nearest: list[int] = []
        for equals, turn in tiers:
            nearest += _in_turn(tuple(holder for holder in self._holders[expert] if equals >> holder & 1), turn)
        state = {holder: states.state(holder, expert) for holder in nearest}
        return tuple(sorted((each for each in nearest if state[each] < State.LOST), key=state.__getitem__))

    def _held_by(self, rank: int) -> tuple[int, ...]:
        if not 0 <= rank < self.num_ranks:
            raise ValueError(f"The placement has no rank {rank}. Use 0 to {self.num_ranks - 1}.")
        return self.experts[rank]


def check_replicas(replicas: int, num_ranks: int) -> None:
    if not 1 <= operator.index(replicas) <= num_ranks:
        raise ValueError(
            f"Cannot keep {replicas} replicas on {num_ranks} ranks: each copy of an expert needs a rank of its own. "
            f"Use 1 to {num_ranks} replicas, or more ranks."
        )


def _check_counts(num_experts: int, num_ranks: int) -> None:
    if operator.index(num_experts) < 1 or operator.index(num_ranks) < 1:
        raise ValueError(f"Cannot place {num_experts} experts on {num_ranks} ranks. Use at least 1 of each.")


def _holders_in(table: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    holders: dict[int, list[int]] = {}
    for rank, held in enumerate(table):
        for expert in held:
            if rank in holders.setdefault(expert, [])[-1:]:
                raise ValueError(f"Rank {rank} holds expert {expert} twice. Put each copy on another rank.")
            holders[expert].append(rank)
    if not holders:
        raise ValueError("The placement holds no expert. List each rank's, as in [[0, 1], [2, 3]].")
    for expert in range(len(holders)):
        if expert not in holders:
            raise ValueError(
                f"The placement holds expert {expert} 0 times. Number the experts from 0 and give each a bank."
            )
    return tuple(tuple(holders[expert]) for expert in range(len(holders)))


def _checked_hosts(hosts: Iterable[int] | None, num_ranks: int) -> tuple[int, ...]:
    numbers = (0,) * num_ranks if hosts is None else tuple(map(operator.index, hosts))
    if len(numbers) != num_ranks or min(numbers) < 0:
        raise ValueError(
            f"hosts is {list(numbers)}, for {num_ranks} ranks. Give each rank its host's number, from 0 up."
        )
    return numbers


def _first_in_turn(holders: tuple[int, ...], equals: int, turn: int) -> int:
    """The first of `_in_turn`, for those of the holders that have a bit in `equals`."""
    if (count := equals.bit_count()) == 1:
        return equals.bit_length() - 1
    if count == len(holders):
        return holders[turn % count]
    return holders[bisect_right(holders, turn % count, key=lambda holder: (equals & (2 << holder) - 1).bit_count())]


def _in_turn(equals: tuple[int, ...], turn: int) -> tuple[int, ...]:
    lap, first = divmod(turn, len(equals))
    others = equals[first + 1 :] + equals[:first]
    # Every other lap runs backwards, so that a lost rank's tokens do not all fall on one neighbour.
    return (equals[first], *(others[::-1] if lap % 2 else others))
