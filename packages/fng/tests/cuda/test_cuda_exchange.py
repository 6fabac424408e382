"""Exchanges with heaps on a GPU, against the one on the host. The ranks may share one card."""

import os
import signal
import time

import pytest
import torch

import emulator
import fng
from emulator import DEVICE
from exchanges import KEYS, batch, both_ways, expected_of, open_exchange, round_trip
from fng.torch import GpuExchange, StaticGpuExchange, launcher_rendezvous
from seats import run_ranks

MOST = 33
every_kind = pytest.mark.parametrize("kind", [GpuExchange, StaticGpuExchange])


def on_gpu(kind, **options):
    emulator.start()
    most = MOST if kind is StaticGpuExchange else None
    return open_exchange(launcher_rendezvous(60), max_tokens=most, kind=kind, device=DEVICE, **options)


def compare_with_the_host(rank, kind, dtype, width):
    options = {"dtype": dtype, "width": width, "per_row": 3}
    emulator.start()
    with emulator.counting_memory() as memory:
        ours, plain = on_gpu(kind, **options), open_exchange(launcher_rendezvous(60), **options)
        for step, tokens in enumerate([0, 1, 31, 32, 33, 0, 5]):
            inputs = batch(10 * step + rank, tokens if rank else MOST - tokens, **options)
            inputs[1][:] = 2 if step == 3 else inputs[1]
            results = both_ways(ours, inputs, DEVICE)
            with emulator.on_the_cpu():
                torch.testing.assert_close(results, both_ways(plain, inputs, "cpu"), rtol=0, atol=0)
        assert ours.staged_bytes == 0 and len(memory) == 1
        ours.close()
        assert not memory
    for name in "sent_per_key", "received_per_key", "sent_per_rank":
        assert getattr(ours.counters(), name) == getattr(plain.counters(), name)
    plain.close()


@pytest.mark.sanitized
@pytest.mark.quick
@every_kind
@pytest.mark.parametrize(
    ("ranks", "dtype", "width"),
    [(2, torch.float32, 77), (2, torch.bfloat16, 2056), (3, torch.float16, 1), (1, torch.float32, 8)],
)
def test_results_and_gradients_equal_the_hosts(kind, ranks, dtype, width):
    run_ranks(ranks, compare_with_the_host, kind, dtype, width)


def serve(rank, in_a_service):
    exchange = on_gpu(GpuExchange)
    with exchange.service() if in_a_service else exchange.call(serving=True):
        for step in range(2 * rank):
            x, keys, weights = batch(step, 1000 if step == 3 else 9)
            y = exchange.request(x.to(DEVICE), keys.to(DEVICE), weights.to(DEVICE), layer=rank)
            assert torch.equal(y.cpu(), x * (keys >= 0).sum(1, True) * (rank + 1))
    exchange.close()


@pytest.mark.parametrize("in_a_service", [False, True])
def test_ranks_serve_each_other_in_chunks(in_a_service):
    run_ranks(3, serve, in_a_service)


def replay(rank):
    exchange, inputs = on_gpu(StaticGpuExchange), [part.to(DEVICE) for part in batch(rank, 20 + rank)]
    round_trip(exchange, inputs)
    with emulator.capture() as graph:
        exchange.dispatch(*inputs)  # so that the regions' parity changes between replays
        y = round_trip(exchange, inputs)
    for step in range(10):
        time.sleep(0.02 * (step % 3 == rank))
        for part, new in zip(inputs, batch(10 * step + rank, 20 + rank), strict=True):
            part.copy_(new)
        graph.replay()
        assert torch.equal(y, expected_of(*inputs))
    assert torch.equal(round_trip(exchange, inputs), expected_of(*inputs))
    exchange.close()


def test_a_replayed_graph_follows_its_inputs():
    run_ranks(2, replay)


def refuse_capture(rank):
    exchange, inputs = on_gpu(GpuExchange), [part.to(DEVICE) for part in batch(rank, 3)]
    with pytest.raises(RuntimeError, match=r"Cannot capture.*max_tokens"), emulator.capture():
        exchange.dispatch(*inputs)


def test_a_capture_that_needs_the_host_says_why():
    run_ranks(1, refuse_capture)


def await_device(exchange):
    with exchange.call(serving=False, confirm=True):
        pass


def lose_a_peer_in_a_replay(rank, how):
    exchange = on_gpu(StaticGpuExchange, step_timeout=900)
    inputs = [part.to(DEVICE) for part in batch(rank, 9)]
    round_trip(exchange, inputs)
    with emulator.capture() as graph:
        y = round_trip(exchange, inputs)
    await_device(exchange)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else time.sleep(100)
    if how == "idles":  # the kernel's deadline alone, since a rank may take long to start
        plan = exchange._rounds._plan
        plan[plan == 900 * 10**9] = 10**8
    graph.replay()
    assert y.isnan().all()
    with pytest.raises(fng.FabricError) as caught:
        await_device(exchange)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize(
    ("how", "error", "text"), [("dies", fng.RankLost, "Rank 1 is lost"), ("idles", fng.StepTimeout, "for rank 1's")]
)
def test_a_kernel_stops_waiting_and_gives_no_partial_sum(how, error, text):
    kind, message = run_ranks(2, lose_a_peer_in_a_replay, how, doomed=[1])[0]
    assert kind is error and text in message


def give_bad_input(rank):
    exchange, inputs = on_gpu(StaticGpuExchange), [part.to(DEVICE) for part in batch(rank, 9)]
    x, keys, weights = inputs
    with pytest.raises(ValueError if rank else fng.StepAborted, match="max_tokens is 33"):
        exchange.dispatch(*(part.repeat(1 + 3 * rank, 1) for part in inputs))
    spoiled = keys.clone()
    spoiled[4, 0] = KEYS if rank else keys[4, 0]
    with pytest.raises(ValueError if rank else fng.StepAborted, match="id out of range"):
        round_trip(exchange, (x, spoiled, weights))
        await_device(exchange)
    assert torch.equal(round_trip(exchange, inputs), expected_of(*inputs))

    with emulator.capture() as graph:
        y = round_trip(exchange, inputs)
    keys.copy_(spoiled)
    graph.replay()
    assert y.isnan().any(1).tolist() == [rank == 1 and token == 4 for token in range(9)]
    with pytest.raises(ValueError if rank else fng.StepAborted, match="id out of range"):
        await_device(exchange)
    exchange.close()


def test_bad_input_raises_on_all_and_the_next_call_works():
    run_ranks(2, give_bad_input)


def fail_to_connect(rank, kind, function, code):
    emulator.start()
    if rank == 1:
        emulator.fail(function, code)
    with pytest.raises(fng.SetupError) as caught:
        on_gpu(kind)
    return str(caught.value)


@every_kind
@pytest.mark.parametrize(
    ("function", "code", "remedy"),
    [
        ("cuMemCreate", 2, "empty_cache"),
        ("cuMemImportFromShareableHandle", 801, "FNG_PEER_ACCESS=0"),
        ("cuInit", 100, "nvidia-smi"),
    ],
    ids=["no memory", "no peer access", "no device"],
)
def test_a_gpu_that_fails_at_the_start_raises_on_all(kind, function, code, remedy):
    assert all(remedy in message for message in run_ranks(3, fail_to_connect, kind, function, code))


def differ(rank, name):
    emulator.start()
    options = {"max_tokens": 8, "width": 5} | {name: 6 + rank}
    with pytest.raises(fng.SetupError, match=rf"differ: .*{name}=6.*; .*{name}=7"):
        open_exchange(launcher_rendezvous(60), capacity=1, kind=StaticGpuExchange, device=DEVICE, **options)


@pytest.mark.parametrize("name", ["max_tokens", "width"])
def test_static_heaps_that_would_differ_raise_on_all(name):
    run_ranks(2, differ, name)


def fail_to_launch(rank, kind):
    exchange = on_gpu(kind)
    if rank == 1:
        emulator.fail("cuLaunchKernel", 719)
    with pytest.raises(fng.FabricError, match="cuLaunchKernel failed" if rank else "Rank 1"):
        round_trip(exchange, [part.to(DEVICE) for part in batch(rank, 9)])
        await_device(exchange)


@every_kind
def test_a_gpu_that_fails_later_leaves_no_peer_waiting(kind):
    run_ranks(2, fail_to_launch, kind)
