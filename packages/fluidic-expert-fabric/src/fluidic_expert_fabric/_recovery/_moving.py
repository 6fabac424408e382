"""Moving experts while the job runs, with their adapters, gradients and optimizer state.

Each function is collective, and takes a sharded model, or a Fabric with `stacks`: all of this rank's tensors
[B, ...]. In training, pass the optimizer, or a list of them. It returns the new placement. If it raises, nothing has
moved.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

import pim_hbm_bypass as plans
from fluidic_expert_fabric._core import Fabric, RankLost, listed
from fluidic_expert_fabric._experts import Split, split_parameters
from fluidic_expert_fabric._model import fabric_of
from fluidic_expert_fabric._recovery._bank_tensors import BankTensor, gradient_tensors, state_tensors, weight_tensors
from fluidic_expert_fabric._recovery._rank import recovery_of
from fluidic_expert_fabric._training import (
    agreed,
    bare_optimizer,
    check_none_forgotten,
    check_stacks,
    mark_agreed,
    note_move,
    watch_steps,
)
from pim_hbm_bypass import Health, Move, Placement, Plan, State

Target: TypeAlias = nn.Module | Fabric
# From the table, the ranks' shared health and each expert's rows since the last rebalance.
Planner: TypeAlias = Callable[[Placement, Health, list[int]], Plan]


def drain(model: Target, rank: int, optimizer: Any = None, *, stacks: Sequence[Tensor] = ()) -> Placement:
    """Move all experts off `rank`. It keeps its own batch, and the job now outlives it."""
    return _move(model, "drain", lambda table, health, _: plans.drain(table, rank, health), optimizer, stacks)


def restore(model: Target, rank: int, optimizer: Any = None, *, stacks: Sequence[Tensor] = ()) -> Placement:
    """Give a drained `rank` its share of the experts again."""

    def planner(table: Placement, health: Health, load: list[int]) -> Plan:
        return plans.restore(table, rank, health, replicas=fabric_of(model).replicas)

    with recovery_of(fabric_of(model)).failing.restoring(rank):
        return _move(model, "restore", planner, optimizer, stacks)


def rebalance(
    model: Target, optimizer: Any = None, *, max_banks: int | None = None, stacks: Sequence[Tensor] = ()
) -> Placement:
    """Even out the rows computed since the last rebalance, relieve degraded ranks, and replace lost copies.

    Args:
        max_banks: the most experts on one rank. By default no more than now, unless lost copies need the room.
    """

    def planner(table: Placement, health: Health, load: list[int]) -> Plan:
        ranks = [rank for rank in fabric_of(model).members if rank not in table.drained]
        sizes = list(map(len, table.experts))
        most = max(*sizes, math.ceil(sum(sizes) / max(len(ranks), 1))) if max_banks is None else max_banks
        return plans.rebalance(table, load if any(load) else [1] * len(load), health, max_banks=most)

    placement, fabric = _move(model, "rebalance", planner, optimizer, stacks), fabric_of(model)
    recovery_of(fabric).rows_at_rebalance = fabric.exchange.counters().received_per_key
    return placement


def move(model: Target, placement: Placement, optimizer: Any = None, *, stacks: Sequence[Tensor] = ()) -> Placement:
    """Go to a table of your own."""

    def planner(table: Placement, health: Health, load: list[int]) -> Plan:
        if not isinstance(placement, Placement):
            raise TypeError(f"placement is a {type(placement).__name__}. Pass a pim_hbm_bypass.Placement.")
        moves = plans.plan_for(table, placement, health).moves
        return Plan(placement.on_hosts(table.hosts) if table.num_ranks > 1 else table, moves)

    return _move(model, "move", planner, optimizer, stacks)


def _move(model: Target, name: str, planner: Planner, optimizer: Any, stacks: Sequence[Tensor]) -> Placement:
    placement: Placement = recovery_of(fabric_of(model)).run_move(_attempt, model, name, planner, optimizer, stacks)
    return placement


@torch.inference_mode(False)  # or the new parameters could never train
@torch.no_grad()
def _attempt(model: Target, name: str, planner: Planner, optimizer: Any, stacks: Sequence[Tensor]) -> Placement:
    fabric = fabric_of(model)
    fabric.recovery.repair()
    with fabric.exchange.together(name) as gather:
        check_stacks(model, fabric, stacks)
        splits: dict[Any, Split] = (
            dict.fromkeys(stacks, Split()) if isinstance(model, Fabric) else split_parameters(model)
        )
        given = () if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = list(dict.fromkeys(map(bare_optimizer, given)))
        check_none_forgotten(splits, optimizers)
        weights = weight_tensors(splits)
        gradients, states = gradient_tensors(splits), state_tensors(splits, optimizers)
        tensors = weights + gradients + states
        health, load = _shared_view(fabric, gather)
        placement, moves = planner(fabric.placement, health, load)
        ours = [zlib.crc32(repr(each).encode()) for each in (placement, [tensor.outline() for tensor in tensors])]
        if (rank := fabric.group.first_to_differ(gather(ours))) is not None:
            raise ValueError(
                f"Ranks {fabric.members[0]} and {rank} differ in the arguments of {name}, or in which experts have "
                "gradients and optimizer state. Call it alike on all ranks."
            )
        for rank, (held, offer) in enumerate(zip(placement.experts, fabric.group.offers, strict=True)):
            if offer.limit is not None and len(held) > offer.limit:
                raise ValueError(
                    f"{name} would give rank {rank} {len(held)} experts, and its expert_memory holds {offer.limit}. "
                    "Pass a placement that fits to fef.move."
                )
        # A copy's gradient may be only its own share so far.
        for tensor in gradients if fabric.group.copies and moves else ():
            fabric.group.copies.average(tensor.by_expert())
        reloaded = _reload(model, fabric, moves, trained=len(tensors) > len(weights))
        arrivals = [_copy(tensor, moves, fabric) for tensor in tensors]
        for weight, arrived in zip(splits, arrivals, strict=False):
            arrived |= reloaded.get(weight, {})
    # After the commit there is no way back, so a rank that fails here is lost.
    with fabric.exchange.or_leave(), recovery_of(fabric).moving():
        watch_steps()
        note_move(splits, optimizers, fabric.placement, placement)
        alike = agreed(splits, fabric)
        _switch(fabric, placement, health, tensors, arrivals)
        mark_agreed(alike, fabric)
    return placement


def _shared_view(fabric: Fabric, gather: Callable[[Any], list[Any]]) -> tuple[Health, list[int]]:
    """The worst that any rank knows, and the rows of all. Only a vote says which ranks are lost."""
    faults = [each for each in fabric.health.faults if each.expert is not None or each.state is State.DEGRADED]
    rows = zip(fabric.exchange.counters().received_per_key, recovery_of(fabric).rows_at_rebalance, strict=True)
    ours = [[[each.rank, each.expert, each.state] for each in faults], [now - before for now, before in rows]]
    reports, loads = zip(*gather(ours), strict=True)
    health = Health(fabric.world_size)
    for rank, expert, state in sorted((fault for report in reports for fault in report), key=lambda fault: fault[2]):
        health.mark(rank, State(state), "a rank reported it", expert)
    for rank in set(range(fabric.world_size)) - set(fabric.members):
        health.mark(rank, State.LOST, "it left the job")
    return health, [sum(column) for column in zip(*loads, strict=True)]


def _reload(model: Target, fabric: Fabric, moves: Sequence[Move], trained: bool) -> dict[Tensor, dict[int, Tensor]]:
    """The experts that come here from the checkpoint, by parameter."""
    orphans = [each for each in moves if each.source < 0 <= each.target]
    if not orphans:
        return {}
    recovery = recovery_of(fabric)
    if (fallback := recovery.fallback) is None or trained or isinstance(model, Fabric):
        experts = sorted({each.expert for each in orphans})
        gone = set(range(fabric.world_size)) - set(fabric.members)
        raise RankLost(
            f"The experts {listed(experts)} have no sound copy, and no checkpoint has their present values. "
            "Start the job again, with replicas=2.",
            sorted(gone),
            experts,
        )
    found: dict[Tensor, dict[int, Tensor]] = {}
    for layer in recovery.layers:
        fallback.check_unchanged(layer, skip=[each.expert for each in orphans])
        for expert in (each.expert for each in orphans if each.target == fabric.rank):
            for stack, buffer in zip(layer.store.stacks, fallback.source.read(layer.store, expert), strict=True):
                found.setdefault(stack, {})[expert] = buffer
    return found


def _copy(tensor: BankTensor, moves: Sequence[Move], fabric: Fabric) -> dict[int, Tensor]:
    """Only the experts that arrive here. They take the place of nothing before the commit."""
    moves = [each for each in moves if each.source >= 0]
    own, banks = tensor.by_expert(), fabric.placement.banks(fabric.rank)
    leaving: dict[int, list[int]] = {}
    coming: dict[int, list[int]] = {}
    for expert, source, target, _ in moves:
        if source == fabric.rank:
            leaving.setdefault(target, []).append(banks[expert])
        if target == fabric.rank:
            coming.setdefault(source, []).append(expert)
    sends = {rank: own[chosen] for rank, chosen in leaving.items()}
    receives = {rank: own.new_empty(len(experts), *own.shape[1:]) for rank, experts in coming.items()}
    if fabric.rank in receives:  # a degraded bank that is its own best source
        receives[fabric.rank] = sends[fabric.rank]
    if moves:
        most = max(Counter((each.source, each.target) for each in moves).values())
        fabric.exchange.swap(sends, receives, most * math.prod(own.shape[1:]) * own.element_size())
    return {expert: bank for rank in coming for expert, bank in zip(coming[rank], receives[rank], strict=True)}


def _switch(
    fabric: Fabric,
    placement: Placement,
    health: Health,
    tensors: Sequence[BankTensor],
    arrivals: list[dict[int, Tensor]],
) -> None:
    before, now = fabric.group.held, placement.experts[fabric.rank]
    for tensor, arrived in zip(tensors, arrivals, strict=True):
        if arrived or now != before:
            tensor.rebuild(before, now, arrived)
        arrived.clear()
    # Every bank that was reported has been replaced or freed.
    for fault in health.faults:
        if fault.expert is not None:
            for each in health, fabric.health:
                each.mark(fault.rank, State.HEALTHY, "replaced", fault.expert)
    fabric.group.switch(placement, health)
