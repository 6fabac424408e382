"""A sharded model and its layers, and the one way in which we change objects that are not ours."""

from fluidic_expert_fabric._model._install import (
    fabric_of,
    find_sharded,
    install_layers,
    live_shares,
    sharded_layers,
    watch_of,
)
from fluidic_expert_fabric._model._layer import ShardedLayer
from fluidic_expert_fabric._model._overwriting import remember, samples_of
from fluidic_expert_fabric._model._patches import keep_hook, patch, patched, restore, unpatch_model
from fluidic_expert_fabric._model._step import (
    FAMILIES,
    NativeStep,
    NotCovered,
    PagedCache,
    PagePool,
    TorchStep,
)

__all__ = [
    "FAMILIES",
    "NativeStep",
    "NotCovered",
    "PagePool",
    "PagedCache",
    "ShardedLayer",
    "TorchStep",
    "fabric_of",
    "find_sharded",
    "install_layers",
    "keep_hook",
    "live_shares",
    "patch",
    "patched",
    "remember",
    "restore",
    "samples_of",
    "sharded_layers",
    "unpatch_model",
    "watch_of",
]
