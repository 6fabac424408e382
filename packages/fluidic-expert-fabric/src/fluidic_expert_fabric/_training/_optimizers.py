"""An optimizer's state for experts belongs to the banks as they were. It must move with them, or never be used."""

import functools
import gc
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from fluidic_expert_fabric._core import known_optimizers
from fluidic_expert_fabric._experts import Split, state_split
from fluidic_expert_fabric._model import patch
from fng import FabricError

# On a parameter whose experts have moved: how it holds them.
_MOVED = "_fluidic_moved"


def bare_optimizer(optimizer: Any) -> Optimizer:
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # accelerate's wrapper
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch optimizer, but got a {type(optimizer).__name__}. Pass the optimizer.")
    return optimizer


def state_by_expert(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """Without counters and other single numbers."""
    state = optimizer.state.get(weight, {})
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim > 0}


def check_none_forgotten(weights: Collection[Tensor], given: Collection[Optimizer]) -> None:
    """Before a move of `weights`, frozen ones too, which may train again."""

    def forgotten() -> bool:
        return any(state_by_expert(each, weight) for each in set(known_optimizers) - set(given) for weight in weights)

    # One that is garbage does not count.
    if forgotten() and (gc.collect(), forgotten())[1]:
        raise ValueError("An optimizer has state for the experts, which must move with them. Pass it as optimizer=.")
    for optimizer in given:
        check_not_left_behind(optimizer)


def note_move(splits: Iterable[tuple[Tensor, Split]]) -> None:
    _watch_steps()
    for weight, split in splits:
        patch(weight, _MOVED, (split.axis, split.before, split.after))


def check_not_left_behind(optimizer: Optimizer) -> None:
    """A move refuses to leave a known optimizer behind. Any other's state may be from before it.

    A fused step would read past state of the wrong size, and state of the right size may be another expert's.
    """
    if optimizer in known_optimizers:
        return
    for weight in list(optimizer.state):
        if moved := getattr(weight, _MOVED, None):
            for key, value in state_by_expert(optimizer, weight).items():
                # One number throughout, as in a new Adagrad, is right for any expert.
                if isinstance(state_split(key, value, weight, Split(*moved)), str) or not _is_uniform(value):
                    raise FabricError(
                        f"The experts have moved, and this {type(optimizer).__name__} has state for them that did not "
                        "move along. Pass it to each move as optimizer=, or restore it with fef.load_optimizer."
                    )
    known_optimizers.add(optimizer)


def _is_uniform(values: Tensor) -> bool:
    return not values.numel() or bool(values.min() == values.max())


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    check_not_left_behind(optimizer)
