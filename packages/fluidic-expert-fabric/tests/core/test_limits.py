"""The limits that docs/architecture.md states."""

import pytest
import torch

import fluidic_expert_fabric as fef
import fng
from pim_moe_core.torch import route

SIZES = {"hidden": 8, "num_experts": 4, "top_k": 2}


@pytest.mark.parametrize(("name", "most"), [("hidden", 2**24), ("num_experts", 2**16), ("top_k", 2**16)])
def test_a_fabric_works_at_each_limit_and_refuses_more(name, most):
    with pytest.raises(ValueError, match=f"{name} is {most + 1}. Pass a number from 1 to {most}"):
        fef.Fabric(**SIZES | {name: most + 1})
    with fef.Fabric(**SIZES | {name: most}) as fabric:
        x, ids = torch.randn(1, fabric.hidden), torch.full((1, fabric.top_k), fabric.num_experts - 1)
        batch = fabric.dispatch(x, ids, torch.ones(ids.shape))
        assert torch.equal(fabric.combine(batch.rows, batch), x) and torch.equal(batch.banks, ids)


@pytest.mark.quick
def test_too_many_ranks_or_slots_are_refused_before_any_memory_is_taken():
    with pytest.raises(ValueError, match="from 1 to 1024"):
        fng.Rendezvous(fng.MemoryStore(), 0, 1025)
    ids = torch.zeros(1, 1, dtype=torch.int64).expand(2**38, 8)
    with fef.Fabric(8, 4, 8) as fabric:
        x, weights = torch.zeros(1, 1).expand(ids.shape), torch.ones(1, 1).expand(ids.shape)
        for call in lambda: route(ids, 4), lambda: fabric.dispatch(x, ids, weights):
            with pytest.raises(ValueError, match="Split the batch"):
                call()
    with pytest.raises(ValueError, match="max_tokens is 1073741824"):
        fef.Fabric(**SIZES, max_tokens=2**30)
