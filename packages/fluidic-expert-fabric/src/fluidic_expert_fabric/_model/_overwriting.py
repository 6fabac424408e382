"""Noticing that one rank's experts were copied over another's."""

from torch import nn

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._model._install import find_sharded
from fng import FabricError


def check_experts_differ(model: nn.Module, fabric: Fabric) -> None:
    """In step. Whatever takes all parameters for replicas leaves every rank with one rank's experts."""
    layer = find_sharded(model)
    ours = [None, None] if layer is None else [layer.first_fingerprint, layer.fingerprint()]
    first_holder: dict[int, tuple[int, int]] = {}
    for rank, (first, now) in zip(fabric.members, fabric.exchange.gather(ours), strict=True):
        other, others_first = first_holder.setdefault(now, (rank, first))
        if now is not None and others_first != first:
            raise FabricError(
                f"Ranks {other} and {rank} now hold the same expert weights, so one has overwritten the other's. "
                "Broadcast no experts, and save and load with fef's functions, not torch.distributed's. "
                "Then load the model again."
            )
