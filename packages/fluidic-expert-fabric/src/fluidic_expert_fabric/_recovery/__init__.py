"""What keeps a job right when a rank or its memory fails: reserves, seals and moves."""

from fluidic_expert_fabric._recovery._marks import Mark, marked, set_mark
from fluidic_expert_fabric._recovery._moving import drain, move, rebalance, restore
from fluidic_expert_fabric._recovery._rank import RankRecovery, recovery_of
from fluidic_expert_fabric._recovery._sealing import seal, unseal

__all__ = [
    "Mark",
    "RankRecovery",
    "drain",
    "marked",
    "move",
    "rebalance",
    "recovery_of",
    "restore",
    "seal",
    "set_mark",
    "unseal",
]
