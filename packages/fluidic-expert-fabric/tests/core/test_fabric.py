"""Routing and rounds on real processes, against one process that holds every expert."""

import copy
import ctypes
import os
import random
import signal
import time

import numpy as np
import pytest
import torch

import fluidic_expert_fabric as fef
import fng
from faults import serve_before_the_end
from jobs import Experts, check_every_way, loss_of, on_ranks, open_fabric, tokens_for, with_gradients
from pim_hbm_bypass import Placement
from pim_moe_core.torch import reference


def unused_slots(rank):
    with open_fabric() as fabric:
        count = 3 * (rank == 0)
        ids = torch.tensor([[0, -1], [-1, -1], [7, 3]])[:count]
        y, batch = check_every_way(fabric, (tokens_for(fabric, count)[0], ids, torch.full((count, 2), 0.5)))
        assert not y[1:2].any()
        return batch.banks.tolist(), batch.weights.tolist(), fabric.stats()


@pytest.mark.quick
def test_unused_slots_reach_no_expert():
    (banks_0, weights_0, stats_0), (banks_1, weights_1, stats_1) = on_ranks(2, unused_slots)
    assert (banks_0, weights_0) == ([[0, -1], [-1, 3]], [[0.5, 0], [0, 0.5]])
    assert (banks_1, weights_1) == ([[3, -1]], [[0.5, 0]])
    # One row in each of the three ways.
    assert stats_0.rows_per_expert == [3, 0, 0, 3, 0, 0, 0, 0]
    assert stats_1.rows_per_expert == [0, 0, 0, 0, 0, 0, 0, 3]
    assert stats_0.routed_per_expert == [3, 0, 0, 3, 0, 0, 0, 3]
    assert (stats_0.local_share, stats_0.same_host_share, stats_0.remote_share) == (2 / 3, 1 / 3, 0)
    assert stats_0.lost_ranks == ()


def send_one_row(rank):
    with open_fabric() as fabric:
        x, ids, weights = with_gradients(tokens_for(fabric, 1 - rank))
        batch = fabric.dispatch(x, ids * 0 + 7, weights)
        y = fabric.combine(batch.rows, batch)
        forward = fabric.stats().bytes_sent
        y.sum().backward()
        return forward, fabric.stats().bytes_sent - forward


def test_a_token_travels_once_to_a_rank_and_its_gradient_needs_no_ids():
    assert on_ranks(2, send_one_row) == [(32 * 4 + 2 * 12, 32 * 4), (32 * 4, 32 * 4 + 2 * 4)]


BAD_INPUTS = [
    (lambda x, ids, w: (x, ids * 0 + 8, w), ValueError, "id 8. Use ids from 0 to 7"),
    (lambda x, ids, w: (x, ids * 0 - 2, w), ValueError, "id -2. Use ids from 0 to 7"),
    (lambda x, ids, w: (x[:, :31], ids, w), ValueError, r"shape \[16, 31\]. Pass a tensor of shape \[T, 32\]"),
    (lambda x, ids, w: (x, ids[:, :1], w), ValueError, "expert_ids has the shape"),
    (lambda x, ids, w: (x, ids, w[:3]), ValueError, "weights has the shape"),
    (lambda x, ids, w: (x.half(), ids, w), TypeError, "x is torch.float16, but must be torch.float32"),
    (lambda x, ids, w: (x, ids.float(), w), TypeError, "Pass integers"),
    (lambda x, ids, w: (None, ids, w), TypeError, "x is a NoneType"),
]


def bad_input_on_rank_1(rank):
    with open_fabric() as fabric:
        experts, good = Experts(fabric), tokens_for(fabric)
        layer = fabric.layer(experts)
        for spoil, error, message in BAD_INPUTS:
            inputs = spoil(*good) if rank == 1 else good
            for in_step in (fabric.dispatch, layer):
                with pytest.raises(error if rank == 1 else fef.StepAborted, match=message):
                    in_step(*inputs)
            with torch.no_grad():
                if rank == 1:
                    with pytest.raises(error, match=message):
                        layer(*inputs)
                else:  # a served call is not even disturbed
                    experts.check(layer(*inputs), inputs)
        for spoil in (lambda rows: rows[1:], lambda rows: rows.double()):
            batch = fabric.dispatch(*good)
            with pytest.raises((ValueError, TypeError) if rank == 1 else fef.StepAborted, match="The experts' result"):
                fabric.combine(spoil(batch.rows) if rank == 1 else batch.rows, batch)
        check_every_way(fabric, good)


@pytest.mark.quick
def test_bad_input_is_named_leaves_no_peer_waiting_and_the_job_goes_on():
    on_ranks(3, bad_input_on_rank_1)


def hot_experts(rank, capacity):
    with open_fabric(num_experts=16, heap_bytes=fng.RowFormat(32, 2, "float32").heap_bytes(4, capacity)) as fabric:
        x, _, weights = tokens_for(fabric, 64)
        _, batch = check_every_way(fabric, (x, torch.tensor([0, 1]).expand(64, 2), weights))
        return batch.banks.flatten().bincount().tolist(), sum(fabric.stats().rows_per_expert)


@pytest.mark.quick
@pytest.mark.parametrize("capacity", [64, 5, 1])
def test_hot_experts_get_every_row_however_small_the_heap(capacity):
    assert on_ranks(4, hot_experts, capacity) == [([256, 256], 3 * 512)] + [([], 0)] * 3


def uneven_tokens(rank):
    with open_fabric() as fabric:
        y, batch = check_every_way(fabric, tokens_for(fabric, (5, 0, 7)[rank]))
        assert len(batch.rows) > 0
        return y.shape, check_every_way(fabric, tokens_for(fabric, 0))[0].shape


def test_ranks_without_tokens():
    assert on_ranks(3, uneven_tokens) == [((count, 32), (0, 32)) for count in (5, 0, 7)]


def placed(rank, experts, table):
    with open_fabric(num_experts=experts, placement=table and Placement(table)) as fabric:
        check_every_way(fabric, tokens_for(fabric))
        return fabric.local_experts.tolist()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("experts", "table", "expected"),
    [
        (10, None, [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]),
        (2, None, [[0], [1], []]),
        (5, [[4, 0], [], [2, 3, 1]], [[4, 0], [], [2, 3, 1]]),
        (8, None, [list(range(8))]),
    ],
)
def test_any_number_of_experts_on_any_number_of_ranks(experts, table, expected):
    assert on_ranks(len(expected), placed, experts, table) == expected


def half_precision(rank, dtype, tolerance):
    with open_fabric(dtype=dtype) as fabric:
        inputs = tokens_for(fabric)
        first, batch = check_every_way(fabric, inputs, tolerance)
        assert torch.equal(first, check_every_way(fabric, inputs, tolerance)[0])
        wide = batch.rows * batch.weights.sum(1, keepdim=True)
        assert torch.equal(fabric.combine(wide, batch), fabric.combine(wide.to(dtype), batch))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-6), (torch.float16, 2**-9)], ids=str)
def test_half_precision_repeats_bit_for_bit(dtype, tolerance):
    on_ranks(3, half_precision, dtype, tolerance)


def differ(rank, name, values):
    open_fabric().close()  # so that the clock starts when both ranks are there
    start = time.monotonic()
    with pytest.raises(fef.SetupError) as caught:
        open_fabric(**{name: values[rank]})
    assert time.monotonic() - start < 5
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "values", "shown"),
    [
        ("num_experts", (8, 16), ("8", "16")),
        ("hidden", (32, 64), ("32", "64")),
        ("top_k", (2, 3), ("2", "3")),
        ("max_tokens", (None, 4), ("None", "4")),
        ("dtype", (torch.float32, torch.bfloat16), ("'torch.float32'", "'torch.bfloat16'")),
        (
            "placement",
            (None, Placement([[0, 2, 4, 6], [1, 3, 5, 7]])),
            ("[0, 0, 0, 0, 1, 1, 1, 1]", "[0, 1, 0, 1, 0, 1, 0, 1]"),
        ),
    ],
)
def test_a_different_setting_raises_on_both_with_both_values(name, values, shown):
    for message in on_ranks(2, differ, name, values):
        assert f"differ in {name}" in message
        assert f"rank 0 has {shown[0]} and rank 1 has {shown[1]}" in message


def bad_setting_on_rank_1(rank):
    for setting, error in [
        ({"hidden": 0}, ValueError),
        ({"top_k": 2.5}, TypeError),
        ({"dtype": torch.int8}, TypeError),
        ({"transport": "pigeon"}, ValueError),
        ({"heap_bytes": 100}, ValueError),
        ({"step_timeout": -1}, ValueError),
        ({"placement": Placement.even(8, 3)}, ValueError),
    ]:
        with pytest.raises(error if rank else fef.SetupError, match=next(iter(setting))):
            open_fabric(**(setting if rank else {}))


def test_a_bad_setting_on_one_rank_raises_on_all():
    on_ranks(2, bad_setting_on_rank_1)


def slow_reader(rank):
    with open_fabric(heap_bytes=fng.RowFormat(32, 2, "float32").heap_bytes(3, 12)) as fabric:
        if rank == 2:  # between a header's arrival and the reading of its rows
            receive, delays = fabric.exchange._receive, random.Random(0)
            fabric.exchange._receive = lambda *args: time.sleep(delays.random() / 200) or receive(*args)
        experts = [Experts(fabric, seed) for seed in range(4)]
        kept, history = [], []
        for step in range(200):
            layers, results = [with_gradients(tokens_for(fabric, seed=4 * step + index)) for index in range(4)], []
            for each, inputs in zip(experts, layers, strict=True):
                batch = fabric.dispatch(*inputs)
                results.append(y := fabric.combine(each(batch.rows, batch.banks, batch.weights), batch))
                kept += [(part.detach(), part.detach().clone()) for part in (y, batch.rows, batch.banks, batch.weights)]
            sum(loss_of(y, rank) for y in results).backward()
            for each, (x, ids, weights), y in zip(experts, layers, results, strict=True):
                parts = x, ids, weights, y, x.grad, weights.grad, *(stack.grad for stack in each.local)
                history.append([part.detach().numpy() for part in parts])
                for stack in each.local:
                    stack.grad = None
        assert all(torch.equal(*pair) for pair in kept)
        return [each.whole for each in experts], history


def test_four_layers_share_a_heap_and_earlier_results_never_change():
    (layers, *_), histories = zip(*on_ranks(3, slow_reader), strict=True)
    # One reference for all ranks, in place of one on each.
    for call, by_rank in enumerate(zip(*histories, strict=True)):
        x, ids, weights, y, *gradients = (torch.from_numpy(np.concatenate(each)) for each in zip(*by_rank, strict=True))
        x, weights, *stacks = leaves = [each.double().requires_grad_() for each in (x, weights, *layers[call % 4])]
        expected = reference.moe(x, ids, weights, *stacks)
        torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=1e-5)
        sum(loss_of(part, rank) for rank, part in enumerate(expected.chunk(3))).backward()
        for gradient, leaf in zip(gradients, leaves, strict=True):
            for ours, theirs in zip(gradient.chunk(3), leaf.grad.chunk(3), strict=True):  # a rank's tokens or experts
                assert (ours - theirs).abs().max() <= 1e-5 * max(1, theirs.abs().max()), call


def compile_slowly(rank):
    with open_fabric(peer_timeout=1, step_timeout=20) as fabric:
        if rank == 1:
            ctypes.PyDLL(None).sleep(5)  # holds the GIL, as a compiler may
        check_every_way(fabric, tokens_for(fabric))
        return fabric.stats().lost_ranks


def test_a_slow_rank_is_not_lost():
    assert on_ranks(2, compile_slowly) == [(), ()]


def static_rows(rank):
    with open_fabric(max_tokens=16) as fabric:
        inputs = tokens_for(fabric, (5, 11)[rank])
        _, batch = check_every_way(fabric, inputs)
        spare = (batch.banks == -1).all(1)
        assert batch.rows.shape == (32, 32)
        assert spare.sum() >= 16
        assert not batch.rows[spare].any()
        with pytest.raises(ValueError if rank else fef.StepAborted, match="17 tokens, but max_tokens is 16"):
            fabric.dispatch(*tokens_for(fabric, 16 + rank))
        check_every_way(fabric, inputs)


def test_max_tokens_gives_a_static_row_count():
    on_ranks(2, static_rows)


def different_layers(rank):
    with open_fabric() as fabric, torch.no_grad():
        experts = [Experts(fabric, seed) for seed in range(3)]
        layers = [fabric.layer(each) for each in experts]
        with fabric.serving():
            for index in [(0, 1, 2, 0), (2,), ()][rank]:
                inputs = tokens_for(fabric, seed=index)
                experts[index].check(layers[index](*inputs), inputs)
        for _ in range(2 * rank):
            layers[1](*tokens_for(fabric))
        fef.serve(fabric)
        # Training mode moves in step even without gradients.
        with pytest.raises(fef.OutOfStep, match="runs layer"):
            layers[rank].train()(*tokens_for(fabric))


def test_serving_ranks_may_be_at_different_layers():
    on_ranks(3, different_layers)


def lose_a_rank(rank, victim, how, serving):
    with open_fabric(peer_timeout=2) as fabric, torch.set_grad_enabled(not serving):
        experts = Experts(fabric)
        layer = fabric.layer(lambda *batch: os.kill(os.getpid(), how) if rank == victim else experts(*batch))
        serve_before_the_end(fabric)
        for _ in range(2):  # a lost rank stays lost
            with pytest.raises(fef.RankLost, match=f"Rank {victim} is lost.*Experts with no copy left") as caught:
                layer(*tokens_for(fabric))
        return caught.value.ranks, caught.value.experts, fabric.stats().lost_ranks


@pytest.mark.parametrize(
    ("victim", "how", "serving", "experts"),
    [(0, signal.SIGKILL, True, (0, 1, 2)), (2, signal.SIGKILL, False, (6, 7)), (0, signal.SIGSTOP, False, (0, 1, 2))],
)
def test_every_survivor_raises_rank_lost(victim, how, serving, experts):
    results = on_ranks(3, lose_a_rank, victim, how, serving, doomed=[victim])
    del results[victim]
    assert results == [((victim,), experts, (victim,))] * 2


def test_misuse_is_refused():
    with open_fabric() as fabric, open_fabric() as other:
        inputs = tokens_for(fabric)
        batch = other.dispatch(*inputs)
        with pytest.raises(TypeError, match="this fabric's dispatch"):
            fabric.combine(batch.rows, batch)
        with pytest.raises(fef.FabricError, match="cannot be part of a serving call"), fabric.serving():
            fabric.dispatch(*inputs)
        with pytest.raises(fef.FabricError, match="inside another call"), fabric.serving():
            fabric.serve()
        with pytest.raises(fef.FabricError, match="function called the fabric"), torch.no_grad():
            other.layer(lambda *batch: other.dispatch(*batch))(*inputs)
    with pytest.raises(fef.FabricError, match="closed"):
        fabric.dispatch(*inputs)
    fabric.close()


def test_neither_a_fabric_nor_its_layer_can_be_copied():
    with open_fabric() as fabric:
        for each in fabric, fabric.layer(abs):
            with pytest.raises(TypeError, match="cannot be copied or pickled"):
                copy.deepcopy(each)
