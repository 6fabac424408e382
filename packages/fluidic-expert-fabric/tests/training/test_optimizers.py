"""An optimizer's state moves with the experts, or is never used on them."""

import copy
import gc

import pytest
import torch

import fluidic_expert_fabric as fef
import trials
from jobs import Experts, on_ranks, open_fabric
from one_process import weights_of
from pim_hbm_bypass import Placement
from saved import assert_identical

SWAPPED = Placement([[4, 5, 6, 7], [0, 1, 2, 3]])
UNEVEN = Placement([[0, 1, 2, 3, 4, 5], [6, 7]])


def trained(rank):
    model = fef.shard(trials.new_model().train(), step_timeout=60)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    trials.train_step(model, optimizer, rank, 0)
    return model, optimizer


def forget_one(rank, folder):
    model, stepped = trained(rank)
    fef.save_optimizer(model, stepped, folder)
    gc.freeze()  # which hides it from any walk over all objects
    with pytest.raises(ValueError, match="Pass it as optimizer="):
        fef.move(model, SWAPPED)
    loaded = torch.optim.AdamW(model.parameters())
    fef.load_optimizer(model, loaded, folder)
    with pytest.raises(ValueError, match="Pass it as optimizer="):
        fef.move(model, SWAPPED, stepped)
    loaded.itself = loaded  # so that only a collection frees it
    del loaded
    assert fef.move(model, SWAPPED, stepped) == SWAPPED


@pytest.mark.quick
def test_a_move_refuses_to_leave_state_behind_that_has_stepped_or_was_loaded(tmp_path):
    on_ranks(2, forget_one, tmp_path)


def leave_one_behind(rank, folder, table):
    model, stepped = trained(rank)
    unseen = torch.optim.AdamW(model.parameters(), fused=True)
    unseen.load_state_dict(copy.deepcopy(stepped.state_dict()))
    fef.move(model, table, stepped)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    before = weights_of(model)
    for use in (
        unseen.step,
        lambda: fef.save_optimizer(model, unseen, folder),
        lambda: fef.rebalance(model, [stepped, unseen]),
    ):
        with pytest.raises(fef.FabricError, match="AdamW has state for them that did not move along"):
            use()
        assert_identical(weights_of(model), before)
    assert not list(folder.iterdir())

    fef.save_optimizer(model, stepped, folder)
    fef.load_optimizer(model, unseen, folder)
    # A new Adagrad has state too, but the same for every expert.
    for optimizer in unseen, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5):
        before = weights_of(model)
        optimizer.step()
        assert not any(torch.equal(weight, before[name]) for name, weight in model.named_parameters())


@pytest.mark.quick
@pytest.mark.parametrize("table", [SWAPPED, UNEVEN], ids=["as many experts", "another number"])
def test_state_that_a_move_could_not_see_raises_before_it_is_used(tmp_path, table):
    on_ranks(2, leave_one_behind, tmp_path, table)


def move_stacks(rank):
    with open_fabric() as fabric:
        stacks = Experts(fabric).local
        early = torch.optim.Adagrad(stacks)
        fef.move(fabric, UNEVEN, stacks=stacks)
        with pytest.raises(fef.FabricError, match="did not move along"):
            early.step()
        for stack in stacks:
            stack.grad = torch.randn_like(stack)
        later = torch.optim.Adagrad(stacks)
        later.step()
        with pytest.raises(ValueError, match="Pass it as optimizer="):
            fef.move(fabric, SWAPPED, stacks=stacks)


def test_the_same_holds_for_a_model_of_your_own():
    on_ranks(2, move_stacks)
