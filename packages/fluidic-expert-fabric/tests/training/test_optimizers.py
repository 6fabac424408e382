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
DRAINED = Placement([range(8), []])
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
        with pytest.raises(fef.FabricError, match="AdamW has state for them from before"):
            use()
        assert_identical(weights_of(model), before)
    assert not list(folder.iterdir())

    fef.save_optimizer(model, stepped, folder)
    fef.load_optimizer(model, unseen, folder)
    # A new Adagrad has state too, but the same for every expert.
    for optimizer in unseen, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5):
        before = weights_of(model)
        optimizer.step()
        assert not any(torch.equal(weight, before[name]) for name, weight in model.named_parameters() if len(weight))


@pytest.mark.quick
@pytest.mark.parametrize("table", [SWAPPED, UNEVEN, DRAINED], ids=["as many experts", "another number", "none"])
def test_state_that_a_move_could_not_see_raises_before_it_is_used(tmp_path, table):
    on_ranks(2, leave_one_behind, tmp_path, table)


def take_state_along(rank, table):
    model, stepped = trained(rank)
    early = copy.deepcopy(stepped.state_dict())
    fef.move(model, table, stepped)
    resumed = torch.optim.AdamW(model.parameters(), fused=True)
    resumed.load_state_dict(copy.deepcopy(stepped.state_dict()))
    trials.train_step(model, resumed, rank, 1)
    stepped.load_state_dict(early)
    with pytest.raises(fef.FabricError, match="from before"):
        stepped.step()


@pytest.mark.parametrize("table", [SWAPPED, DRAINED], ids=["swapped", "drained"])
def test_a_state_dict_is_taken_only_for_the_table_that_it_is_from(table):
    on_ranks(2, take_state_along, table)


def move_stacks(rank):
    with open_fabric() as fabric:
        stacks = Experts(fabric).local
        early = torch.optim.Adagrad(stacks, initial_accumulator_value=3)
        fef.move(fabric, UNEVEN, stacks=stacks)
        for stack in stacks:
            stack.grad = torch.full_like(stack, 2)
        early.step()
        assert all(torch.equal(early.state[stack]["sum"], torch.full_like(stack, 7)) for stack in stacks)
        with pytest.raises(ValueError, match="Pass it as optimizer="):
            fef.move(fabric, SWAPPED, stacks=stacks)


def test_an_adagrad_that_has_not_stepped_follows_the_stacks_of_a_model_of_your_own():
    on_ranks(2, move_stacks)
