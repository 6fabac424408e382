"""What the ranks agree on before any of them reads a weight: who has the dense ones, and who gets which experts."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

import fng
from fluidic_expert_fabric._core import Options, listed, patience
from fluidic_expert_fabric._experts import expert_speed
from fluidic_expert_fabric._hf._room import AUTO, Claim, pools_of, room_for_experts, shares_with_a_cache, size_text
from fluidic_expert_fabric._hf._sizes import ModelSizes
from pim_hbm_bypass import Placement

SHARES = "even", "speed"
# Ranks whose measured speeds differ by less count as equal, so that equal hosts get one table at every start.
_NOISE = 1.25
_TOKENS_PER_EXPERT = 2
# In a matrix. With fewer, an expert takes so little time that its measurement would be mostly noise.
_LEAST_WEIGHTS = 2**16


@dataclass(frozen=True)
class Wishes:
    """One rank's keywords."""

    dense: bool
    memory: int | str | None
    shares: str
    device: torch.device
    expert_device: torch.device

    def claim(self, host: str | None) -> Claim:
        return Claim(self.memory, pools_of(self.expert_device, host), pools_of(self.device, host) if self.dense else {})


class Terms(NamedTuple):
    """
    Attributes:
        placement: None for the even one.
        limit: the most experts of this rank.
        workers: the ranks that have no dense weights.
    """

    placement: Placement | None = None
    limit: int | None = None
    workers: tuple[int, ...] = ()


def agree(seat: fng.Rendezvous, wishes: Wishes, options: Options, sizes: Callable[[], ModelSizes]) -> Terms:
    """Collective. Only the first rank that has the dense weights calls `sizes`, and only if the ranks are unequal."""
    if isinstance(seat, fng.Newcomer):
        return _take_over(seat, wishes, options.get("host"))
    host, replicas = options.get("host"), fng.check_count("replicas", options.get("replicas", 1))
    with seat.meeting(patience(options.get("step_timeout")), host) as meeting:
        ours = {"shares": wishes.shares, "replicas": replicas}
        roles = meeting.gather("roles", [wishes.dense, wishes.memory is not None, ours])
        fng.compare({rank: settings for rank, (*_, settings) in enumerate(roles)})
        workers = tuple(rank for rank, (dense, *_) in enumerate(roles) if not dense)
        if len(workers) == seat.world_size:
            raise fng.SetupError("Every rank has dense=False, so none could be called. Leave it out on one.")
        measures = wishes.shares == "speed" and seat.world_size > 1
        if not (measures or any(is_capped for _, is_capped, _ in roles)):
            return Terms(workers=workers)
        first = min(set(range(seat.world_size)) - set(workers))
        known = sizes() if seat.rank == first else None
        shape = meeting.gather("shape", _shape_of(known) if known else [])[first]
        claim, speed = wishes.claim(host), 1.0
        hidden, width, dtype, format = shape
        if measures and hidden * width >= _LEAST_WEIGHTS:
            speed = expert_speed(hidden, width, getattr(torch, dtype), format, wishes.expert_device, _TOKENS_PER_EXPERT)
        told = meeting.gather("claims", [asdict(claim), speed, fng.host_of(host)])
        experts, limits = meeting.gather("shares", _share_out(known, replicas, told) if known else [])[first]
    return Terms(Placement(experts), limits[seat.rank], workers)


def _shape_of(sizes: ModelSizes) -> list[Any]:
    return [sizes.shape.hidden, sizes.shape.width, sizes.dtype, sizes.main_formats[0]]


def _share_out(sizes: ModelSizes, replicas: int, told: Sequence[Any]) -> list[Any]:
    claims, speeds, names = [Claim(**each[0]) for each in told], [each[1] for each in told], [each[2] for each in told]
    Placement.even(sizes.num_experts, len(told), replicas)  # for its checks
    if lacking := _lacking(sizes, replicas, claims, sizes.bank_bytes, sizes.dense_bytes):
        raise fng.SetupError(_refusal(sizes, replicas, claims, lacking))
    rooms = _rooms(sizes, replicas, claims, sizes.bank_bytes, sizes.dense_bytes)
    limits = [None if room is None else room // sizes.bank_bytes for room in rooms]
    hosts = list(map(list(dict.fromkeys(names)).index, names))
    placement = Placement.shared(sizes.num_experts, limits, _without_noise(speeds), replicas, hosts)
    for rank, (claim, limit) in enumerate(zip(claims, limits, strict=True)):
        if limit and shares_with_a_cache(claim, claims):
            limits[rank] = (limit + len(placement.experts[rank])) // 2
    return [placement.experts, limits]


def _without_noise(speeds: Sequence[float]) -> list[float]:
    """Each run of close ones gets their mean."""
    groups: list[list[float]] = []
    for speed in sorted(speeds):
        if not groups or speed > _NOISE * groups[-1][0]:
            groups.append([])
        groups[-1].append(speed)
    means = {speed: sum(group) / len(group) for group in groups for speed in group}
    return [means[speed] for speed in speeds]


def _rooms(sizes: ModelSizes, replicas: int, claims: Sequence[Claim], bank: int, dense: int) -> list[int | None]:
    return room_for_experts(claims, dense + sizes.cache_bytes, bank * sizes.num_experts * replicas // len(claims))


def _lacking(sizes: ModelSizes, replicas: int, claims: Sequence[Claim], bank: int, dense: int) -> int:
    """The bytes. An expert is never split, and a rank never holds one twice."""
    rooms, count = _rooms(sizes, replicas, claims, bank, dense), sizes.num_experts
    held = sum(count if room is None else min(max(room, 0) // bank, count) for room in rooms)
    return max(0, count * replicas - held) * bank - sum(min(room or 0, 0) for room in rooms)


def _refusal(sizes: ModelSizes, replicas: int, claims: Sequence[Claim], lacking: int) -> str:
    def fits(experts: str, dense: int) -> bool:
        return not _lacking(sizes, replicas, claims, sizes.bank_bytes_as[experts], dense)

    if formats := [each for each in sizes.bank_bytes_as if fits(each, sizes.dense_bytes)]:
        remedy = f"It would fit with quantize set to {' or '.join(formats)}."
    elif formats := [each for each, dense in sizes.dense_bytes_as.items() if fits(each, dense)]:
        remedy = f"It would fit with both quantize and quantize_dense set to {' or '.join(formats)}."
    else:
        remedy = "No format of quantize would fit. Add a host, or use a smaller model or GGUF file."
    rooms = _rooms(sizes, replicas, claims, sizes.bank_bytes, sizes.dense_bytes)
    room_texts = ["no limit" if room is None else size_text(max(room, 0)) for room in rooms[:16]]
    copies = f" in {replicas} copies" * (replicas > 1)
    by_itself = [rank for rank, claim in enumerate(claims) if claim.memory == AUTO]
    measured = f" On rank {listed(by_itself)} the room comes from the free memory. To use more, set expert_memory."
    return (
        f"The model does not fit: {size_text(lacking)} are missing. Its {sizes.num_experts} experts take "
        f"{size_text(sizes.bank_bytes * sizes.num_experts * replicas)}{copies}, and the room for them is, by rank, "
        f"{', '.join(room_texts)}{', ...' * (len(rooms) > 16)}. {remedy}" + measured * bool(by_itself)
    )


def _take_over(seat: fng.Newcomer, wishes: Wishes, host: str | None) -> Terms:
    """A newcomer gets its predecessor's share."""
    briefing, limit = seat.briefing, None
    placement, bank = Placement(*briefing["placement"]), briefing["description"]["bank_bytes"]
    needed, room = len(placement.experts[seat.rank]) * bank, wishes.memory
    if isinstance(room, str):
        # Without the margins of a start, since the memory that its predecessor had is free again, but not to the byte.
        room = min(pools_of(wishes.expert_device, host).values())
        limit = briefing["offers"][seat.rank]["limit"]
    if room is not None and needed > room:
        raise fng.SetupError(
            f"Rank {seat.rank}'s experts take {size_text(needed)}, and this process has {size_text(room)} for them. "
            "Give it more memory, or start all ranks again so that they share the experts anew."
        )
    if room is not None:
        limit = min(room // bank, placement.num_experts if limit is None else limit)
    workers = [rank for rank, offer in enumerate(briefing["offers"]) if not offer["has_dense"] and rank != seat.rank]
    return Terms(placement, limit, tuple(sorted(workers + [seat.rank] * (not wishes.dense))))
