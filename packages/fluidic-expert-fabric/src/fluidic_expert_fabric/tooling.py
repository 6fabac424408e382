"""What the `fluidic` command needs beyond the manual, to plan, measure and damage a model. It may change."""

import copy
from typing import Any

from torch import nn

from fluidic_expert_fabric._experts import ExpertStore, expert_speed, readers_for
from fluidic_expert_fabric._hf import ModelSizes, model_sizes
from fluidic_expert_fabric._model import fabric_of, restore, sharded_layers
from fluidic_expert_fabric._recovery import recovery_of

__all__ = [
    "ModelSizes",
    "expert_speed",
    "expert_stores",
    "model_sizes",
    "readers_for",
    "set_scrubbing",
    "unpatched_copy",
]


def expert_stores(model: nn.Module) -> list[ExpertStore]:
    """One for each sharded layer, with its `module`, its `stacks` and their `memory`."""
    return [layer.store for layer in sharded_layers(model)]


def set_scrubbing(model: nn.Module, running: bool) -> None:
    """Pause or resume this rank's scrubber. The model stays sealed."""
    if (sealed := recovery_of(fabric_of(model)).sealed) is None:
        raise ValueError("The model is not sealed, so nothing scrubs it. Call fef.seal first.")
    sealed.pause()
    if running:
        sealed.start()


def unpatched_copy(module: nn.Module) -> Any:
    """Modules on the very same weights, which run transformers' own code on this rank's experts."""
    twin = copy.copy(module)
    restore(twin)
    twin._modules = {name: unpatched_copy(child) for name, child in module.named_children()}
    return twin
