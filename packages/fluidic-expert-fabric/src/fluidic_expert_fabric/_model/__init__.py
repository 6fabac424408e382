"""A sharded model and its layers, and the one way in which we change objects that are not ours."""

from fluidic_expert_fabric._model._install import fabric_of, find_sharded, install_layers, sharded_layers
from fluidic_expert_fabric._model._layer import ShardedLayer
from fluidic_expert_fabric._model._overwriting import check_experts_differ
from fluidic_expert_fabric._model._patches import keep_hook, patch, patched, restore, unpatch_model

__all__ = [
    "ShardedLayer",
    "check_experts_differ",
    "fabric_of",
    "find_sharded",
    "install_layers",
    "keep_hook",
    "patch",
    "patched",
    "restore",
    "sharded_layers",
    "unpatch_model",
]
