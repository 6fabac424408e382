"""Declaring that the experts' weights are final, and taking that back."""

from torch import nn

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._model import fabric_of
from fluidic_expert_fabric._recovery._rank import recovery_of
from fluidic_expert_fabric._recovery._sealed_banks import SealedBanks
from fng import FabricError


def seal(model: nn.Module, *, duty: float = 0.005) -> float:
    """The experts' weights are final: freeze them, checksum them, and scrub and repair them from now on. Collective.

    Experts on a GPU are also checked whenever NVML reports a fault. They get new addresses, so seal before you capture.

    Args:
        duty: the share of one core, and at most of a GPU, that scrubbing takes. On busy cores, each rank's share
            holds up all ranks.

    Returns:
        The seconds that one pass is expected to take on this rank, for which a flipped bit can go unseen.
    """
    fabric = fabric_of(model)
    recovery = recovery_of(fabric)
    with fabric.exchange.together("seal") as gather:
        fabric.group.check_covered()
        if isinstance(model, Fabric):
            raise TypeError("seal needs a sharded model. For a model of your own, use pim_hbm_bypass.seal.")
        checkpoint = recovery.fallback.source if recovery.fallback and fabric.steward.offer.has_files else None
        sealed = SealedBanks(fabric, [layer.store for layer in recovery.layers], checkpoint, recovery.failing, duty)
        if recovery.sealed is None:
            sealed.make_remappable()
        # Sealing again must not bless what has been damaged since.
        known = recovery.sealed.digests if recovery.sealed else sealed.measure()
        for rank, theirs in zip(fabric.members, gather(list(known.items())), strict=True):
            for expert, digests in theirs:
                if sealed.digests.setdefault(expert, digests) != digests:
                    raise FabricError(
                        f"Rank {rank}'s copy of expert {expert} differs from another's already. "
                        "Change the weights alike on all ranks, or load the model again."
                    )
    recovery.set_seal(sealed)
    for stack in sealed.stacks():
        stack.requires_grad_(False).grad = None
    return sealed.start()


def unseal(model: nn.Module) -> None:
    """Stop scrubbing, so that the experts may change again. They stay frozen. Collective."""
    fabric = fabric_of(model)
    fabric.recovery.repair()
    with fabric.exchange.together("unseal"):
        pass
    if fabric.recovery.is_sealed:
        recovery_of(fabric).set_seal(None)
