"""How many banks each rank gets, by its speed and within its limit."""

import heapq
import math
import operator
from collections import Counter
from collections.abc import Sequence


def shares(
    num_experts: int, limits: Sequence[int | None], speeds: Sequence[float] | None, replicas: int, hosts: Sequence[int]
) -> list[int]:
    """The rank that would be done first gets the next bank. No host gets more than E until the others are full."""
    room, pace = _room(num_experts, limits, replicas), _pace(speeds, len(limits))
    sizes, on_host, total = [0] * len(room), Counter[int](), replicas * num_experts
    apart = min(total, sum(min(banks, num_experts) for banks in by_host(room, hosts).values()))
    for count, host_limit in (apart, num_experts), (total - apart, total):
        soonest = sorted(((size + 1) * pace[rank], rank) for rank, size in enumerate(sizes))
        while count:
            _, rank = heapq.heappop(soonest)
            if sizes[rank] < room[rank] and on_host[hosts[rank]] < host_limit:
                sizes[rank] += 1
                on_host[hosts[rank]] += 1
                count -= 1
                heapq.heappush(soonest, ((sizes[rank] + 1) * pace[rank], rank))
    return sizes


def by_host(banks: Sequence[int], hosts: Sequence[int]) -> Counter[int]:
    sums = Counter[int]()
    for host, count in zip(hosts, banks, strict=True):
        sums[host] += count
    return sums


def _room(num_experts: int, limits: Sequence[int | None], replicas: int) -> list[int]:
    """A rank has no use for more than one bank for each expert."""
    room = [num_experts if limit is None else min(operator.index(limit), num_experts) for limit in limits]
    if min(room) < 0:
        raise ValueError(f"A rank's limit is {min(room)} banks. Pass 0 or more, or None for no limit.")
    if sum(room) < replicas * num_experts:
        copies = f" with {replicas} copies of each on different ranks" * (replicas > 1)
        raise ValueError(
            f"{num_experts} experts{copies} need {replicas * num_experts} banks, but the limits leave only "
            f"{sum(room)}. Raise the limits, or add ranks."
        )
    return room


def _pace(speeds: Sequence[float] | None, num_ranks: int) -> list[float]:
    """Each rank's time for one bank, where the fastest takes 1."""
    if speeds is None:
        return [1.0] * num_ranks
    if len(speeds) != num_ranks or not all(0 < speed < math.inf for speed in speeds):
        raise ValueError(f"speeds is {list(speeds)}, for {num_ranks} ranks. Give each rank a finite number above 0.")
    fastest = max(speeds)
    return [fastest / speed for speed in speeds]
