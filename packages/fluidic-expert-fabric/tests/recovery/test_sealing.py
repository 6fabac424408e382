"""A flipped bit in a sealed expert is found, masked and repaired."""

import copy
import random
import time

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
import trials
from fluidic_expert_fabric._experts import split_parameters
from fluidic_expert_fabric.tooling import set_scrubbing
from jobs import Experts, on_ranks, open_fabric, tokens_for, until
from one_process import batch_of, weights_of
from pim_hbm_bypass import State, flip_bit
from pim_hbm_bypass.torch import buffers_of
from saved import assert_holds_its_share
from tiny_models import prompt_of, tiny_model


def damage(model, seed=0, wait=True):
    """One bit of one parameter, and all of another so that any use of the bank would show."""
    fabric, draw = fef.fabric_of(model), random.Random(seed)
    held, stacks = fabric.local_experts.tolist(), draw.sample(list(split_parameters(model)), 2)
    expert = draw.choice(held)
    flip_bit(buffers_of(stacks, held)[expert][0], draw)
    if seed:
        stacks[1].data[held.index(expert)] = torch.nan
    if wait:
        until(lambda: fabric.health.state(fabric.rank, expert) is State.LOST)
    return expert


def reasons(model):
    return [change.reason for change in fef.fabric_of(model).health.log if change.state is not State.LOST]


def flip_and_go_on(rank, folder, options, origin):
    whole = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    if origin == "the checkpoint":
        model = fef.from_pretrained(folder, device="cpu", **options)
    else:
        model = fef.shard(copy.deepcopy(whole), replicas=2, **options)
    assert fef.seal(model, duty=0.5) > 0
    for seed, calls in enumerate(
        [lambda each: trials.generate(each, 0, rank), lambda each: each(prompt_of(rank)).logits]
    ):
        if rank == 1:
            damage(model, seed)
        fef.fabric_of(model).serve()  # which repairs nothing
        torch.testing.assert_close(calls(model), calls(whole), rtol=1e-4, atol=1e-4)
        assert_holds_its_share(model, whole)
    repaired = [f"repaired from {origin}"] * 2 + ["its memory was damaged more than once"]
    assert reasons(model) == repaired * (rank == 1)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "options", "origin"),
    [
        ("mixtral", {}, "the checkpoint"),
        ("gpt_oss", {"heap_bytes": 16384}, "a replica"),
        ("mixtral", {"max_tokens": 64}, "a replica"),
    ],
)
def test_a_flipped_bit_is_repaired_before_the_next_answer(tmp_path, family, options, origin):
    tiny_model(family, initializer_range=0.1).save_pretrained(tmp_path)
    on_ranks(3, flip_and_go_on, tmp_path, options | {"step_timeout": 60}, origin)


def damage_a_rank_that_only_serves(rank, folder, from_checkpoint):
    whole = tiny_model(initializer_range=0.1)
    model = (
        fef.from_pretrained(folder, device="cpu") if from_checkpoint else fef.shard(copy.deepcopy(whole), replicas=2)
    )
    fabric = fef.fabric_of(model)
    fef.seal(model, duty=0.5)
    if rank == 1:
        for stack in split_parameters(model):
            stack.data.fill_(torch.nan)
        while len(fabric.group.bad_banks()) < len(fabric.local_experts):
            time.sleep(0.01)
    fabric.serve()
    if rank == 0:
        torch.testing.assert_close(*(trials.generate(each, 2, 1) for each in (model, whole)), rtol=1e-5, atol=1e-5)
    fabric.serve()
    if rank == 1:
        assert sum(fef.stats(model).rows_per_expert) > 0
        assert bool(reasons(model)) == from_checkpoint
    fef.serve(model)
    assert_holds_its_share(model, whole)


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_rank_that_only_serves_repairs_itself_or_sends_the_tokens_to_a_replica(tmp_path, from_checkpoint):
    tiny_model(initializer_range=0.1).save_pretrained(tmp_path)
    on_ranks(3, damage_a_rank_that_only_serves, tmp_path, from_checkpoint)


def damage_the_only_copy(rank):
    model = fef.shard(tiny_model(), step_timeout=60)
    fef.seal(model, duty=0.5)
    if rank == 1:
        damage(model)
    with pytest.raises(fef.FabricError, match="no longer matches its seal"):
        fef.serve(model)


def test_a_bank_with_no_source_ends_the_job():
    on_ranks(2, damage_the_only_copy)


def move_a_damaged_expert(rank, folder):
    model = fef.from_pretrained(folder, device="cpu", step_timeout=60)
    fef.seal(model, duty=0.5)
    set_scrubbing(model, False)  # so that it moves before it is found
    if rank == 1:
        damage(model, wait=False)
    fef.drain(model, 1)
    while rank == 0 and not fef.fabric_of(model).health.faults:
        time.sleep(0.01)
    fef.save_pretrained(model, folder / "saved")
    saved = AutoModelForCausalLM.from_pretrained(folder / "saved")
    torch.testing.assert_close(saved.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)


def test_damage_that_moves_with_an_expert_is_still_found_and_is_not_saved(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    on_ranks(2, move_a_damaged_expert, tmp_path)


def change_sealed_experts(rank):
    model = fef.shard(tiny_model(), replicas=2, step_timeout=60)
    stack = model.model.layers[0].mlp.experts.down_proj
    with pytest.raises(ValueError, match="duty is 2"):
        fef.seal(model, duty=2)
    stack.data[0, 0, 0] += rank
    with pytest.raises(fef.FabricError, match="copy of expert 0 differs"):
        fef.seal(model)
    stack.data[0, 0, 0] = 0
    fef.seal(model)
    fef.seal(model)

    adapted = get_peft_model(model, LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    adapted(**batch_of(rank)).loss.backward()
    fef.sync_gradients(adapted)
    with pytest.raises(fef.FabricError, match=r"Merging.*fef\.unseal"):
        adapted.merge_adapter()
    stack.requires_grad_()
    with pytest.raises(fef.FabricError, match=r"Training.*fef\.unseal"):
        adapted(**batch_of(rank))
    fef.unseal(adapted)
    adapted(**batch_of(rank)).loss.backward()
    assert stack.grad.any() and not fef.fabric_of(model).health.log


@pytest.mark.quick
def test_sealed_experts_take_adapters_and_refuse_to_change():
    on_ranks(2, change_sealed_experts)


def replace_sealed_memory(rank):
    model = fef.shard(trials.new_model(), step_timeout=60)
    state, before = copy.deepcopy(model.state_dict()), weights_of(model)
    for weight in state.values():
        weight *= 2
    fef.seal(model)
    for change in model.share_memory, model.double, model.model.layers[0].half, lambda: model.load_state_dict(state):
        with pytest.raises(fef.FabricError, match=r"Call fef\.unseal"):
            change()
        model.to("cpu", torch.float32)
    experts = [name for name in before if ".experts." in name or "embed" in name]
    assert all(torch.equal(weights_of(model)[name], before[name]) for name in experts)
    fef.unseal(model)
    model.share_memory().load_state_dict(state)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sealed_experts_stay_where_they_lie(ranks):
    on_ranks(ranks, replace_sealed_memory)


def mark_by_hand(rank):
    with open_fabric(replicas=2) as fabric, torch.no_grad():
        experts, inputs = Experts(fabric), tokens_for(fabric, 50)
        layer, stacks = fabric.layer(experts), experts.local
        if rank == 0:
            stacks[0][1] = torch.nan
            fabric.health.mark(0, State.LOST, "injected", fabric.local_experts[1].item())
        experts.check(layer(*inputs), inputs)
        with pytest.raises(fef.FabricError, match=r"marked as lost. Call fef\.rebalance"):
            fabric.dispatch(*inputs)
        fef.rebalance(fabric, stacks=stacks)
        assert not fabric.health.faults
        experts.check(layer.train()(*inputs), inputs)

        if rank == 2:  # as a GpuMonitor does
            fabric.health.mark(2, State.LOST, "Xid 48")
            with pytest.raises(fef.RankLost, match="Xid 48"):
                layer.eval()(*inputs)
        else:
            experts.check(layer.eval()(*inputs), inputs)
            assert fabric.health.state(2) is State.LOST


def test_tokens_follow_the_health_of_banks_and_ranks():
    on_ranks(3, mark_by_hand)


def lose_every_copy(rank):
    with open_fabric(replicas=2) as fabric, torch.no_grad():
        layer = fabric.layer(Experts(fabric))
        fabric.health.mark(rank, State.LOST, "injected", expert=3)
        with pytest.raises(fef.FabricError, match=r"no sound copy.*rank 0 for id 3, rank 1 for id 3"):
            layer(*tokens_for(fabric, 50))


def test_an_expert_that_all_its_holders_refuse_gives_no_partial_sum():
    on_ranks(2, lose_every_copy)


def refuse_after_the_end(rank):
    with open_fabric(replicas=2) as fabric, torch.no_grad():
        layer, cause = fabric.layer(Experts(fabric)), "no sound copy.*rank 0 for id 3, rank 1 for id 3"
        fabric.health.mark(rank, State.LOST, "injected", expert=3)
        with pytest.raises(fef.FabricError, match=cause):
            fabric.serve() if rank else layer(*tokens_for(fabric, 50))
        # As the engine does when the end comes between a rank's own refusal and its search for another copy.
        with pytest.raises(fef.FabricError, match=cause):
            fabric.exchange._route([(rank, 3)])


def test_a_late_rank_gives_the_cause_for_which_the_job_has_ended():
    on_ranks(2, refuse_after_the_end)
