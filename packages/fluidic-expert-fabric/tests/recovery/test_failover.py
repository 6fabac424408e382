"""A job with replicas outlives a rank, and gives the answers of one process."""

import copy
import os
import signal

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
import trials
from faults import die
from fluidic_expert_fabric import fabric_of
from jobs import Experts, loss_of, on_ranks, open_fabric, tokens_for, with_gradients
from one_process import assert_matches, batch_of, gradients_of, mean_loss, weights_of
from pim_hbm_bypass import Placement
from tiny_models import assert_same_model, tiny_model


def undisturbed(rank):
    with open_fabric(replicas=2, heap_bytes=16384) as fabric:
        experts, inputs = Experts(fabric), tokens_for(fabric, 50)
        layer = fabric.layer(experts)
        experts.check(layer(*inputs), inputs)
        with torch.no_grad():
            experts.check(layer(*inputs), inputs)
        own = torch.isin(inputs[1], fabric.local_experts).float().mean().item()
        return fabric.local_experts.tolist(), fabric.stats(), own


def test_each_choice_goes_to_one_copy_and_the_nearest():
    held, stats, own = zip(*on_ranks(3, undisturbed), strict=True)
    assert sorted(expert for each in held for expert in each) == sorted([*range(8)] * 2)
    assert [each.local_share for each in stats] == pytest.approx(own)
    assert sum(sum(each.rows_per_expert) for each in stats) == 3 * 2 * 50 * 2


def lose_a_rank_inside_a_layer(rank, table, victim, how):
    with open_fabric(placement=Placement(table), peer_timeout=2, heap_bytes=16384) as fabric, torch.no_grad():
        experts, inputs, calls = Experts(fabric), tokens_for(fabric, 100), []

        def compute(*rows):
            calls.append(rows)
            if rank == victim and len(calls) == 1:
                if how == signal.SIGSTOP:
                    trials.strike(trials.Trial("", "", "pause", victim, 0, 0), fabric, 0)
                    os.wait()
                    return torch.full_like(rows[0], torch.nan)
                die()
            return experts(*rows)

        layer = fabric.layer(compute)
        try:
            for _ in range(3):
                experts.check(layer(*inputs), inputs)
        except fef.RankLost as error:
            return error.ranks, error.experts, error.fatal
        return fabric.stats().lost_ranks


@pytest.mark.quick
@pytest.mark.parametrize(
    ("table", "victim", "how", "expected"),
    [
        ([[0, 1, 2], [3, 4, 5, 6, 7], [6, 7]], 2, signal.SIGKILL, [(2,), (2,), None]),
        ([[0, 1, 2], [0, 3, 4, 5], [1, 2, 6, 7]], 0, signal.SIGSTOP, [((0,), (), True), (0,), (0,)]),
        ([[0, 1, 2], [3, 4, 5, 6], [6, 7]], 2, signal.SIGKILL, [((2,), (7,), True)] * 2 + [None]),
    ],
    ids=["killed", "paused, and its late rows are NaN", "no copy left"],
)
def test_the_step_in_which_a_rank_is_lost_is_right_or_raises(table, victim, how, expected):
    doomed = [victim] * (how == signal.SIGKILL)
    assert on_ranks(3, lose_a_rank_inside_a_layer, table, victim, how, doomed=doomed) == expected


def go_on_in_step(rank):
    with open_fabric(replicas=2) as fabric:
        experts, inputs = Experts(fabric), tokens_for(fabric)
        layer = fabric.layer(die if rank == 1 else experts)
        with pytest.raises(fef.RankLost, match=r"Rank 1 is lost.*zero_grad") as caught:
            layer(*inputs)
        experts.check(layer(*inputs), inputs)
        return caught.value.fatal, fabric.members


def test_a_call_in_step_raises_once_and_the_next_goes_on():
    assert on_ranks(3, go_on_in_step, doomed=[1]) == [(False, (0, 2)), None, (False, (0, 2))]


def train_with_copies(rank, family, lora):
    whole = tiny_model(family, num_hidden_layers=2).train()
    model = fef.shard(copy.deepcopy(whole), replicas=2, step_timeout=60)
    if lora:
        targets = [name.partition("mlp.")[2] for name, _ in whole.named_parameters() if ".0.mlp.experts." in name]
        config = LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
        torch.manual_seed(rank)
        model = get_peft_model(model, config)
        model(**batch_of(rank)).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        with pytest.raises(fef.FabricError, match=r"differ from their copies.*sync_gradients"):
            model(**batch_of(rank))
        return
    model(**batch_of(rank)).loss.backward()
    mean_loss(whole, 3).backward()
    for _ in range(2):  # a second sync changes nothing
        fef.sync_gradients(model)
        assert_matches(gradients_of(model), model, gradients_of(whole))
    norm = torch.nn.utils.get_total_norm(list(gradients_of(whole).values()))
    torch.testing.assert_close(fef.clip_grad_norm_(model, 0.1), norm)
    assert_same_model(model.eval(), whole.eval(), rank)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_every_copy_gets_the_whole_gradient_and_counts_once_in_the_norm(family):
    on_ranks(3, train_with_copies, family, False)


def test_adapters_of_copies_start_equal_and_a_missing_sync_is_noticed():
    on_ranks(3, train_with_copies, "mixtral", True)


def train_through_a_kill(rank, victim, where, folder):
    model = fef.shard(trials.new_model().train(), replicas=2, step_timeout=60)
    optimizer, history, block = trials.optimizer_for(model), [], model.model.layers[1].mlp
    for step in range(4):
        if rank == victim and step == (where != "the first forward"):
            if where == "backward":
                block.gate.weight.register_hook(die)
            elif where == "sync":
                fabric_of(model).exchange.swap = die
            else:
                block.register_forward_pre_hook(die)
        history.append(trials.train_step(model, optimizer, rank, step))
    whole = trials.train_one_process(history)
    assert_matches(weights_of(model), model, weights_of(whole))

    fef.save_pretrained(model, folder)
    fef.save_optimizer(model, optimizer, folder)
    loaded = trials.optimizer_for(model)
    fef.load_optimizer(model, loaded, folder)
    torch.testing.assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    weights = weights_of(fef.unshard(model))
    torch.testing.assert_close(weights_of(AutoModelForCausalLM.from_pretrained(folder)), weights, rtol=0, atol=0)
    torch.testing.assert_close(weights, weights_of(whole), rtol=1e-5, atol=1e-5)
    return history


@pytest.mark.quick
@pytest.mark.parametrize(("victim", "where"), [(1, "the first forward"), (0, "forward"), (2, "backward"), (0, "sync")])
def test_training_drops_one_step_goes_on_and_saves(tmp_path, victim, where):
    left = tuple(sorted({0, 1, 2} - {victim}))
    expected = [(), left, left, left] if where == "the first forward" else [(0, 1, 2), (), left, left]
    histories = on_ranks(3, train_through_a_kill, victim, where, tmp_path, doomed=[victim])
    assert [histories[rank] for rank in left] == [expected] * 2


def split_in_halves(rank):
    model = fef.shard(trials.new_model().train(), replicas=4, peer_timeout=2, step_timeout=60)
    optimizer = trials.optimizer_for(model)
    assert trials.train_step(model, optimizer, rank, 0) == (0, 1, 2, 3)
    before = weights_of(model)
    for peer in (2, 3) if rank < 2 else (0, 1):
        fabric_of(model).exchange.grid.cut(peer)
    with pytest.raises(fef.RankLost, match="no majority"):
        for step in 1, 2:
            assert trials.train_step(model, optimizer, rank, step) == ()
    torch.testing.assert_close(weights_of(model), before, rtol=0, atol=0)


def test_a_cut_into_equal_halves_stops_both():
    on_ranks(4, split_in_halves)


def one_of_two(rank, transport):
    model = fef.shard(trials.new_model().train(), replicas=2, transport=transport, step_timeout=60)
    optimizer = trials.optimizer_for(model)
    if rank == 0:
        model.model.layers[1].mlp.register_forward_pre_hook(die)
    try:
        return [trials.train_step(model, optimizer, rank, step) for step in range(2)]
    except fef.RankLost as error:
        return "no majority" in str(error)


@pytest.mark.parametrize(("transport", "expected"), [("shm", [(), (1,)]), ("tcp", True)])
def test_one_of_two_goes_on_only_with_proof_that_the_other_is_dead(transport, expected):
    assert on_ranks(2, one_of_two, transport, doomed=[0]) == [None, expected]


def fail_to_load(rank, folder):
    if rank == 1:
        fef._hf._loaders.fill = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError if rank == 1 else fef.FabricError, match="by zero"):
        fef.from_pretrained(folder, replicas=2, device="cpu", step_timeout=60)


def test_a_rank_that_cannot_load_fails_all_despite_the_copies(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    on_ranks(3, fail_to_load, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 2}, "Cannot keep 2 replicas on 1 ranks"),
        ({"replicas": 0}, "replicas is 0"),
        ({"replicas": 2, "placement": Placement.even(8, 1)}, "the placement has 1"),
    ],
)
def test_impossible_replicas_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        open_fabric(**options)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6, 12, 15, 21])
def test_a_fault_at_any_moment(seed):
    trials.check(seed)


def train_own_model(rank):
    with open_fabric(replicas=2) as fabric:
        experts, inputs = Experts(fabric), with_gradients(tokens_for(fabric))
        loss_of(fabric.layer(experts)(*inputs), rank).backward()
        with pytest.raises(TypeError, match="as stacks="):
            fef.sync_gradients(fabric)
        fef.sync_gradients(fabric, stacks=experts.local)
        experts.check_gradients(inputs)


def test_the_copies_in_a_model_of_ones_own_get_the_whole_gradient():
    on_ranks(3, train_own_model)
