"""`fef.service`: a rank answers at all times, and no call waits for another rank's."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import LogitsProcessorList

import fluidic_expert_fabric as fef
from faults import die
from jobs import Experts, check_every_way, on_ranks, open_fabric, tokens_for, until
from pim_hbm_bypass import State
from tiny_models import assert_generates_alike, assert_same_model, prompt_of, tiny_model


def with_a_stopped_rank(rank, transport):
    with open_fabric(transport=transport) as fabric, torch.no_grad():
        experts, (x, _, weights) = Experts(fabric), tokens_for(fabric, 1)
        layer, stopped = fabric.layer(experts), psutil.Process(fabric.exchange.gather(os.getpid())[2])
        with fef.service(fabric):
            if rank == 0:
                inputs = x, torch.tensor([[0, 4]]), weights
                # Entering is a barrier, at which rank 1 may still wait for rank 2. An answer shows that it is past it.
                experts.check(layer(*inputs), inputs)
                stopped.send_signal(signal.SIGSTOP)
                until(lambda: stopped.status() == psutil.STATUS_STOPPED)
                end = time.monotonic() + 1
                while time.monotonic() < end:
                    experts.check(layer(*inputs), inputs)
                stopped.send_signal(signal.SIGCONT)
                inputs = x, torch.tensor([[7, 4]]), weights
                experts.check(layer(*inputs), inputs)
        return fabric.stats().lost_ranks


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_layer_needs_only_the_ranks_that_hold_its_experts(transport):
    assert on_ranks(3, with_a_stopped_rank, transport) == [()] * 3


def short_beside_long(rank, folder):
    model, whole = fef.shard(tiny_model(num_hidden_layers=1), step_timeout=60), tiny_model(num_hidden_layers=1)

    def halfway(tokens, scores):
        if tokens.shape[1] == 200:
            (folder / "halfway").touch()
        if tokens.shape[1] == 400:
            until((folder / "returned").exists)
        return scores

    with fef.service(model):
        if rank == 0:
            processors = LogitsProcessorList([halfway])
            assert_generates_alike(model, whole, 0, max_new_tokens=400, logits_processor=processors)
        if rank == 1:
            until((folder / "halfway").exists)
            assert_generates_alike(model, whole, 1, max_new_tokens=2)
            (folder / "returned").touch()


def test_a_short_call_returns_while_a_long_one_goes_on(tmp_path):
    on_ranks(3, short_beside_long, tmp_path)


def from_threads(rank, family, options, victim):
    model, whole = fef.shard(tiny_model(family), step_timeout=60, **options), tiny_model(family)
    with fef.service(model), ThreadPoolExecutor(3) as pool:
        if rank == victim:
            threading.Timer(0.1, die).start()
            threading.Event().wait()
        list(pool.map(lambda seed: assert_generates_alike(model, whole, seed), range(9 - 3 * rank)))
    if victim is None:
        assert_same_model(model, whole, rank)
    return fef.stats(model).lost_ranks


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "options", "victim"),
    [
        ("gpt_oss", {"heap_bytes": 16384}, None),
        ("llama4_text", {"transport": "tcp"}, None),
        ("mixtral", {"replicas": 2}, 1),
        ("mixtral", {"transport": "nixl"}, None),
    ],
    ids=["native, in chunks", "in Python, over TCP", "through a kill", "over NIXL"],
)
def test_any_thread_may_call(family, options, victim):
    doomed = [] if victim is None else [victim]
    assert on_ranks(3, from_threads, family, options, victim, doomed=doomed)[0] == tuple(doomed)


def idle(rank, transport, folder):
    open_fabric().close()  # so that a slow start does not count against the short deadline
    with open_fabric(step_timeout=1, transport=transport) as fabric, torch.no_grad():
        experts, inputs = Experts(fabric), tokens_for(fabric)
        layer = fabric.layer(experts)
        with fef.service(fabric):
            before = time.process_time()
            time.sleep(3)
            share = (time.process_time() - before) / 3
            if rank == 0:
                experts.check(layer(*inputs), inputs)
                (folder / "answered").touch()
            until((folder / "answered").exists)
        return share


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_an_idle_service_sleeps_and_answers_after_three_timeouts(transport, tmp_path):
    # It tells sleeping from spinning. `fluidic bench` has the bar.
    assert max(on_ranks(2, idle, transport, tmp_path)) < 0.2


def python_calls_of_a_worker(rank, family, options):
    model, calls = fef.shard(tiny_model(family), **options), []
    layer = fef.fabric_of(model).exchange.directory
    refusal, layer.refusal = layer.refusal, lambda banks: calls.append(banks) or refusal(banks)
    if rank == 0:
        model.generate(prompt_of(0), max_new_tokens=3)
    fef.serve(model)
    assert sum(fef.stats(model).rows_per_expert) > 0
    return len(calls) > 0


@pytest.mark.parametrize(
    ("family", "options", "in_python"),
    [("mixtral", {}, False), ("gpt_oss", {"quantize": "int8"}, False), ("llama4_text", {}, True)],
)
def test_a_plain_layer_is_answered_with_no_python(family, options, in_python):
    assert on_ranks(2, python_calls_of_a_worker, family, options) == [in_python] * 2


def repeat(rank):
    model = fef.shard(tiny_model(hidden_size=64, intermediate_size=256, initializer_range=0.1))
    with torch.no_grad():
        results = [model(prompt_of(rank)).logits for _ in range(20)]
        for turn in range(3):  # one at a time, so that no two ranks' rows share a call
            results += [model(prompt_of(rank)).logits for _ in range(rank == turn)]
            fef.serve(model)
    assert all(torch.equal(each, results[0]) for each in results)


def test_outside_a_service_no_bit_depends_on_what_the_other_ranks_do():
    on_ranks(3, repeat)


def change_the_experts(rank):
    model, whole = fef.shard(tiny_model()), tiny_model()
    fabric = fef.fabric_of(model)

    def double(each):
        experts = each.model.layers[1].mlp.experts
        experts.down_proj.data = experts.down_proj.data * 2

    with torch.no_grad():
        for _ in range(2):
            double(model), double(whole)
            assert_generates_alike(model, whole, rank)
        # Inside a call, only a rank's own rows are sure to see a change.
        experts, x = model.model.layers[1].mlp.experts, torch.randn(3, 32)
        inputs = x, fabric.local_experts[:2].expand(3, 2).contiguous(), torch.ones(3, 2)
        with fabric.serving():
            before = experts(*inputs)
            double(model)
            torch.testing.assert_close(experts(*inputs), 2 * before)


def test_a_prepared_layer_follows_its_weights():
    on_ranks(2, change_the_experts)


def mark_a_bank(rank, folder):
    model, whole = fef.shard(tiny_model(), replicas=2, step_timeout=60), tiny_model()
    fabric = fef.fabric_of(model)
    with fef.service(model):
        if rank == 1:
            for bank, expert in enumerate(fabric.local_experts.tolist()):
                fabric.health.mark(1, State.LOST, "a test", expert)
                model.model.layers[0].mlp.experts.down_proj.data[bank] = torch.nan
            (folder / "marked").touch()
        until((folder / "marked").exists)
        assert_generates_alike(model, whole, rank)


def test_a_bank_that_is_marked_inside_a_service_answers_no_more(tmp_path):
    on_ranks(3, mark_a_bank, tmp_path)


def misuse(rank):
    with open_fabric() as fabric:
        inputs, layer = tokens_for(fabric), fabric.layer(Experts(fabric))
        with fef.service(fabric):
            with pytest.raises(fef.FabricError, match=r"cannot be made inside a service.*no_grad"):
                layer(*inputs)
            with pytest.raises(fef.FabricError, match="inside a service"):
                fef.serve(fabric)
            with pytest.raises(fef.FabricError, match="in a service already"), fef.service(fabric):
                pass
        with pytest.raises(fef.FabricError, match="inside another call"), fabric.serving(), fef.service(fabric):
            pass
        with pytest.raises(ZeroDivisionError), fef.service(fabric):
            1 / 0  # noqa: B018
        check_every_way(fabric, inputs)
        with fef.service(fabric):
            fabric.close()
    with open_fabric(max_tokens=4) as fabric, pytest.raises(ValueError, match="Leave max_tokens out"):
        fef.service(fabric)


def test_misuse_and_errors_leave_the_fabric_usable():
    on_ranks(2, misuse)


def fail_on_the_thread(rank):
    fabric = open_fabric()
    layer = fabric.layer(lambda rows, *_: rows * (1 / (1 - rank)))
    with (
        pytest.raises(fef.RankLost, match=r"left the job.*by zero"),
        fef.service(fabric),
        torch.no_grad(),
    ):
        if rank == 0:
            layer(*tokens_for(fabric))
        until(lambda: fabric.exchange.grid.ended)


def test_an_error_on_the_services_thread_reaches_both_ranks():
    on_ranks(2, fail_on_the_thread)


def work_until_alone(rank, ending):
    model, serves = fef.shard(tiny_model(), replicas=2), 0
    if rank == 0:
        for _ in range(2):
            model.generate(prompt_of(0), max_new_tokens=2)
            assert fef.serve(model)
        return die() if ending == "dies" else fef.close(model)
    while fef.serve(model):
        serves += 1
    before = time.monotonic(), time.process_time()
    for _ in range(10):  # as a loop does that does not look
        assert not fef.serve(model)
    share = (time.process_time() - before[1]) / (time.monotonic() - before[0])
    fef.close(model)
    return serves, share < 0.5


@pytest.mark.parametrize(("ranks", "ending"), [(2, "dies"), (3, "dies"), (3, "closes")])
def test_a_worker_can_tell_that_nobody_is_left_and_sleeps_if_it_does_not_ask(ranks, ending):
    for serves, sleeps in on_ranks(ranks, work_until_alone, ending, doomed=[0] * (ending == "dies"))[1:]:
        # Rank 0 may be gone before a worker has left its second serve.
        assert serves in ((1, 2) if ranks == 2 else (2,)) and sleeps


def sleep_through_a_call(rank):
    with open_fabric() as fabric:
        pids = fabric.exchange.gather(os.getpid())
        fabric.serve()
        if rank == 0:
            worker = psutil.Process(pids[1])
            time.sleep(0.5)  # so that it has most likely voted, and the call needs nothing more of it
            worker.suspend()
            threading.Timer(1, worker.resume).start()
            with fabric.serving():
                pass
            return None
        return fabric.serve(), fabric.serve()


def test_a_worker_knows_of_a_call_that_sent_it_no_rows():
    assert on_ranks(3, sleep_through_a_call) == [None, (True, False), (True, False)]


def uneven_calls(rank):
    open_fabric().close()  # so that a slow start does not count against the short deadline
    with open_fabric(step_timeout=1, replicas=2) as fabric, torch.no_grad():
        experts, inputs = Experts(fabric), tokens_for(fabric)
        layer, end = fabric.layer(experts), time.monotonic() + 2
        with fabric.serving():  # all rows stay on their rank, so rank 1 gets none while it waits
            while rank == 0 and time.monotonic() < end:
                layer(*inputs)
        if rank == 0:
            experts.check(layer(*inputs), inputs)
        with fef.service(fabric):
            time.sleep(1.5 * rank)
        return fabric.stats().lost_ranks


def test_no_deadline_ends_a_wait_for_a_busy_rank_or_a_call_before_a_service():
    assert on_ranks(2, uneven_calls) == [(), ()]


def repair_as_a_worker(rank):
    model, whole = fef.shard(tiny_model(), replicas=2, step_timeout=60), tiny_model()
    fabric = fef.fabric_of(model)
    fef.seal(model)
    if rank == 1:
        model.model.layers[0].mlp.experts.down_proj.data[0] = 0
        fabric.health.mark(1, State.LOST, "a test", int(fabric.local_experts[0]))
        fef.serve(model)
    else:
        with fef.service(model):
            assert_generates_alike(model, whole, rank)
    assert not fabric.health.faults
    assert_same_model(model, whole, rank)


def test_a_worker_repairs_its_bank_from_a_rank_that_enters_a_service():
    on_ranks(2, repair_as_a_worker)
