"""What only the TCP transport has: strangers at its port, records that do not fit, and a choice of interfaces."""

import json
import os
import random
import resource
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
import pytest

import fng
from fng import _native, address
from fng._rendezvous import polls
from fng.hosts import two_hosts
from fng.transports import _switchboard, tcp
from fng.transports.shm import SharedMemory
from seats import on_threads, over, run_ranks

SIZE = 4096


def record(offset, data, is_signal=0, size=None):
    return struct.pack("QII", offset, len(data) if size is None else size, is_signal) + data


def contents(memory):
    return os.pread(memory.card["fd"], SIZE, _native.SHM_PREFIX)


def eventually(check):
    return next(filter(None, (check() for _ in polls(60))))


@contextmanager
def two_ends():
    """Rank 0's heap, both endpoints, and the key and the door that rank 1 is told."""
    with closing(SharedMemory(0, SIZE, False)) as memory, closing(SharedMemory(1, SIZE, False)) as other:
        ends = tcp.Endpoint(0, memory.heap, [1], {1}), tcp.Endpoint(1, other.heap, [0], {0})
        key, (door,) = json.loads(ends[0].card(1))
        yield memory, ends, bytes.fromhex(key), tuple(door)
        ends[0].stop_listening()


@pytest.mark.quick
def test_strangers_at_the_port_change_no_byte_and_keep_no_rank_out():
    write = record(0, b"stranger")
    with two_ends() as (memory, ends, key, door), ExitStack() as lines, ThreadPoolExecutor() as pool:
        elsewhere = struct.pack("!I", 1) + _switchboard._proof(key, "greeting", (door[0], door[1] + 1))
        overheard = struct.pack("!I", 1) + _switchboard._proof(key, "greeting", door)
        openings = [b"", b"x", write * 3, random.randbytes(5000), struct.pack("!I32x", 1) + bytes(32) + write]
        openings += [elsewhere + _switchboard._proof(key, "confirmation", door) + write, overheard + bytes(32) + write]
        listening = pool.submit(ends[0].connect, {1: b""}, 60)
        before = psutil.Process().num_fds()
        for opening in (sent := [overheard, *openings * 40]):
            lines.enter_context(socket.create_connection(door)).sendall(opening)
        assert psutil.Process().num_fds() < before + len(sent) + 50
        assert not listening.done()
        assert ends[1].connect({0: ends[0].card(1)}, 60) == listening.result() == {}
        assert contents(memory) == bytes(SIZE)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(door)


def test_a_program_that_answers_in_a_ranks_place_gets_no_connection_and_delays_no_other_address():
    with two_ends() as (_, ends, key, door), ExitStack() as stack, ThreadPoolExecutor() as pool:
        silent, talker = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
        listening = pool.submit(ends[0].connect, {1: b""}, 60)
        card = json.dumps([key.hex(), [silent.getsockname(), talker.getsockname(), door]]).encode()
        calling = pool.submit(ends[1].connect, {0: card}, 60)
        line = stack.enter_context(talker.accept()[0])
        heard = line.recv(36, socket.MSG_WAITALL)
        line.sendall(heard[4:])
        assert key not in heard and line.recv(100) == b""
        assert calling.result() == listening.result() == {}


@contextmanager
def raw_peer():
    """A socket that the transport takes for a rank's."""
    with closing(SharedMemory(0, SIZE, False)) as memory, socket.create_server(("127.0.0.1", 0)) as server:
        network = _native.open_tcp(memory.heap, [1])
        with socket.create_connection(server.getsockname()) as line:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            network.adopt(1, server.accept()[0].detach())
            yield memory, network, line


@pytest.mark.parametrize(
    "bad",
    [
        record(SIZE - 3, b"1234"),
        record(SIZE + 1, b""),
        record(2**64 - 2, b"1234"),
        record(8, b"1234", size=2**32 - 1),
        record(SIZE, bytes(8), 1),
        record(12, b"12345678", 1),
        record(8, b"1234", 1),
        record(8, b"12345678", 2),
    ],
    ids=range(8),
)
def test_a_record_that_does_not_fit_ends_the_link_and_nothing_after_it_lands(bad):
    with raw_peer() as (memory, network, line):
        line.sendall(record(SIZE - 4, b"last") + bad + record(0, b"later"))
        assert "does not fit the heap" in eventually(lambda: network.failure(1))
        assert contents(memory) == bytes(SIZE - 4) + b"last"


def test_a_stream_that_comes_byte_by_byte_shows_no_half_signal():
    with raw_peer() as (memory, network, line):
        for byte in (stream := record(100, b"rows") + record(0, b"") + record(8, b"12345678", 1))[:-1]:
            line.sendall(bytes([byte]))
            time.sleep(0.001)
        eventually(lambda: contents(memory)[100:104] == b"rows")
        assert contents(memory)[8:16] == bytes(8)
        line.sendall(stream[-1:])
        line.close()
        assert "connection ended" in eventually(lambda: network.failure(1))
        assert contents(memory)[8:16] == b"12345678"


def meet(grid):
    grid.signal(address(1 - grid.rank, 0), 1)
    grid.wait(0, 1, source=1 - grid.rank)


def ends_of_the_connection(rank, open_grid, variables):
    os.environ.update(variables)
    with open_grid() as grid:
        (line,) = psutil.Process().net_connections("inet")
        meet(grid)
        return line.laddr


def add_cable(hosts, name, *addresses):
    hosts[0].run("ip", "link", "add", name, "type", "veth", "peer", name, "netns", str(hosts[1].pid))
    for host, each in zip(hosts, addresses, strict=True):
        host.run("sh", "-c", f"ip address add {each} dev {name} {'nodad' * (':' in each)} && ip link set {name} up")
    state = f"/sys/class/net/{name}/operstate"
    for host in hosts:
        host.run("timeout", "60", "sh", "-c", f"until grep -qx up {state}; do sleep 0.05; done")


def test_of_several_interfaces_one_that_leads_to_the_peer_is_taken_unless_one_is_named(tmp_path):
    def listener_with(**variables):
        (folder := tmp_path / str(len(os.listdir(tmp_path)))).mkdir()
        return over("auto", folder, 2, ends_of_the_connection, variables, hosts=hosts)[0]

    with two_hosts() as hosts:
        # One address that both hosts have, one with no route, one that swallows packets, and one that works.
        add_cable(hosts, "bridge0", "198.51.100.1/32", "198.51.100.1/32")
        add_cable(hosts, "apart", "203.0.113.1/30", "203.0.113.5/30")
        hosts[0].run("ip", "route", "add", "blackhole", hosts[1].address)
        add_cable(hosts, "six", "2001:db8::1/64", "2001:db8::2/64")
        assert listener_with().ip == "2001:db8::1"
        hosts[0].run("ip", "route", "del", "blackhole", hosts[1].address)
        assert listener_with(FNG_TCP_INTERFACE="six", FNG_TCP_PORTS="40000-40001") == ("2001:db8::1", 40000)
        assert listener_with(FNG_TCP_INTERFACE="apart, cable").ip == hosts[0].address


def test_cards_come_before_bridges_and_fast_ones_before_slow(tmp_path, monkeypatch):
    speeds = {"docker0": 10000, "eno1": 1000, "virtio": -1, "bond0": 200_000, "ens1": 100_000}
    for name, speed in speeds.items():
        (tmp_path / name / {"docker0": "", "bond0": "lower_ens2/device"}.get(name, "device")).mkdir(parents=True)
        (tmp_path / name / "speed").write_text(f"{speed}\n")
    found = [("lo", "127.0.0.1"), ("lo", "::1"), ("ens1", "fe80::1%ens1"), ("ens1", "2001:db8::1")]
    found += [(name, f"192.0.2.{number}") for number, name in enumerate(speeds)]
    monkeypatch.setattr(tcp, "INTERFACES", tmp_path)
    monkeypatch.setattr(_native, "interface_addresses", lambda: found)
    order = [each.interface + "/6" * (":" in each.ip) for each in tcp.find_addresses()]
    assert order == ["bond0", "ens1", "ens1/6", "eno1", "virtio", "docker0"]


def test_a_bad_setting_is_named(monkeypatch):
    def error(seat):
        with pytest.raises(fng.SetupError) as caught:
            fng.Grid(seat, 64, fng.GridOptions("tcp", step_timeout=30))
        return str(caught.value)

    for text in "0", "5-4", "1-70000", "ssh":
        monkeypatch.setenv("FNG_TCP_PORTS", text)
        assert all(f"FNG_TCP_PORTS is {text!r}" in message for message in on_threads(2, error))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("FNG_TCP_PORTS", str(taken.getsockname()[1]))
        assert all("already in use. Check FNG_TCP_PORTS" in message for message in on_threads(2, error))
    monkeypatch.setenv("FNG_TCP_INTERFACE", "no-such")
    with pytest.raises(fng.SetupError, match=r"FNG_TCP_INTERFACE is 'no-such'.*: lo"):
        tcp.find_addresses()


def wait_idly(rank, open_grid):
    """The processor time of a rank that waits for a second, or that sleeps for one."""
    with open_grid() as grid:
        before = resource.getrusage(resource.RUSAGE_SELF)
        time.sleep(rank)
        meet(grid)
        after = resource.getrusage(resource.RUSAGE_SELF)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def test_an_idle_rank_burns_no_core(tmp_path):
    assert max(over("tcp", tmp_path, 2, wait_idly)) < 0.25


def press_ctrl_c(rank):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with two_ends() as (_, ends, _, door):
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            ends[0].connect({1: b""}, 3600)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(door)


def test_ctrl_c_ends_the_wait_for_a_call():
    run_ranks(1, press_ctrl_c)


def die_beside_a_worker(rank, open_grid, folder):
    grid = open_grid(peer_timeout=3600)
    if rank == 1:
        with pytest.raises(fng.RankLost, match="its TCP connection ended"):
            meet(grid)
            grid.wait(8, 1, source=0)
        return (folder / "seen").touch()
    meet(grid)
    if os.fork() == 0:
        with suppress(StopIteration):
            eventually((folder / "seen").exists)
        os._exit(0)
    signal.raise_signal(signal.SIGKILL)


def test_a_forked_worker_does_not_hide_its_ranks_death(tmp_path):
    over("tcp", tmp_path, 2, die_beside_a_worker, tmp_path, doomed=[0], timeout=50)


def test_closing_leaves_no_file_and_no_thread():
    def count():
        on_threads(3, lambda seat: fng.Grid(seat, 64, fng.GridOptions("tcp")).close())
        return psutil.Process().num_fds(), [each for each in threads() if each.startswith("fng")]

    assert count() == count()


def threads():
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{task}/comm") as name:
            yield name.read()
