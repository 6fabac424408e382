"""Experts move while the job runs, and nothing else changes."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
import trials
from faults import die, kill_inside_a_layer, until_done
from jobs import Experts, on_ranks, open_fabric, tokens_for
from one_process import assert_matches, batch_of, gradients_of, mean_loss, weights_of
from pim_hbm_bypass import Placement, State
from saved import assert_holds_its_share, assert_identical
from tiny_models import assert_same_model, tiny_model

OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, lr=0.01, eps=1e-4, fused=True),
    "SGD": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9),
}


def train_with_moves(rank, family, replicas, lora, kind, folder):
    whole = tiny_model(family, num_hidden_layers=2, initializer_range=0.1).train()
    if lora:
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        whole = get_peft_model(whole, LoraConfig(r=2, target_modules=[], target_parameters=targets))
    model = fef.shard(copy.deepcopy(whole), replicas=replicas, step_timeout=60)
    ours, theirs = (OPTIMIZERS[kind]([p for p in each.parameters() if p.requires_grad]) for each in (model, whole))
    moves = [
        lambda: fef.drain(model, 0, ours),
        lambda: fef.drain(model, 2, ours),
        lambda: fef.restore(model, 0, ours),
        lambda: fef.restore(model, 2, [ours]),
        lambda: fef.rebalance(model, ours),
    ]
    tables = []
    for step, move in enumerate([*moves, lambda: fef.fabric_of(model).placement]):
        for part in range(2):
            loss = model(**batch_of(rank, step, part)).loss  # which keeps its graph alive during the move
            loss.backward()
            mean_loss(whole, 3, step, part).backward()
            if part == 0:  # so the gradients must move too
                tables.append(move())
        fef.sync_gradients(model)
        assert_matches(gradients_of(model), model, gradients_of(whole), 1e-4)
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
    assert_matches(weights_of(model), model, weights_of(whole))
    assert [table.drained for table in tables] == [(0,), (0, 2), (2,), (), (), ()]
    assert [table.replicas for table in tables] == [replicas, 1, *[replicas] * 4]
    assert all(tables[3].experts)

    fef.save_optimizer(model, ours, folder)
    before = copy.deepcopy(ours.state_dict()["state"])
    fef.load_optimizer(model, ours, folder)
    assert_identical(ours.state_dict()["state"], before)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(weights_of(fef.unshard(model)), weights_of(whole), rtol=1e-5, atol=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "replicas", "lora", "kind"),
    [("mixtral", 1, False, "AdamW"), ("gpt_oss", 2, False, "SGD"), ("mixtral", 2, True, "AdamW")],
)
def test_draining_and_restoring_in_training_leave_the_weights_of_one_process(tmp_path, family, replicas, lora, kind):
    on_ranks(3, train_with_moves, family, replicas, lora, kind, tmp_path)


def random_tables(rank, folder):
    whole, draw = tiny_model("deepseek_v3"), random.Random(0)
    model = fef.shard(copy.deepcopy(whole), heap_bytes=16384, step_timeout=60)
    for _ in range(8):
        holders = [draw.sample(range(3), draw.choice([1, 1, 2, 3])) for _ in range(8)]
        order = draw.sample(range(8), 8)
        table = Placement([expert for expert in order if each in holders[expert]] for each in range(3))
        assert fef.move(model, table) == table
        assert_holds_its_share(model, whole)
        assert_same_model(model, whole, rank)
    fef.save_pretrained(model, folder)
    assert_identical(AutoModelForCausalLM.from_pretrained(folder).state_dict(), whole.state_dict())


def test_any_table_leads_to_any_other(tmp_path):
    on_ranks(3, random_tables, tmp_path)


def swap_load_and_fail_over(rank):
    with open_fabric(top_k=1, placement=Placement([[0, 1, 2], [3, 4, 5], [6, 7, 0]])) as fabric, torch.no_grad():
        # Expert e returns scale * value + bias.
        scale, bias = 2.0**fabric.local_experts, -1.0 * fabric.local_experts
        value = (fabric.local_experts + 1 - bias) / scale

        def compute(rows, banks, weights):
            return (scale * value + bias)[banks].expand_as(rows)

        layer, ids = fabric.layer(compute), torch.arange(8)[:, None]
        inputs = torch.zeros(8, 32), ids, torch.ones(8, 1)
        fef.move(fabric, Placement([[0, 6, 2], [3, 4, 5], [1, 7, 0]]), stacks=[scale, bias, value])
        assert torch.equal(layer(*inputs)[:, :1], ids + 1.0)
        value += 100 / 2.0**fabric.local_experts
        if rank == 0:
            fabric.health.mark(0, State.LOST, "injected", expert=0)
            value[0] = torch.nan
        assert torch.equal(layer(*inputs)[:, :1], ids + 101.0)


def test_a_swap_takes_biases_and_scales_along_and_a_replica_has_the_new_weights():
    on_ranks(3, swap_load_and_fail_over)


def rebalance_a_layer(rank):
    with open_fabric() as fabric, torch.no_grad():
        experts, (x, _, weights) = Experts(fabric, bias=True), tokens_for(fabric, 64)
        layer, inputs = fabric.layer(experts), (x, torch.rand(64, 4).topk(2).indices, weights)

        def rows():
            before = sum(fabric.stats().rows_per_expert)
            experts.check(layer(*inputs), inputs)
            return sum(fabric.stats().rows_per_expert) - before

        counts = [rows()]
        assert list(map(len, fef.rebalance(fabric, stacks=experts.local).experts)) == [4, 4]
        counts.append(rows())
        if rank == 0:
            fabric.health.mark(1, State.DEGRADED, "slow")
        fef.rebalance(fabric, stacks=experts.local)
        return [*counts, rows()]


@pytest.mark.quick
def test_rebalance_follows_the_load_and_the_health():
    (skewed, even, relieved), (idle, _, degraded) = on_ranks(2, rebalance_a_layer)
    assert (skewed, idle) == (256, 0)
    assert 112 <= even <= 144
    assert relieved > 2 * degraded > 0


def lose_two_in_turn(rank, replicas):
    whole = trials.new_model()
    model = fef.shard(copy.deepcopy(whole), replicas=replicas, step_timeout=60)
    for victim in 0, 1:
        until_done(fef.rebalance, model) if replicas > 1 else until_done(fef.drain, model, victim)
        if rank == victim and replicas > 1:
            kill_inside_a_layer(model)
        elif rank == victim:  # no rows come to a drained rank
            model.model.layers[1].mlp.register_forward_pre_hook(die)
        torch.testing.assert_close(*(trials.generate(each, rank, 0) for each in (model, whole)), rtol=1e-5, atol=1e-5)
    return fef.stats(model).lost_ranks


@pytest.mark.parametrize("replicas", [1, 2], ids=["drained first", "copies replaced between"])
def test_a_job_outlives_a_drained_rank_and_a_second_loss_after_a_rebalance(replicas):
    assert on_ranks(3, lose_two_in_turn, replicas, doomed=[0, 1])[2] == (0, 1)


def die_in_a_move(rank):
    whole = trials.new_model()
    model = fef.shard(copy.deepcopy(whole), replicas=2, step_timeout=60)
    before = fef.fabric_of(model).placement
    if rank == 1:
        fef.fabric_of(model).exchange.swap = die
    with pytest.raises(fef.RankLost):
        fef.drain(model, 0)
    assert fef.fabric_of(model).placement == before
    assert_holds_its_share(model, whole)
    assert fef.drain(model, 0).experts[:2] == ((), ())
    assert_same_model(model, whole, rank)


def test_a_loss_during_a_move_moves_nothing():
    on_ranks(3, die_in_a_move, doomed=[1])


def bad_moves(rank):
    model = fef.shard(trials.new_model().train(), step_timeout=60)
    optimizer = trials.optimizer_for(model)
    trials.train_step(model, optimizer, rank, 0)
    with torch.inference_mode():
        table = fef.drain(model, 0, optimizer)
    weights = weights_of(model)
    with pytest.raises(ValueError, match="Pass it as optimizer="):
        fef.restore(model.requires_grad_(False), 0)
    model.requires_grad_()
    for call, message in [
        (lambda: fef.drain(model, 1, optimizer), "last copy of expert 0 has nowhere to go"),
        (lambda: fef.drain(model, 2, optimizer), "rank is 2"),
        (lambda: fef.restore(model, 0), "Pass it as optimizer="),
        (lambda: fef.restore(model, 0, optimizer if rank else None), "Pass it as optimizer="),
        (lambda: fef.restore(model, rank, optimizer), "differ in the arguments of restore"),
        (lambda: fef.restore(model, 0, "AdamW"), "Expected a torch optimizer"),
        (lambda: fef.move(model, Placement.even(6, 2), optimizer), "Pass one with 8 on 2"),
        (lambda: fef.rebalance(fef.fabric_of(model)), "as stacks="),
    ]:
        with pytest.raises((TypeError, ValueError, fef.StepAborted), match=message):
            call()
        assert fef.fabric_of(model).placement == table
        assert_identical(weights_of(model), weights)
    loss = model(**batch_of(rank)).loss
    fef.restore(model, 0, optimizer)
    with pytest.raises((RuntimeError, ValueError), match=r"inplace operation|receipt"):
        loss.backward()


def test_a_bad_move_raises_on_all_and_changes_nothing():
    on_ranks(2, bad_moves)
