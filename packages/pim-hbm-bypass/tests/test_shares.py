import itertools
import math
import random

import pytest

from pim_hbm_bypass import Placement


def sizes_of(placement):
    return [len(held) for held in placement.experts]


def cases(count):
    """Experts, limits, speeds, replicas and hosts that fit, and each rank's room."""
    rng = random.Random(0)
    while count:
        experts, ranks = rng.randint(1, 12), rng.randint(1, 7)
        limits = [rng.choice([None, 0, rng.randint(0, experts + 2), rng.randint(1, experts)]) for _ in range(ranks)]
        room = [experts if limit is None else min(limit, experts) for limit in limits]
        if sum(room) >= experts:
            count -= 1
            speeds, hosts = [rng.uniform(0.1, 3) for _ in room], [rng.randrange(4) for _ in room]
            yield experts, limits, speeds, rng.randint(1, sum(room) // experts), hosts, room


@pytest.mark.quick
def test_shares_follow_limits_and_speeds():
    assert Placement.shared(8, [0, 2, 6]).experts == ((), (0, 1), (2, 3, 4, 5, 6, 7))
    assert sizes_of(Placement.shared(30, [None] * 2, [2, 1])) == [20, 10]
    assert sizes_of(Placement.shared(30, [6, None, None], [9, 2, 1])) == [6, 16, 8]
    # The slow host still has a copy of each.
    assert sizes_of(Placement.shared(8, [None] * 3, [9, 3, 1], replicas=2, hosts=[0, 0, 1])) == [6, 2, 8]


def test_limits_that_do_not_bind_give_the_even_table():
    for experts, limits, _, replicas, hosts, _ in cases(500):
        even = Placement.even(experts, len(limits), replicas, hosts)
        for loose in sizes_of(even), [experts + 1] * len(limits):
            assert Placement.shared(experts, loose, [0.3] * len(limits), replicas, hosts) == even


def test_copies_are_within_the_limits_and_on_as_many_hosts_as_can_be():
    for experts, limits, speeds, replicas, hosts, room in cases(3000):
        placement = Placement.shared(experts, limits, speeds, replicas, hosts)
        assert all(size <= most for size, most in zip(sizes_of(placement), room, strict=True))
        assert [len(placement.holders(expert)) for expert in range(experts)] == [replicas] * experts
        # A host counts once for an expert, however many copies it has.
        on_hosts = [sum(most for most, at in zip(room, hosts, strict=True) if at == host) for host in set(hosts)]
        pairs = min(replicas * experts, sum(min(experts, most) for most in on_hosts))
        spread = [len({hosts[rank] for rank in placement.holders(expert)}) for expert in range(experts)]
        assert (sum(spread), min(spread)) == (pairs, pairs // experts)


def test_no_other_shares_end_sooner():
    for experts, limits, speeds, _, _, room in cases(300):
        if math.prod(most + 1 for most in room) < 3000:
            every = (sizes for sizes in itertools.product(*(range(most + 1) for most in room)) if sum(sizes) == experts)
            ours = sizes_of(Placement.shared(experts, limits, speeds))
            ends = [max(size / speed for size, speed in zip(sizes, speeds, strict=True)) for sizes in (ours, *every)]
            assert ends[0] == min(ends)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((8, [0, 2, 5]), "8 experts need 8 banks, but the limits leave only 7"),
        ((8, [100, 7], None, 2), "2 copies of each on different ranks need 16 banks, but the limits leave only 15"),
        ((8, [None, -1]), "limit is -1 banks"),
        ((8, []), "on 0 ranks"),
        ((8, [None], None, 2), "2 replicas on 1 ranks"),
        *(((8, [None] * 2, speeds), "speeds is") for speeds in ([1], [1, 0], [1, math.nan], [1, math.inf])),
    ],
)
def test_what_cannot_be_shared_says_why(arguments, message):
    with pytest.raises(ValueError, match=message):
        Placement.shared(*arguments)
