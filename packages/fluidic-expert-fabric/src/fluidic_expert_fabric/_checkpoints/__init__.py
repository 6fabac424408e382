"""Checkpoints of sharded models, in and out. docs/checkpoints.md gives the guarantees and the formats."""

from fluidic_expert_fabric._checkpoints._adapter import inject_adapter, load_adapter
from fluidic_expert_fabric._checkpoints._extras import keep_extras
from fluidic_expert_fabric._checkpoints._gguf import GgufModel
from fluidic_expert_fabric._checkpoints._in_place import load_weights
from fluidic_expert_fabric._checkpoints._model import save_pretrained
from fluidic_expert_fabric._checkpoints._optimizer import load_optimizer, save_optimizer
from fluidic_expert_fabric._checkpoints._reading import Lazy, StoredTensor, damaged, files_in_index, read_json
from fluidic_expert_fabric._checkpoints._schemes import Scheme, settings_in, take_scheme
from fluidic_expert_fabric._checkpoints._source import CheckpointFiles, CheckpointSource

__all__ = [
    "CheckpointFiles",
    "CheckpointSource",
    "GgufModel",
    "Lazy",
    "Scheme",
    "StoredTensor",
    "damaged",
    "files_in_index",
    "inject_adapter",
    "keep_extras",
    "load_adapter",
    "load_optimizer",
    "load_weights",
    "read_json",
    "save_optimizer",
    "save_pretrained",
    "settings_in",
    "take_scheme",
]
