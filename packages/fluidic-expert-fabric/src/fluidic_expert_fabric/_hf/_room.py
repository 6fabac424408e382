"""How much memory each rank may give to experts."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

import fng
from fng.cuda import uuid_of
from fng.transports.shm import free_bytes

AUTO = "auto"
# What a rank takes beside its weights and its imports: two heaps, activations, and the experts that it is reading.
_WORKING_BYTES = 300 * 10**6
# Of the free memory, for the system and the first tokens of a cache.
_SPARED = 0.03


def checked_memory(value: Any) -> int | str | None:
    """`expert_memory` in bytes, or as AUTO or None."""
    if value is None or value == AUTO or (type(value) is int and value >= 0):
        return value  # type: ignore[no-any-return]
    parts = (
        re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?(B?)", value.strip().upper())
        if isinstance(value, str)
        else None
    )
    if parts is None or not (parts[2] or parts[4] or float(parts[1]) == 0):
        raise ValueError(
            f'expert_memory is {value!r}. Pass a size such as "48GB" or "1.5TiB", a number of bytes, or "auto".'
        )
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** (1 + "KMGT".index(parts[2]) if parts[2] else 0))


def pools_of(device: torch.device, host: str | None) -> dict[str, int]:
    """The free bytes of all that limits this process there, under names that are equal for ranks which share it."""
    if device.type == "cuda":
        return {f"GPU {uuid_of(device.index)}": torch.cuda.mem_get_info(device)[0]}
    return {fng.host_of(host): free_bytes(), fng.machine(): psutil.virtual_memory().available}


@dataclass(frozen=True)
class Claim:
    """One rank's.

    Attributes:
        memory: as `checked_memory` gives it.
        expert_pools: where its experts go.
        dense_pools: where its dense weights go. It is empty if it has none.
    """

    memory: int | str | None
    expert_pools: dict[str, int]
    dense_pools: dict[str, int]


def room_for_experts(claims: Sequence[Claim], dense_bytes: int, even_share: int) -> list[int | None]:
    """By rank. A negative number is what a rank lacks even without any expert.

    Args:
        dense_bytes: with their cache.
        even_share: what a rank without a limit is taken to use.
    """
    left: dict[str, float] = {}
    for claim in claims:
        for name, free in (claim.expert_pools | claim.dense_pools).items():
            left[name] = min(left.get(name, free), free * (1 - _SPARED))
    sharers = defaultdict[str, int](int)
    for claim in claims:
        for name in claim.expert_pools | claim.dense_pools:
            left[name] -= _WORKING_BYTES + dense_bytes * (name in claim.dense_pools)
        for name in claim.expert_pools:
            sharers[name] += claim.memory == AUTO
            left[name] -= even_share if claim.memory is None else 0 if isinstance(claim.memory, str) else claim.memory

    def room(claim: Claim) -> int | None:
        if not isinstance(claim.memory, str):
            return claim.memory
        if short := [left[name] for name in claim.dense_pools if left[name] < 0 and name not in claim.expert_pools]:
            return int(min(short))
        return int(min(left[name] / sharers[name] for name in claim.expert_pools))

    return list(map(room, claims))


def shares_with_a_cache(claim: Claim, claims: Sequence[Claim]) -> bool:
    """A cache may take half of what is free after loading, so copies for a lost rank get only the other half."""
    return claim.memory == AUTO and any(claim.expert_pools.keys() & other.dense_pools.keys() for other in claims)


def size_text(count: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:.1f} {name}"
