"""How long a token of one sequence takes. That is the time to read its weights, and to ask other ranks."""

from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
import torch

from fluidic_expert_fabric.tooling import ModelSizes, expert_speed
from pim_hbm_bypass import Placement

# What a served layer takes beyond its kernels over shared memory, by `fluidic bench --only served`.
_NEAR_SECONDS = 25e-6
_DRAWS = 2048


class Speeds(NamedTuple):
    """In bytes a second: of the dense weights on the first rank, and by host of the experts on one rank and on all."""

    dense: float
    rank: list[float]
    host: list[float]


def speeds_of(arguments: Namespace, sizes: ModelSizes) -> Speeds:
    each, given = arguments.ranks_per_host, arguments.bandwidth
    if given[0]:
        return Speeds(given[0] / each, [speed / each for speed in given], given)
    cores = torch.get_num_threads()
    share, (experts, dense) = max(1, cores // each), sizes.main_formats
    wanted = (dense, share), (experts, share), (experts, cores)
    found = {key: _measure(sizes, *key) for key in dict.fromkeys(wanted)}
    front, rank, host = (found[key] for key in wanted)
    return Speeds(front, [rank] * arguments.hosts, [host] * arguments.hosts)


def _measure(sizes: ModelSizes, format: str | None, threads: int) -> float:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        shape = sizes.shape
        return expert_speed(shape.hidden, shape.width, getattr(torch, sizes.dtype), format, torch.device("cpu"))
    finally:
        torch.set_num_threads(before)


def rate_report(arguments: Namespace, sizes: ModelSizes, placement: Placement, speeds: Speeds) -> dict[str, Any]:
    dense = sizes.dense_bytes_read / speeds.dense
    reading, whole = _experts_seconds(arguments, sizes, placement, speeds)
    return {
        "tokens_per_second": 1 / (dense + whole),
        "dense_limit": 1 / dense,
        "seconds": {"dense": dense, "experts": reading, "exchange": whole - reading},
        "bytes": {"dense": sizes.dense_bytes_read, "experts": sizes.top_k * sizes.bank_bytes},
        "bandwidth": speeds.host,
        "measured": not arguments.bandwidth[0],
        "latency": arguments.latency,
        "network": arguments.network,
    }


def _experts_seconds(
    arguments: Namespace, sizes: ModelSizes, placement: Placement, speeds: Speeds
) -> tuple[float, float]:
    """For all layers, without the exchange and with it. Each layer waits for the slowest rank that it asks."""
    hosts, expert = np.array(placement.hosts), sizes.bank_bytes / sizes.layers
    # A config does not say how tokens are routed, so they choose at random. Each row has one token's count by rank.
    owned = np.bincount(placement.owners(0), minlength=placement.num_ranks)
    counts = np.random.default_rng(0).multivariate_hypergeometric(owned, sizes.top_k, _DRAWS)
    # The ranks of a host read from one memory.
    together = counts.reshape(_DRAWS, arguments.hosts, -1).sum(2) / speeds.host
    reading = expert * np.maximum(counts / np.array(speeds.rank)[hosts], together[:, hosts])
    asked, is_far = counts > 0, hosts != hosts[0]
    # The rows leave by one link, one after another, while the first answers already come back.
    rows = (asked & is_far).sum(1, keepdims=True) + 1
    far = arguments.latency + rows * sizes.shape.hidden * sizes.shape.itemsize / arguments.network
    trips = np.where(is_far, far, _NEAR_SECONDS)
    trips[:, 0] = 0
    without, whole = (sizes.layers * float((asked * each).max(1).mean()) for each in (reading, reading + trips))
    return without, whole
