"""Values that all ranks get, and blocks that end on all ranks or on none."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fng
from exchanges import open_exchange
from seats import on_threads


@pytest.mark.quick
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([0, 1, 33, 1000, 4099]), min_size=1, max_size=5),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([1, 1000]),
)
def test_share_gather_and_average_equal_the_plain_model(sizes, dtype, capacity):
    generator, ranks = torch.Generator().manual_seed(0), len(sizes)
    parts = [torch.randint(0, 256, (size,), generator=generator, dtype=torch.uint8) for size in sizes]
    texts = [{"é\0": "x" * size} for size in sizes]
    # Two of these would overflow in float16.
    values = (torch.rand(ranks, 2, sizes[0], generator=generator) * 60_000).to(dtype)

    def rank(seat):
        exchange = open_exchange(seat, capacity=capacity)
        shared = [part if index == seat.rank else torch.zeros_like(part) for index, part in enumerate(parts)]
        exchange.share(shared)
        torch.testing.assert_close(shared, parts)
        assert exchange.gather(texts[seat.rank]) == texts
        mean = values[seat.rank].clone()
        exchange.average(mean.T)
        exchange.close()
        return mean

    first, *others = on_threads(ranks, rank)
    torch.testing.assert_close(first, values.double().mean(0).to(dtype))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("where", ["before its last exchange", "after it"])
def test_a_block_that_raises_on_one_rank_raises_on_all_and_the_job_goes_on(where):
    def rank(seat):
        exchange = open_exchange(seat)
        for culprit in range(3):
            error = KeyError if seat.rank == culprit else fng.StepAborted
            with pytest.raises(error, match="the culprit"), exchange.together("a block"):
                if where == "after it":
                    exchange.gather(0)
                if seat.rank == culprit:
                    raise KeyError("the culprit")
                if where != "after it":
                    exchange.gather(0)
            with exchange.together("another"):
                assert exchange.gather(seat.rank) == [0, 1, 2]
        exchange.close()

    on_threads(3, rank)


def test_values_of_different_sizes_raise_on_all_ranks():
    def rank(seat):
        with pytest.raises(fng.OutOfStep, match=r"shares (400|404) bytes"):
            open_exchange(seat).average(torch.zeros(100 + seat.rank))

    on_threads(2, rank)
