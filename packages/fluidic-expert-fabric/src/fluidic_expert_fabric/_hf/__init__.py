"""The front end for transformers: loading, sharding, its registries and its Trainer."""

from typing import TYPE_CHECKING, Any

from fluidic_expert_fabric._hf import _bare_trainers, _registries  # noqa: F401  (a filter, and our name)
from fluidic_expert_fabric._hf._loading import from_pretrained, load_tokenizer
from fluidic_expert_fabric._hf._sharding import close, rank, serve, service, shard, stats, unshard, world_size
from fluidic_expert_fabric._hf._sizes import ModelSizes, model_sizes
from fluidic_expert_fabric._hf._stepping import steppers_of

if TYPE_CHECKING:
    from fluidic_expert_fabric._hf._trainer import Trainer

__all__ = [
    "ModelSizes",
    "Trainer",
    "close",
    "from_pretrained",
    "load_tokenizer",
    "model_sizes",
    "rank",
    "serve",
    "service",
    "shard",
    "stats",
    "steppers_of",
    "unshard",
    "world_size",
]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Only now, since transformers' own takes seconds to import.
    from fluidic_expert_fabric._hf._trainer import Trainer

    return Trainer
