"""The optimizers of this process. Their state must move with the experts, and they tell nobody that they exist."""

import functools
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

# Those that have stepped since the first fabric was made, and those that were passed to us.
known_optimizers: WeakSet[Optimizer] = WeakSet()


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_post_hook(_note_step)


@torch.compiler.disable
def _note_step(optimizer: Optimizer, *arguments: Any) -> None:
    known_optimizers.add(optimizer)
