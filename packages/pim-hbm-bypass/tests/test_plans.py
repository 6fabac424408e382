import itertools
import math
import random

import pytest

from pim_hbm_bypass import Health, Move, Placement, State, drain, rebalance, repair, restore
from trials import hosts_of, random_jobs


def carry_out(old, plan, health):
    """Does the moves on sets, checks each, and marks the new banks healthy."""
    held = [set(experts) for experts in old.experts]
    for expert, source, target, freed in plan.moves:
        if source >= 0:
            assert source in old.holders(expert) and health.state(source, expert) < State.LOST
        elif target >= 0:
            assert expert in old.lost_with([], health)
        if freed >= 0:
            held[freed].remove(expert)
        if target >= 0:
            assert expert not in held[target] and health.state(target) < State.LOST
            held[target].add(expert)
    assert held == [set(experts) for experts in plan.placement.experts]
    for before, after in zip(old.experts, plan.placement.experts, strict=True):
        kept = tuple(expert for expert in before if expert in after)
        assert after[: len(kept)] == kept
    for move in plan.moves:
        if move.target >= 0:
            health.mark(move.target, State.HEALTHY, "filled", move.expert)
    for rank, experts in enumerate(plan.placement.experts):
        assert all(health.state(rank, expert) == health.state(rank) < State.LOST for expert in experts)
    return plan.placement


def peak(placement, load, health=None):
    health, time = health or Health(placement.num_ranks), [0] * placement.num_ranks
    for expert, rows in enumerate(load):
        best = min(health.state(rank) for rank in placement.holders(expert))
        serving = [rank for rank in placement.holders(expert) if health.state(rank) is best]
        for rank in serving:
            time[rank] += rows / len(serving) * (2 if best else 1)
    return max(time)


def failing(ranks, rank, state=State.LOST, expert=None):
    health = Health(ranks)
    health.mark(rank, state, "test", expert)
    return health


@pytest.mark.quick
def test_drain_moves_only_that_rank_s_experts_and_restore_takes_a_share_back():
    drained, moves = drain(Placement.even(6, 3), 1)
    assert (drained.experts, drained.drained) == (((0, 1, 2), (), (4, 5, 3)), (1,))
    assert moves == (Move(2, 1, 0, 1), Move(3, 1, 2, 1))
    assert drain(drained, 1) == rebalance(drained, [1] * 6) == (drained, ())
    assert drain(drained, 0).placement.experts[1] == ()
    restored, moves = restore(drained, 1, replicas=1)
    assert (list(map(len, restored.experts)), restored.drained, len(moves)) == ([2, 2, 2], (), 2)


def test_a_spare_copy_with_nowhere_to_go_is_dropped_and_comes_back():
    placement = Placement.even(2, 2, replicas=2)
    drained, moves = drain(placement, 0)
    assert moves == (Move(0, -1, -1, 0), Move(1, -1, -1, 0))
    assert restore(drained, 0, replicas=2) == (placement, (Move(0, 1, 0, -1), Move(1, 1, 0, -1)))


def test_the_only_room_goes_to_a_last_copy():
    plan = drain(Placement([[0, 1], [0, 2], [3]]), 0, load=[9, 1, 1, 1], max_banks=2)
    assert plan.placement.experts == ((), (0, 2), (3, 1))


def test_restore_parts_the_copies_that_draining_brought_together():
    drained = drain(Placement.even(4, 3, replicas=2, hosts=[0, 0, 1]), 2).placement
    restored = restore(drained, 2, replicas=2).placement
    assert [len(hosts_of(each, expert)) for each in (drained, restored) for expert in range(4)] == [1] * 4 + [2] * 4


def test_repair_reads_the_nearest_copy_or_else_the_checkpoint():
    placement = Placement([[0], [0, 1], [0]], hosts=[0, 1, 1])
    assert repair(placement, failing(3, 1, expert=0)) == (placement, (Move(0, 2, 1, 1),))
    assert repair(placement, failing(3, 1, expert=1)).moves == (Move(1, -1, 1, 1),)
    assert repair(placement, failing(3, 1, State.DEGRADED, expert=1)).moves == (Move(1, 1, 1, 1),)
    assert repair(placement, failing(3, 1)).moves == (Move(0, -1, -1, 1), Move(1, -1, 0, 1))


@pytest.mark.quick
def test_rebalance_splits_the_hot_experts():
    placement, load = Placement.even(8, 2), [100] * 4 + [1] * 4
    moved, moves = rebalance(placement, load)
    assert (peak(moved, load), len(moves)) == (204, 2)
    swapped, moves = rebalance(placement, load, max_banks=4)
    assert (peak(swapped, load), len(moves), len(swapped.experts[1])) == (202, 4, 4)


def test_rebalance_makes_no_move_that_gains_next_to_nothing():
    placement = Placement.even(8, 2)
    for load in [0] * 8, [101] * 4 + [99] * 4, [1000] + [1] * 7:
        assert rebalance(placement, load) == (placement, ())
    assert len(rebalance(placement, [1000] + [1] * 7, tolerance=0).moves) == 3


def test_a_degraded_rank_gets_half_the_load():
    plan = rebalance(Placement.even(12, 2), [1] * 12, failing(2, 0, State.DEGRADED))
    assert list(map(len, plan.placement.experts)) == [4, 8]


def test_rebalance_is_near_the_best_of_all_tables():
    ratios = []
    for seed in range(30):
        rng = random.Random(seed)
        load = [rng.expovariate(1) for _ in range(7)]
        best = min(
            max(sum(rows for rows, owner in zip(load, owners, strict=True) if owner == rank) for rank in range(3))
            for owners in itertools.product([0], *[range(3)] * 6)
        )
        ratios.append(peak(rebalance(Placement.even(7, 3), load, tolerance=0).placement, load) / best)
    assert max(ratios) < 1.15 and sum(ratios) / len(ratios) < 1.02


def test_rebalance_never_makes_things_worse():
    for rng, placement, health in random_jobs(400):
        placement = carry_out(placement, repair(placement, health), health)
        load = [rng.paretovariate(1) * rng.randint(0, 3) for _ in range(placement.num_experts)]
        limit = max(map(len, placement.experts)) + rng.randint(0, 2)
        plan = rebalance(placement, load, health, max_banks=limit)
        after = carry_out(placement, plan, health)
        assert max(map(len, after.experts)) <= limit
        parted = False
        for expert in range(placement.num_experts):
            assert len(after.holders(expert)) == len(placement.holders(expert))
            assert len(hosts_of(after, expert)) >= len(hosts_of(placement, expert))
            parted |= len(hosts_of(after, expert)) > len(hosts_of(placement, expert))
        if plan.moves and not parted:
            assert peak(after, load, health) < peak(placement, load, health)


def test_any_series_of_plans_keeps_every_copy_that_has_a_rank():
    for rng, placement, health in random_jobs(250, keep_a_copy=False):
        replicas, load = placement.replicas, [rng.randint(0, 50) for _ in range(placement.num_experts)]
        live = [rank for rank in range(placement.num_ranks) if health.state(rank) < State.LOST]
        for _ in range(5 if len(live) > 1 else 0):
            rank = rng.choice(live)
            if rank in placement.drained:
                plan = restore(placement, rank, health, replicas=replicas, load=load)
            elif len(live) - len(placement.drained) > 1:
                plan = drain(placement, rank, health, load=load)
                assert rank in plan.placement.drained
            else:
                plan = rebalance(placement, load, health)
            placement = carry_out(placement, plan, health)
            copies = min(replicas, len(live) - len(placement.drained))
            assert {len(placement.holders(expert)) for expert in range(len(load))} == {copies}


PAIR = Placement.even(4, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: drain(Placement.even(4, 1), 0), "last copy of expert 0 has nowhere to go: every rank"),
        (lambda: drain(PAIR, 0, failing(2, 1)), "nowhere to go: every rank"),
        (lambda: drain(PAIR, 0, max_banks=3), "expert 1 has nowhere to go.*Raise max_banks"),
        (lambda: drain(PAIR, 2), "rank is 2"),
        (lambda: restore(PAIR, 1, failing(2, 1), replicas=1), "stays lost"),
        (lambda: restore(PAIR, 1, replicas=3), "3 replicas on 2 ranks"),
        (lambda: rebalance(PAIR, [1] * 3), "3 entries, for 4 experts"),
        (lambda: rebalance(PAIR, [1, 1, math.nan, 1]), "expert 2 is nan"),
        (lambda: rebalance(PAIR, [1] * 4, max_banks=1), "rank 0 holds 2"),
        (lambda: rebalance(PAIR, [1] * 4, tolerance=-1), "tolerance is -1"),
    ],
)
def test_an_impossible_plan_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
