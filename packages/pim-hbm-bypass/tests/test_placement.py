import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pim_hbm_bypass import Distance, Health, Placement


def test_remainder_goes_to_the_first_ranks():
    assert Placement.even(10, 4).experts == ((0, 1, 2), (3, 4, 5), (6, 7), (8, 9))
    assert Placement.even(2, 3).experts == ((0,), (1,), ())


@pytest.mark.quick
@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 400), st.integers(1, 70))
def test_every_expert_has_exactly_one_bank(experts, ranks):
    placement = Placement.even(experts, ranks)
    assert (placement.num_experts, placement.num_ranks) == (experts, ranks)
    sizes = [len(held) for held in placement.experts]
    assert max(sizes) - min(sizes) <= 1
    banks = [placement.banks(rank) for rank in range(ranks)]
    for expert, owner in enumerate(placement.owners()):
        assert placement.experts[owner][banks[owner][expert]] == expert
        assert sum(table[expert] >= 0 for table in banks) == 1


def test_own_table():
    placement = Placement([[3, 0], [], [2, 1]])
    assert placement.owners() == [0, 2, 2, 0]
    assert placement.banks(0) == [1, -1, -1, 0]
    assert placement.lost_with([2, 1]) == (1, 2)


def test_distances_follow_the_hosts():
    local, host, remote = Distance
    placement = Placement([[3, 0], [1], [2]])
    assert placement.distances(1) == [host, local, host, host]
    moved = placement.on_hosts([0, 1, 0])
    assert (moved.experts, moved.hosts) == (placement.experts, (0, 1, 0))
    assert moved.distances(0) == [local, remote, host, local]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Placement([[0], [1, 1]]), "Rank 1 holds expert 1 twice"),
        (lambda: Placement([[0], [1]], drained=[1]), "Rank 1 is drained"),
        (lambda: Placement.even(4, 2, replicas=3), "3 replicas on 2 ranks"),
        (lambda: Placement.even(4, 2, replicas=0), "1 to 2 replicas"),
        (lambda: Placement.even(4, 2).holders(-1), "no expert -1"),
        (lambda: Placement.even(4, 2).lost_with([2]), "no rank 2"),
        (lambda: Placement.even(4, 2).owners(0, Health(3)), "health has 3 ranks"),
        (lambda: Placement([[0], [2]]), "expert 1 0 times"),
        (lambda: Placement([[0], [-1]]), "expert 1 0 times"),
        (lambda: Placement([[], []]), "no expert"),
        (lambda: Placement.even(0, 2), "at least 1"),
        (lambda: Placement.even(4, 0), "at least 1"),
        (lambda: Placement.even(4, 2).banks(-1), "no rank -1"),
        (lambda: Placement.even(4, 2).distances(2), "no rank 2"),
        (lambda: Placement([[0], [1]], hosts=[0]), "for 2 ranks"),
        (lambda: Placement([[0], [1]], hosts=[0, -1]), "from 0 up"),
    ],
)
def test_bad_table_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
