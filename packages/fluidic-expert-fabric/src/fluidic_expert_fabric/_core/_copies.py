"""Keeping the copies of an expert equal while it trains."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from fng.torch import Exchange
from pim_hbm_bypass import Placement


class Copies:
    """Which of this rank's banks other members hold too. Its methods are collective, and take a tensor by bank.

    Attributes:
        counts: for each bank, the members that hold its expert, with this one.
        first: the banks whose expert no lower member holds.
    """

    def __init__(self, placement: Placement, exchange: Exchange) -> None:
        self._exchange, self._rank, self.members = exchange, exchange.grid.rank, exchange.members
        live = set(self.members)
        holders = [[rank for rank in placement.holders(each) if rank in live] for each in range(placement.num_experts)]
        held = placement.experts[self._rank]
        self.counts = [len(holders[expert]) for expert in held]
        self.first = [bank for bank, expert in enumerate(held) if holders[expert][0] == self._rank]
        # By expert, so that both ends of a pair list them in one order.
        self._shared: dict[int, list[int]] = {}
        for expert, bank in sorted(zip(held, itertools.count())):
            for rank in set(holders[expert]) - {self._rank}:
                self._shared.setdefault(rank, []).append(bank)
        pairs = Counter(pair for ranks in holders for pair in itertools.combinations(ranks, 2))
        self._most_shared = max(pairs.values(), default=0)

    def is_of(self, exchange: Exchange) -> bool:
        return exchange is self._exchange and exchange.members == self.members

    def __bool__(self) -> bool:
        """Whether any expert has several copies, here or elsewhere."""
        return self._most_shared > 0

    def divisor(self, like: Tensor) -> float | Tensor:
        """For each bank's gradient, so that the mean over its copies is the gradient of the members' mean loss."""
        if len(set(self.counts)) < 2:
            return len(self.members) / (self.counts[0] if self.counts else 1)
        return torch.tensor([len(self.members) / count for count in self.counts], device=like.device)

    def average(self, values: Tensor) -> None:
        self.add_up(values, self.counts)

    def add_up(self, values: Tensor, divisors: Sequence[int] | None = None) -> None:
        """In float32 and in rank order, so that all copies get the same bits."""
        parts = {**self._theirs(values), self._rank: values}
        counts = torch.tensor(divisors or [1] * len(values), device=values.device).view(-1, *[1] * (values.ndim - 1))
        total = torch.zeros_like(values, dtype=torch.float32)
        for rank in sorted(parts):
            banks = self._shared.get(rank, slice(None))
            total[banks] += parts[rank].float() / counts[banks]
        values.copy_(total)

    def take_first(self, values: Tensor) -> None:
        """Give every copy the values of the lowest member's."""
        for rank, theirs in sorted(self._theirs(values).items(), reverse=True):
            if rank < self._rank:
                values[self._shared[rank]] = theirs

    def distance(self, samples: Tensor) -> float:
        """How far the furthest other copy is from this rank's, relative to their size."""
        pairs = [(samples[self._shared[rank]], theirs) for rank, theirs in self._theirs(samples).items()]
        apart = [(ours - theirs).norm() / torch.maximum(ours.norm(), theirs.norm()) for ours, theirs in pairs]
        return max((each.nan_to_num(0).item() for each in apart), default=0.0)

    def _theirs(self, values: Tensor) -> dict[int, Tensor]:
        ours = {rank: values[banks].contiguous() for rank, banks in self._shared.items()}
        theirs = {rank: torch.empty_like(part) for rank, part in ours.items()}
        self._exchange.swap(ours, theirs, self._most_shared * _bytes_per_bank(values.shape, values.dtype))
        return theirs


def _bytes_per_bank(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.prod(shape[1:]) * dtype.itemsize
