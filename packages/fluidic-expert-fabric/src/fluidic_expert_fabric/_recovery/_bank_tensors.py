"""All tensors that hold something for each bank, and so must move with an expert."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fluidic_expert_fabric._experts import Split, layout_of, state_split
from fluidic_expert_fabric._training import state_by_expert


@dataclass(frozen=True)
class BankTensor:
    """It holds no tensor itself, so that each old one is freed as soon as it is replaced."""

    split: Split
    get: Callable[[], Tensor]
    put: Callable[[Tensor], None]

    def by_expert(self) -> Tensor:
        return self.split.by_expert(self.get().detach())

    def outline(self) -> list[Any]:
        """What is the same on all ranks."""
        return [*self.by_expert().shape[1:], str(self.get().dtype)]

    def rebuild(self, before: Sequence[int], now: Sequence[int], arrived: Mapping[int, Tensor]) -> None:
        old = dict(zip(before, self.by_expert(), strict=True)) | dict(arrived)
        new = self.split.empty_like(self.get(), len(now))
        for bank, expert in zip(self.split.by_expert(new), now, strict=True):
            bank.copy_(old[expert])
        self.put(new)


def weight_tensors(splits: Mapping[Any, Split]) -> list[BankTensor]:
    return [BankTensor(split, weight.detach, partial(_resize, weight)) for weight, split in splits.items()]


def gradient_tensors(splits: Mapping[Any, Split]) -> list[BankTensor]:
    return [
        BankTensor(split, partial(getattr, weight, "grad"), partial(_resize_gradient, weight))
        for weight, split in splits.items()
        if weight.grad is not None
    ]


def state_tensors(splits: Mapping[Any, Split], optimizers: Sequence[Optimizer]) -> list[BankTensor]:
    tensors = []
    for optimizer in optimizers:
        for weight, split in splits.items():
            for key in sorted(state_by_expert(optimizer, weight)):
                state = optimizer.state[weight]
                found = state_split(key, state[key], weight, split)
                if isinstance(found, str):
                    raise ValueError(f"The optimizer's {key!r} {found}, so it cannot move. Use one such as AdamW.")
                tensors.append(BankTensor(found, partial(state.__getitem__, key), partial(state.__setitem__, key)))
    return tensors


def _resize(weight: Tensor, data: Tensor) -> None:
    # Only a change of dtype makes autograd forget the old shape, which an earlier step's graph may still hold.
    if not layout_of(weight):
        weight.data = data.new_empty(0, dtype=torch.float64)
    weight.data = data
    torch.autograd.graph.increment_version(weight)  # so that a backward pass from before the move raises


def _resize_gradient(weight: Any, data: Tensor) -> None:
    weight.grad.data = data
