"""The errors that this package adds to fng's, and its logger."""

import logging
from collections.abc import Iterable, Sequence

import fng
from pim_hbm_bypass import Placement

logger = logging.getLogger("fluidic_expert_fabric")


class RankLost(fng.RankLost):
    """`ranks` died, fell silent or left with an error. `experts` are those with no copy left."""

    def __init__(
        self, message: str, ranks: Iterable[int] = (), experts: Iterable[int] = (), *, fatal: bool = True
    ) -> None:
        super().__init__(message, ranks, fatal=fatal)
        self.experts = tuple(experts)


def with_experts(placement: Placement, error: fng.RankLost) -> RankLost:
    if isinstance(error, RankLost):
        return error
    experts = placement.lost_with(error.ranks)
    if error.fatal:
        last = f"Experts with no copy left: {listed(experts) or 'none'}."
    elif experts:
        last = f"The experts {listed(experts)} are now only in the checkpoint. Go on serving, or call fef.rebalance."
    else:
        last = "Make the call again, in training after zero_grad."
    return RankLost(f"{str(error).rstrip('. ')}. {last}", error.ranks, experts, fatal=error.fatal)


def listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:16])) + ", ..." * (len(numbers) > 16)


class CheckpointError(fng.FabricError, OSError):
    """A checkpoint is missing, damaged or incomplete."""
