import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pim_hbm_bypass import Change, Health, Placement, State, flip_bit, inject_fault

HEALTHY, DEGRADED, LOST = State


@pytest.mark.quick
def test_a_bank_is_no_healthier_than_its_rank():
    health = Health(2)
    health.mark(0, DEGRADED, "slow")
    health.mark(0, LOST, "checksum", expert=3)
    assert [health.state(0), health.state(0, 2), health.state(0, 3)] == [DEGRADED, DEGRADED, LOST]
    health.mark(0, HEALTHY, "fast again")
    assert [health.state(0, 2), health.state(0, 3), health.state(1, 3)] == [HEALTHY, LOST, HEALTHY]


def test_a_bank_can_be_repaired_but_a_lost_rank_stays_lost():
    health = Health(2)
    assert health.mark(1, LOST, "checksum", expert=0)
    assert not health.mark(1, LOST, "checksum again", expert=0)
    assert health.mark(1, HEALTHY, "reloaded", expert=0)
    assert health.mark(1, LOST, "no heartbeat")
    assert not health.mark(1, HEALTHY, "woke up")
    assert not health.mark(1, DEGRADED, "woke up", expert=0)
    assert health.state(1) is health.state(1, 0) is LOST
    assert health.log == (
        Change(1, 0, LOST, "checksum"),
        Change(1, 0, HEALTHY, "reloaded"),
        Change(1, None, LOST, "no heartbeat"),
    )
    assert health.version == 3


def test_a_peer_learns_the_same_from_the_faults():
    placement, health, peer = Placement.even(8, 4, replicas=3), Health(4), Health(4)
    before, rng = health.copy(), random.Random(0)
    for _ in range(8):
        inject_fault(placement, health, rng)
    for fault in pickle.loads(pickle.dumps(health.faults)):
        peer.mark(fault.rank, fault.state, fault.reason, fault.expert)
    assert placement.candidates(0, peer) == placement.candidates(0, health) != placement.candidates(0, before)


def test_of_many_threads_exactly_one_makes_each_change():
    health, interval = Health(1), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            won = pool.map(lambda _: sum(health.mark(0, LOST, "test", expert) for expert in range(2000)), range(4))
    finally:
        sys.setswitchinterval(interval)
    assert sum(won) == health.version == len(health.faults) == len(health.log) == 2000


def run_down(seed, **options):
    placement, health, rng = Placement.even(6, 4, replicas=2), Health(4), random.Random(seed)
    with pytest.raises(ValueError, match="Nothing is left to fail"):
        for _ in range(100):
            assert inject_fault(placement, health, rng, **options) == health.log[-1]
    return health.log, placement.lost_with([], health)


def test_injected_faults_repeat_and_keep_a_copy():
    runs = [run_down(seed) for seed in range(10)]
    assert runs[0] == run_down(0) != runs[1]
    assert not any(lost for _, lost in runs)
    assert len({(change.state, change.expert is None) for log, _ in runs for change in log}) == 4
    assert run_down(0, keep_a_copy=False)[1] == tuple(range(6))


def test_flip_bit_flips_the_bit_that_it_names():
    memory = bytearray(100)
    bit = flip_bit(memory, random.Random(0))
    assert int.from_bytes(memory, "little") == 1 << bit


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Health(0), ValueError, "num_ranks is 0"),
        (lambda: Health(2).mark(2, LOST, ""), ValueError, "from 0 to 1"),
        (lambda: Health(2).mark(0, "lost", ""), TypeError, "State.LOST"),
        (lambda: Health(2).mark(0, LOST, "", expert=-1), ValueError, "expert is -1"),
        (lambda: Health(2).state(-1), ValueError, "no rank -1"),
        (lambda: flip_bit(b"abc", random.Random(0)), ValueError, "read-only"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
