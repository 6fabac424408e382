"""The heap's backing: enough of it, private, and gone with the job."""

import ctypes
import os
import re
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import fng
from fng.torch import launcher_rendezvous
from fng.transports.shm import SharedMemory, _room_in_cgroups
from seats import connect, on_threads, run_ranks

MIB = 1 << 20


def heaps_in_use():
    """The names of the heaps that this process or any of its descendants maps or holds open."""
    names = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(OSError):
            text = Path(f"/proc/{process.pid}/maps").read_text()
            text += " ".join(os.path.realpath(link) for link in Path(f"/proc/{process.pid}/fd").iterdir())
            names.update(re.findall(r"memfd:fng-\w+", text))
    return names


def fill_heap(rank, size):
    with connect(size + 64) as grid:
        grid.put(fng.address(1 - rank, 64), bytes([rank + 1]) * size)
        grid.signal(fng.address(1 - rank, 0), 1)
        grid.wait(0, 1, source=1 - rank)
        return grid.read(64, size) == bytes([2 - rank]) * size


def fill_heap_beside_a_small_dev_shm(rank):
    libc, new_mounts, all_private = ctypes.CDLL(None), 0x20000, 0x44000
    if libc.unshare(new_mounts) or libc.mount(None, b"/", None, all_private, None):
        return None
    assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=64m") == 0
    return fill_heap(rank, 128 * MIB)


def test_heap_larger_than_dev_shm():
    results = run_ranks(2, fill_heap_beside_a_small_dev_shm)
    if results == [None, None]:
        pytest.skip("mounting a private /dev/shm needs root")
    assert results == [True, True]


@pytest.mark.parametrize(
    ("line", "folder", "limit", "counts"),
    [
        ("0::/pod/own", "", "memory.max", "anon 100\nfile 500\nshmem 20"),
        ("4:memory:/pod/own", "memory", "memory.limit_in_bytes", "total_rss 100\ntotal_cache 500\ntotal_shmem 20"),
    ],
)
def test_free_memory_ends_at_the_limit_of_any_cgroup_above(tmp_path, line, folder, limit, counts):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/other\n{line}\n")
    for group, most in ("pod/own", "max"), ("pod", 1000):
        (own := tmp_path / "sys/fs/cgroup" / folder / group).mkdir(parents=True, exist_ok=True)
        (own / limit).write_text(f"{most}\n")
        (own / "memory.stat").write_text(counts)
    assert list(_room_in_cgroups(tmp_path)) == [880]


def ask_too_much(rank, size, limit):
    if rank == 1 and limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(fng.SetupError) as caught:
        connect(size)
    return str(caught.value)


@pytest.mark.parametrize(("size", "limit"), [(1 << 45, None), (128 * MIB, 64 * MIB)])
def test_shortage_raises_on_both_ranks_with_the_bytes_needed_and_free(size, limit):
    for message in run_ranks(2, ask_too_much, size, limit):
        needed = re.search(r"needs (\d+) bytes of shared memory for its heap, and \d+ are free.*heap_bytes", message)
        assert size <= int(needed[1]) < size + MIB


class DeadlyStore:
    """Kills its process when it is about to set a key that holds `word`."""

    def __init__(self, store, word):
        self.get, self._set, self._word = store.get, store.set, word

    def set(self, key, value):
        if self._word in key:
            os.kill(os.getpid(), signal.SIGKILL)
        self._set(key, value)


def die(rank, word):
    seat = launcher_rendezvous(30)
    # Rank 1 goes at the chosen point. Rank 0 is then killed wherever it waits.
    if word and rank == 1:
        seat.store = DeadlyStore(seat.store, word)
    elif word:
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    with suppress(fng.FabricError):
        grid = fng.Grid(seat, 8 * MIB)
        grid.put(fng.address(rank, 0), bytes(8 * MIB))
    os.kill(os.getpid(), signal.SIGKILL)


def test_killed_jobs_leave_nothing_and_harm_no_other_job():
    bystanders = on_threads(2, lambda seat: fng.Grid(seat, 8 * MIB))
    bystanders[0].put(fng.address(1, 8), b"still here")
    heaps, files = heaps_in_use(), set(os.listdir("/dev/shm"))
    assert len(heaps) >= 2

    for word in ["entered", "hello", "proof", "settings", "card", "linked", "left"] + [None] * 5:
        assert run_ranks(2, die, word, doomed=[0, 1]) == [None, None]
        assert heaps_in_use() <= heaps
        assert set(os.listdir("/dev/shm")) <= files
    assert run_ranks(2, fill_heap, 8 * MIB) == [True, True]

    bystanders[0].signal(fng.address(1, 0), 1)
    bystanders[1].wait(0, 1, source=0)
    assert bystanders[1].read(8, 10) == b"still here"
    with ThreadPoolExecutor() as pool:
        list(pool.map(fng.Grid.close, bystanders))
    assert len(heaps_in_use()) == len(heaps) - 2


def open_heap_as_another_user(rank, card):
    with closing(SharedMemory(1, 4096, sparse=False)) as own:
        own.link(0, card)
        os.setgroups([])
        os.setgid(65534)
        os.setuid(65534)
        with pytest.raises(fng.SetupError, match="cannot open the heap of rank 0: Permission denied"):
            own.link(0, card)
        with pytest.raises(PermissionError):
            os.open(f"/proc/{card['pid']}/fd/{card['fd']}", os.O_RDONLY)


def test_only_the_owner_may_open_a_heap():
    with closing(SharedMemory(0, 4096, sparse=False)) as memory:
        status = os.fstat(memory.card["fd"])
        assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
        if os.geteuid() != 0:
            pytest.skip("becoming another user needs root")
        run_ranks(1, open_heap_as_another_user, memory.card)


@pytest.mark.quick
def test_only_a_heap_on_this_machine_is_mapped(tmp_path):
    with (
        closing(SharedMemory(0, 4096, sparse=False)) as memory,
        open(tmp_path / "other", "w") as other,
        pytest.raises(fng.SetupError, match="same container or PID namespace"),
    ):
        memory.link(1, memory.card | {"fd": other.fileno()})


def fork_a_worker(rank):
    with connect() as grid:
        if (worker := os.fork()) == 0:
            try:
                grid.signal(fng.address(1 - rank, 0), 99)
            except fng.FabricError as error:
                grid.close(error)
                grid._native = None  # as the interpreter does at an ordinary exit
                os._exit(len(heaps_in_use()))
            os._exit(9)
        assert os.waitpid(worker, 0)[1] == 0
        grid.signal(fng.address(1 - rank, 0), 1)
        return grid.wait(0, 1, source=1 - rank)


def test_a_forked_worker_has_no_heap_and_cannot_disturb_the_rank():
    assert run_ranks(2, fork_a_worker) == [1, 1]
