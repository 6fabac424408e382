"""The calls of a fabric that move rows."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import Tensor

from fluidic_expert_fabric._core._group import Group
from fng import Generation
from fng.torch import Exchange, Receipt, Rows, combine, dispatch, gpu


@dataclass(frozen=True, eq=False)
class Batch:
    """What `dispatch` brought to this rank: one row for each token with an expert here, by rank and token.

    Attributes:
        rows: [R, H].
        banks: [R, K] int64, the bank of each slot's expert, or -1 where it is elsewhere.
        weights: [R, K] float32, and 0 where the bank is -1.
    """

    rows: Tensor
    banks: Tensor
    weights: Tensor
    _receipt: Receipt = field(repr=False)
    _calls: "Calls" = field(repr=False)


class Calls:
    """`Fabric` documents the methods. A fabric and its layers share one."""

    def __init__(self, generation: Generation[Exchange], group: Group) -> None:
        self._generation, self._group = generation, group
        # Shapes are then static, and every call is in step.
        self.static = generation.exchange.max_tokens is not None

    @property
    def exchange(self) -> Exchange:
        return self._generation.exchange

    def call(self, serving: bool, confirm: bool = False) -> AbstractContextManager[bool]:
        return self._generation.call(serving and not self.static, confirm)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int) -> Batch:
        received, receipt = dispatch(self.exchange, x, expert_ids, weights, layer)
        if self.static and not torch.compiler.is_compiling():
            gpu.vouch_for(received.keys, len(self._group.held))
        return Batch(received.rows, received.keys, received.weights, receipt, self)

    def combine(self, partial: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch, Batch) or batch._calls is not self:
            with self.call(serving=False):  # which tells the peers
                raise TypeError("combine needs the batch that this fabric's dispatch returned. Pass it second.")
        return combine(self.exchange, partial, Rows(batch.rows, batch.banks, batch.weights), batch._receipt)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A fabric, a layer or a sharded model cannot be copied or pickled. Copy the model before sharding."
        )
