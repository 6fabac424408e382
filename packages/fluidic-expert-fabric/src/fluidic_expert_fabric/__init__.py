"""Mixture-of-Experts models across ranks, over one-sided writes.

Importing the package registers "fluidic" with transformers, as an `experts_implementation` and an
`ep_implementation`. It also lets `torch.load` make an `ExpertShare` and a `PackedWeight`, and drops one false
warning of TrainingArguments. It changes nothing else.

Shapes: T tokens, H hidden, E experts, K experts per token, R rows received, B banks on a rank.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fluidic_expert_fabric._core import Batch, CheckpointError, Fabric, Layer, RankLost, Stats, importing_private_names
from fng import FabricError, OutOfStep, SetupError, StepAborted, StepTimeout

with importing_private_names():
    from fluidic_expert_fabric._checkpoints import load_adapter, load_optimizer, save_optimizer, save_pretrained
    from fluidic_expert_fabric._experts import ExpertShare, PackedWeight, load_packed  # noqa: F401  (pickles name it)
    from fluidic_expert_fabric._hf import (
        close,
        from_pretrained,
        load_tokenizer,
        rank,
        serve,
        service,
        shard,
        stats,
        unshard,
        world_size,
    )
    from fluidic_expert_fabric._model import fabric_of
    from fluidic_expert_fabric._recovery import drain, move, rebalance, restore, seal, unseal
    from fluidic_expert_fabric._training import clip_grad_norm_, sync_gradients

if TYPE_CHECKING:
    from fluidic_expert_fabric._hf import Trainer
    from fluidic_expert_fabric._jax import *  # noqa: F403

__all__ = [
    "Batch",
    "CheckpointError",
    "ExpertShare",
    "Fabric",
    "FabricError",
    "Layer",
    "OutOfStep",
    "PackedWeight",
    "RankLost",
    "SetupError",
    "Stats",
    "StepAborted",
    "StepTimeout",
    "Trainer",
    "clip_grad_norm_",
    "close",
    "drain",
    "fabric_of",
    "from_pretrained",
    "load_adapter",
    "load_optimizer",
    "load_tokenizer",
    "move",
    "rank",
    "rebalance",
    "restore",
    "save_optimizer",
    "save_pretrained",
    "seal",
    "serve",
    "service",
    "shard",
    "stats",
    "sync_gradients",
    "unseal",
    "unshard",
    "world_size",
]


# Imported on first use, and so are JAX and transformers' Trainer. `import *` leaves out those that need JAX.
_LAZY = {
    "Audit": "_jax",
    "FngFabricConfig": "_jax",
    "FngFabricDynamicShapeAdapter": "_jax",
    "FngFabricShardingTower": "_jax",
    "Trainer": "_hf",
    "audit": "_jax",
    "audit_for_gpus": "_jax",
    "inject_fng_fabric_infrastructure_hook": "_jax",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing_private_names():
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
