import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pim_moe_core.torch import reference, route


def test_places_by_example():
    ids = torch.tensor([[2, 0], [-1, 2], [0, -1]])
    routed = route(ids, 4)
    assert routed.offsets.tolist() == [0, 2, 2, 4, 4]
    assert routed.pairs.tolist() == [1, 4, 0, 3]
    assert routed.places.tolist() == [[2, 0], [-1, 3], [1, -1]]


@pytest.mark.quick
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 300), st.integers(0, 8), st.integers(0, 260))
def test_routing_equals_mask_and_running_count(tokens, top_k, experts):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, experts, (tokens, top_k))
    routed = route(ids, experts)
    offsets, pairs = reference.route(ids, experts)
    assert torch.equal(routed.offsets, offsets)
    assert torch.equal(routed.pairs, pairs[pairs >= 0])
    assert torch.equal(routed.places.flatten()[routed.pairs], torch.arange(len(routed.pairs)))
    assert torch.equal(routed.places < 0, ids < 0)
