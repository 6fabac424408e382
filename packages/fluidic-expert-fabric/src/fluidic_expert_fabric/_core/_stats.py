"""What a rank has sent and computed."""

from dataclasses import dataclass

from fng import Generation
from fng.torch import Exchange
from pim_hbm_bypass import Placement


@dataclass(frozen=True)
class Stats:
    """One rank's totals since it connected, over all layers.

    Attributes:
        rows_per_expert: [E], the rows that each expert computed here, from any rank. 0 where it is elsewhere.
        routed_per_expert: [E], how often this rank's tokens chose each expert. A repeat after a loss counts too.
        local_share: the part of those choices that stayed on this rank. The shares are 0 before any.
        same_host_share: the part that went to another rank on this host.
        remote_share: the part that went to another host.
        transports: how this rank reaches each one: "shm", "verbs", "tcp" or "nixl", and "local" for itself.
        lost_ranks: those that are lost, or that have come back and are still loading.
        bytes_sent: the rows, ids, weights and sums written into peers' heaps.
        staged_bytes: those that were copied from a GPU to host memory on their way.
        gpudirect_ranks: the ranks whose rows travel by RDMA from GPU to GPU, and so are not staged.
        expert_bytes: the memory of this rank's experts now, with their adapters and those read in for a lost rank.
        dense_bytes: that of all its other parameters. Both are 0 for a bare Fabric.
        native: whether the model's serving calls take the native step, and its latest call did.
        why_not_native: otherwise the reason, in words.
    """

    rows_per_expert: list[int]
    routed_per_expert: list[int]
    local_share: float
    same_host_share: float
    remote_share: float
    transports: tuple[str, ...]
    bytes_sent: int
    staged_bytes: int
    lost_ranks: tuple[int, ...]
    gpudirect_ranks: tuple[int, ...]
    expert_bytes: int = 0
    dense_bytes: int = 0
    native: bool = False
    why_not_native: str | None = "a bare Fabric has no model"


def collect_stats(generation: Generation[Exchange], placement: Placement, gone: tuple[int, ...]) -> Stats:
    exchange = generation.exchange
    counters, grid = generation.counters(), exchange.grid
    by_distance = [0, 0, 0]
    for rank, count in enumerate(counters.sent_per_rank):
        by_distance[placement.distance(grid.rank, rank)] += count
    local, same_host, remote = (count / max(sum(by_distance), 1) for count in by_distance)
    return Stats(
        rows_per_expert=counters.received_per_key,
        routed_per_expert=counters.sent_per_key,
        local_share=local,
        same_host_share=same_host,
        remote_share=remote,
        transports=grid.transports,
        bytes_sent=counters.bytes_sent,
        staged_bytes=exchange.staged_bytes,
        lost_ranks=gone,
        gpudirect_ranks=exchange.gpudirect_ranks,
    )
