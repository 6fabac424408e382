"""`Fabric`: who is in the job, where the experts live, and the calls that move rows. It knows no weights."""

from fluidic_expert_fabric._core._allocator import return_freed_memory
from fluidic_expert_fabric._core._calls import Batch
from fluidic_expert_fabric._core._connecting import Options, declining, patience, take_seat
from fluidic_expert_fabric._core._errors import CheckpointError, RankLost, listed, logger
from fluidic_expert_fabric._core._fabric import MOST_EXPERTS, MOST_HIDDEN, Fabric
from fluidic_expert_fabric._core._layer import Layer, is_serving
from fluidic_expert_fabric._core._offers import Offer, stand_ins
from fluidic_expert_fabric._core._optimizers import known_optimizers
from fluidic_expert_fabric._core._recovery import Recovery
from fluidic_expert_fabric._core._stats import Stats
from fluidic_expert_fabric._core._versions import importing_private_names, require_names, unknown_version

__all__ = [
    "MOST_EXPERTS",
    "MOST_HIDDEN",
    "Batch",
    "CheckpointError",
    "Fabric",
    "Layer",
    "Offer",
    "Options",
    "RankLost",
    "Recovery",
    "Stats",
    "declining",
    "importing_private_names",
    "is_serving",
    "known_optimizers",
    "listed",
    "logger",
    "patience",
    "require_names",
    "return_freed_memory",
    "stand_ins",
    "take_seat",
    "unknown_version",
]
