"""Connecting: what goes wrong there is said on every rank."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

import fng
from fng.local import store_variable
from fng.torch import launcher_rendezvous
from seats import connect, on_threads, run_ranks


def error_of_connecting(**options):
    with pytest.raises(fng.SetupError) as caught:
        connect(**options)
    return str(caught.value)


def meet_at_the_port():
    """As under a launcher that offers no store of its own."""
    del os.environ[store_variable(int(os.environ["MASTER_PORT"]))]


def count_sockets(rank, at_the_port):
    if at_the_port:
        meet_at_the_port()
    with connect():
        return len(psutil.Process().net_connections("inet"))


def test_ranks_that_we_start_meet_without_the_network():
    assert run_ranks(2, count_sockets, False) == [0, 0]
    assert all(run_ranks(2, count_sockets, True))


@pytest.mark.quick
def test_a_different_setting_is_named_with_both_values():
    def rank(seat):
        with pytest.raises(fng.SetupError, match=r"differ in colour: rank [01] has 'red' and rank 2 has 'blue'"):
            fng.Grid(seat, 64, settings={"colour": "blue" if seat.rank == 2 else "red"})
        fng.Grid(seat, 64).close()  # the job can try again

    on_threads(3, rank)


def differ_in_world_size(rank):
    os.environ["WORLD_SIZE"] = str(2 + rank)
    return error_of_connecting()


def test_a_different_world_size_is_named():
    for message in run_ranks(2, differ_in_world_size):
        assert "world_size: rank 0 has 2 and rank 1 has 3" in message


def stay_away(rank, absent):
    meet_at_the_port()
    if rank != absent:
        with pytest.raises(fng.SetupError) as caught:
            fng.Grid(launcher_rendezvous(2), 64, fng.GridOptions(step_timeout=2))
        return str(caught.value)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_arrives_is_named(absent):
    for message in run_ranks(2, stay_away, absent):
        assert message is None or (message.startswith(f"Rank {absent} ") and "did not join within 2 s" in message)


def use_port(rank, port):
    os.environ["MASTER_PORT"] = str(port)
    return error_of_connecting()


def test_a_port_in_use_fails_every_rank():
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        for message in run_ranks(2, use_port, port):
            assert f"Port {port} on 127.0.0.1 is in use" in message
            assert "Set MASTER_PORT" in message


def test_a_rank_number_that_is_taken_is_refused():
    store = fng.MemoryStore()
    with fng.Grid(fng.Rendezvous(store, 0, 1), 64), pytest.raises(fng.SetupError, match="already joined as rank 0"):
        fng.Grid(fng.Rendezvous(store, 0, 1), 64)


def decline(rank, who):
    meet_at_the_port()
    if rank == who:
        return launcher_rendezvous(30).decline(FileNotFoundError("no weights"))
    return error_of_connecting()


@pytest.mark.parametrize("who", [0, 1])
def test_a_rank_that_cannot_start_tells_the_others(who):
    messages = set(run_ranks(3, decline, who))
    assert messages == {None, f"Rank {who} could not start. FileNotFoundError: no weights"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "did not set RANK and MASTER_ADDR and MASTER_PORT"),
        ({"WORLD_SIZE": "2", "RANK": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "RANK is '2'"),
        ({"WORLD_SIZE": "two", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "WORLD_SIZE is 'two'"),
    ],
)
def test_bad_launcher_variables_are_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(fng.SetupError, match=message):
        launcher_rendezvous(1)


def in_two_groups_on_one_store(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, is_master=rank == 0)
    for turn in range(2):
        # Gloo gets fresh keys each time, but the default store is the same, as under torchrun.
        dist.init_process_group("gloo", store=dist.PrefixStore(str(turn), store), rank=rank, world_size=2)
        with mock.patch.object(dist.distributed_c10d, "_get_default_store", lambda: store):
            connect().close()
        dist.barrier()
        dist.destroy_process_group()


def test_a_second_process_group_can_connect_too():
    run_ranks(2, in_two_groups_on_one_store)


def beside_a_process_group(rank):
    meet_at_the_port()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    connect().close()
    dist.init_process_group("gloo")
    for _ in range(2):
        with connect() as grid:
            dist.barrier()
    dist.destroy_process_group()
    return grid.rank, grid.world_size


def test_works_before_and_after_init_process_group():
    assert run_ranks(2, beside_a_process_group) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"host": 3}, TypeError, "host is 3"),
        ({"transport": "pigeon"}, ValueError, "no transport 'pigeon'"),
        ({"peer_timeout": 0}, ValueError, "peer_timeout is 0"),
        ({"step_timeout": float("nan")}, ValueError, "step_timeout is nan"),
        ({"step_timeout": "5"}, TypeError, "number of seconds"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        fng.GridOptions(**options)


def test_a_rank_that_is_lost_after_all_have_linked_does_not_end_the_job_for_one_that_is_slow_to_see_it():
    looked, gone = threading.Event(), threading.Event()

    class Store(fng.MemoryStore):
        def set(self, key, value):
            assert not key.endswith("linked/2") or looked.wait(60)
            super().set(key, value)

        def get(self, key):
            value = super().get(key)
            if key.endswith("linked/2") and threading.current_thread().name == "rank 1" and not looked.is_set():
                looked.set()
                assert gone.wait(60)
                time.sleep(0.3)  # for its heartbeat thread to hear of it
            return value

    store = Store()

    def run(rank):
        threading.current_thread().name = f"rank {rank}"
        with fng.Grid(fng.Rendezvous(store, rank, 3), 64, fng.GridOptions(step_timeout=60, survive=True)) as grid:
            if rank == 0:
                grid.leave(RuntimeError("A stand-in for a crash."))
                return gone.set()
            grid.signal(fng.address(3 - rank, 0), 1)
            return grid.wait(0, 1, source=3 - rank)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [None, 1, 1]
