"""GPUDirect RDMA, between emulated GPUs through a mock card. The tests marked rdma run its writes on real verbs."""

import logging.handlers
import os
import time
from contextlib import suppress

import pytest
import torch

import emulator
import fng
from emulator import DEVICE, card
from exchanges import batch, both_ways, expected_of, open_exchange, owned, round_trip
from fng.cuda import _driver, _gpudirect_probe
from fng.torch import GpuExchange, launcher_rendezvous
from fng.transports import verbs
from seats import run_ranks
from sysfs import Machine

pytestmark = card.needs_emulator


def on_host(host, **options):
    return open_exchange(launcher_rendezvous(60), kind=GpuExchange, device=DEVICE, host=str(host), **options)


def machine_with(folder, distance):
    """mock0 lies at this distance from the GPU."""
    machine = Machine(folder)
    bridge = machine.host_bridge()
    switch = machine.switch(bridge)
    if distance != "unknown":
        machine.gpu(switch, card.GPU)
    others = {"NODE": machine.host_bridge(), "SYS": machine.host_bridge(node=1)}
    machine.card({"PXB": machine.switch(switch), "PHB": bridge, **others}.get(distance, switch), "mock0")
    return machine


def prepare(setting=None, layout=None, no_card=False, patience=None, **switches):
    """Returns the list that gets the warnings. `layout` is what `machine_with` takes."""
    card.plug_in(layout and machine_with(*layout), **switches)
    if setting is not None:
        os.environ["FNG_GPUDIRECT"] = setting
    if no_card:
        verbs.find_ports = list
    if patience:
        _gpudirect_probe.GRACE = patience
    logging.getLogger("fng").addHandler(handler := logging.handlers.BufferingHandler(100))
    return handler.buffer


def compare_with_the_host(rank, hosts, by_rank, dtype=torch.float32, width=8):
    warnings, options = prepare(**by_rank.get(rank, {})), {"dtype": dtype, "width": width, "per_row": 3}
    ours, plain = on_host(hosts[rank], **options), open_exchange(launcher_rendezvous(60), **options)
    for step, tokens in enumerate([0, 1, 13]):
        inputs = batch(10 * step + rank, tokens if rank else 13 - tokens, **options)
        results = both_ways(ours, inputs, DEVICE)
        with emulator.on_the_cpu():
            torch.testing.assert_close(results, both_ways(plain, inputs, "cpu"), rtol=0, atol=0)
    plain.close()
    # No queue pair of a probe is left, and a heap that no peer writes to is not registered.
    assert card.variable("open_queues").value == (len(hosts) - hosts.count(hosts[rank])) * bool(ours.grid.rdma)
    assert card.variable("gpu_regions").value == bool(ours.gpudirect_ranks)
    ours.close()
    # The probe is 8 bytes from each peer.
    assert (card.variable("bytes_into_gpu").value > 8 * len(hosts)) == bool(ours.gpudirect_ranks)
    return ours.gpudirect_ranks, ours.staged_bytes > 0, " ".join(record.getMessage() for record in warnings)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("switches", "dtype", "width"),
    [
        ({"has_peermem": 0}, torch.float32, 8),
        ({"offers_dma_buf": 0}, torch.float16, 1),
        ({"takes_dma_buf": 0, "largest_write": 3000}, torch.bfloat16, 2056),
    ],
    ids=["dma-buf", "nvidia-peermem", "nvidia-peermem after a refusal, and split writes"],
)
def test_results_and_gradients_equal_the_hosts_and_nothing_is_staged(switches, dtype, width):
    results = run_ranks(3, compare_with_the_host, "aab", dict.fromkeys(range(3), switches), dtype, width)
    assert results == [((2,), False, ""), ((2,), False, ""), ((0, 1), False, "")]


@pytest.mark.parametrize(
    ("cause", "warning"),
    [
        ({"setting": "0"}, ""),
        ({"offers_rdma": 0}, ""),
        ({"no_card": True}, ""),
        ({"takes_dma_buf": 0, "has_peermem": 0}, "not supported. By its address: Cannot register memory: Bad address"),
        ({"layout": "PHB"}, "GPU 0 and mock0 are joined only by a PCIe host bridge. By default they must share"),
    ],
    ids=["turned off", "not this GPU", "no card, so tcp", "refused", "across a host bridge"],
)
def test_only_the_pairs_of_a_rank_without_it_are_staged(cause, warning, tmp_path):
    if "layout" in cause:
        cause = {"layout": (tmp_path, cause["layout"])}
    # With this width, the heap of rank 1 and its outbox take one page more than that of rank 0, which maps it.
    results = run_ranks(3, compare_with_the_host, "aab", {0: cause}, torch.float32, 28000)
    assert [result[:2] for result in results] == [((), True), ((2,), False), ((1,), True)]
    assert warning in results[0][2] and [bool(result[2]) for result in results] == [bool(warning), False, False]


FAILED_PROBES = {
    "loses_gpu_writes": "from rank 2's GPU did not reach rank 0's",
    "ignores_reads": "from rank 0's GPU did not reach rank 2's",
    # These three put one queue pair, or both, in the error state.
    "cannot_fetch": "from rank 0's GPU to rank 2's failed: an RDMA write to it failed (local protection error)",
    "refuses_gpu_writes": "from rank 2's GPU to rank 0's failed: an RDMA write to it failed (remote access error)",
    "stalls_on_gpu": "from rank 0's GPU to rank 2's failed: there was no answer within 3 s",
    "most_queues": "from rank 0's GPU to rank 2's failed: cannot make a queue pair",
}


@pytest.mark.parametrize(("switch", "reason"), FAILED_PROBES.items(), ids=FAILED_PROBES)
def test_a_pair_whose_probe_fails_says_so_at_both_ends_and_goes_on_staged(switch, reason):
    patience = 3 if switch == "stalls_on_gpu" else None
    results = run_ranks(3, compare_with_the_host, "aab", {0: {switch: 1, "patience": patience}})
    assert [result[:2] for result in results] == [((), True), ((2,), False), ((1,), True)]
    first, second, third = (result[2] for result in results)
    assert first.startswith("Rank 0's rows for rank 2 go through host memory. A first write") and not second
    assert third.startswith("Rank 2's rows for rank 0 go through host memory. A first write")
    assert reason in first and "PCIe ACS" in first and first.partition(".")[2] == third.partition(".")[2]


def connect(rank, by_rank):
    prepare(**by_rank.get(rank, {}))
    try:
        exchange = on_host(rank)
    except fng.SetupError as error:
        assert card.variable("gpu_regions").value == 0
        return str(error)
    exchange.close()
    return exchange.gpudirect_ranks


@pytest.mark.parametrize(
    ("distance", "setting", "used"),
    [("PXB", None, True), ("NODE", None, False), ("unknown", None, False), ("SYS", "1", True), ("unknown", "1", True)],
)
def test_only_a_card_that_shares_a_switch_or_is_insisted_on_is_used(distance, setting, used, tmp_path):
    results = run_ranks(2, connect, {0: {"layout": (tmp_path, distance), "setting": setting}})
    assert results == [(1,) * used, (0,) * used]


@pytest.mark.parametrize(
    ("by_rank", "text"),
    [
        ({1: {"setting": "yes"}}, "FNG_GPUDIRECT is 'yes'. Set it to 0"),
        ({1: {"setting": "1", "offers_rdma": 0}}, "Rank 1 cannot use GPUDirect RDMA. GPU 0 does not offer it."),
        ({1: {"setting": "1", "takes_dma_buf": 0, "has_peermem": 0}}, "load nvidia-peermem"),
        ({1: {"setting": "1"}, 2: {"setting": "0"}}, "rank 2 has not registered its GPU's heap"),
        ({1: {"setting": "1", "no_card": True}}, "rank 0 is reached by tcp"),
        ({1: {"setting": "1", "loses_gpu_writes": 1}}, "from rank 0's GPU did not reach rank 1's. Check that PCIe ACS"),
        ({1: {"cannot_fetch": 1}, 2: {"setting": "1"}}, "reach the GPUs. FNG_GPUDIRECT is 1: unset it"),
    ],
    ids=str,
)
def test_a_fault_at_the_start_raises_on_all_and_leaves_nothing_registered(by_rank, text):
    for message in run_ranks(3, connect, by_rank):
        assert text in message


def make_no_heap(rank, code):
    prepare()
    emulator.fail("cuMemCreate", code)
    with pytest.raises(fng.SetupError, match="FNG_GPUDIRECT=0"):
        on_host(rank)


@pytest.mark.parametrize("code", [2, 801], ids=["no memory", "not supported"])
def test_a_heap_that_cannot_be_made_for_it_names_the_switch(code):
    run_ranks(2, make_no_heap, code)


def wrong_rounds(rank, switches):
    """Rank 0's card has the `switches`. Rank 1's answers at once, so rank 0 is soon a round ahead of its own card."""
    prepare(fetch_microseconds=0)
    exchange, wrong = on_host(rank, capacity=20), 0
    for name, value in switches.items() if rank == 0 else ():
        card.variable(name).value = value
    for step in range(5):
        inputs = batch(2 * step + rank, 20)
        wrong += not torch.equal(round_trip(exchange, inputs), expected_of(*inputs))
    exchange.close()
    return wrong


def test_rows_stay_in_the_outbox_until_a_slow_card_has_them():
    assert run_ranks(2, wrong_rounds, {"fetch_microseconds": 50_000}) == [0, 0]


@pytest.mark.parametrize("switch", ["ignores_reads", "ignores_fences"])
def test_the_mock_shows_that_the_read_and_the_fence_are_needed(switch):
    assert any(run_ranks(2, wrong_rounds, {switch: 1, "fetch_microseconds": 50_000}))


def break_with_rows_in_flight(rank, how):
    """Returns whether rank 1 got the right rows in the first round, or None if it got none."""
    prepare(fetch_microseconds=0)
    exchange, sent = on_host(rank, capacity=20), [batch(seed, 20) for seed in range(3)]
    exchange.serve()
    with suppress(fng.RankLost):
        if rank == 1:
            received, _ = exchange.dispatch(*sent[1])
            return torch.equal(received.rows, torch.cat([x[owned(keys, 1, 2).any(1)] for x, keys, _ in sent[:2]]))
        card.variable("fetch_microseconds").value = 500_000
        exchange.dispatch(*sent[0])
        if how == "cut":
            exchange.grid.cut(1)
        else:
            card.variable("refuses_posts").value = 1
        exchange.dispatch(*sent[2])
    time.sleep(0.6 * (rank == 0))  # in which the card would send


@pytest.mark.parametrize(("how", "outcomes"), [("cut", [True]), ("refusal", [True, None])])
def test_a_link_that_breaks_delivers_no_rows_of_a_later_round(how, outcomes):
    assert run_ranks(2, break_with_rows_in_flight, how)[1] in outcomes


def free(rank, how):
    prepare()
    exchange, registered = on_host(rank), []
    unmap = _driver.functions()["cuMemUnmap"]

    def spy(*arguments):
        registered.append(card.variable("gpu_regions").value)
        return unmap(*arguments)

    _driver.functions()["cuMemUnmap"] = spy
    assert card.variable("gpu_regions").value == 1
    native = exchange.grid.native  # as an error's frames would hold it
    with suppress(fng.RankLost):  # the peer may be ahead, and have left
        exchange.serve()
    if how == "dropped":
        del exchange
    else:
        exchange.close(RuntimeError() if how == "failed" else None)
    return registered, bool(native)


@pytest.mark.parametrize("how", ["closed", "failed", "dropped"])
def test_the_card_lets_go_of_the_heap_before_it_is_freed(how):
    assert run_ranks(2, free, how) == [([0], True)] * 2
