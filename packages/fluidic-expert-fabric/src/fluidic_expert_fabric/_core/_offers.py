"""What each rank brings to a job, and which ranks then stand in for the lost ones."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pim_hbm_bypass import Placement


@dataclass(frozen=True)
class Offer:
    """
    Attributes:
        limit: the most experts that it may hold, with those in its reserves.
        has_files: whether it can read the checkpoint itself.
        has_dense: whether it has the dense weights, and so can be called.
        spares: the experts that it has in the reserves of all layers.
        is_loading: a newcomer's, which must get no rows yet.
        on_gpu: whether its rows can stay on a GPU, and None if its experts are on none.
    """

    limit: int | None = None
    has_files: bool = True
    has_dense: bool = True
    spares: Sequence[int] = ()
    is_loading: bool = False
    on_gpu: bool | None = None


def stand_ins(
    placement: Placement,
    offers: Sequence[Offer],
    gone: Collection[int],
    copies: int = 1,
    refused: Collection[tuple[int, int]] = (),
) -> dict[int, list[int]]:
    """By expert, the ranks whose reserves bring it to so many copies, as far as there is room.

    Every expert gets a first copy before any gets a second, and a copy that exists stays where it is.
    """
    room = {
        rank: math.inf if offer.limit is None else offer.limit - len(placement.experts[rank])
        for rank, offer in enumerate(offers)
        if rank not in gone
    }
    holders = [[rank for rank in placement.holders(each) if rank in room] for each in range(placement.num_experts)]
    spares, found = [set(offer.spares) for offer in offers], dict[int, list[int]]()
    for count, keeps, expert in itertools.product(range(copies), (True, False), range(placement.num_experts)):
        if len(holders[expert]) > count:
            continue
        ranks = [
            rank
            for rank in in_turn(placement, expert)
            if room.get(rank, 0) > 0 and rank not in holders[expert] and (rank, expert) not in refused
            if not keeps or expert in spares[rank]
        ]
        hosts = {placement.hosts[rank] for rank in holders[expert]}
        # One with files can answer at once, while it is still reading.
        merits = [placement.hosts[rank] in hosts if count else not (keeps or offers[rank].has_files) for rank in ranks]
        if ranks:
            room[rank := ranks[merits.index(min(merits))]] -= 1
            holders[expert].append(rank)
            found.setdefault(expert, []).append(rank)
    return found


def in_turn(placement: Placement, expert: int) -> list[int]:
    """The ranks that may take it in, in an order that no loss changes. They need experts, to check the source by."""
    ranks = [rank for rank, held in enumerate(placement.experts) if held and rank not in placement.holders(expert)]
    first = expert % max(len(ranks), 1)
    return ranks[first:] + ranks[:first]
