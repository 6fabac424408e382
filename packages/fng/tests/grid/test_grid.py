"""Addresses, puts, signals and waits."""

import mmap
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fng
from seats import connect, on_threads, run_ranks


@settings(derandomize=True, database=None)
@given(st.integers(0, 2**16 - 1), st.integers(0, 2**48 - 1))
def test_address_holds_rank_and_offset_in_64_bits(rank, offset):
    address = fng.address(rank, offset)
    assert address < 2**64
    assert fng.split_address(address) == (rank, offset)


def write_far_rows(rank):
    row, rows = 7168 * 2, (150_000, 300_000)
    with connect(300_002 * row, sparse=True) as grid:
        flag = 300_001 * row
        source = mmap.mmap(-1, flag, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        for index in rows:
            source[index * row : (index + 1) * row] = random.Random(index + rank).randbytes(row)
            grid.put_rows(fng.address(1 - rank, index * row), source, row, [index])
        grid.signal(fng.address(1 - rank, flag), 1)
        grid.wait(flag, 1, source=1 - rank)
        for index in rows:
            assert grid.read(index * row, row) == random.Random(index + 1 - rank).randbytes(row)
        assert grid.read(0, row) == bytes(row)


def test_rows_past_32_bit_offsets():
    run_ranks(2, write_far_rows)


@pytest.mark.quick
def test_one_process_holds_many_ranks():
    def rank(seat):
        with fng.Grid(seat, 1024) as grid:
            grid.signal(fng.address((grid.rank + 1) % 70, 0), grid.rank + 1)
            return grid.wait(0, 1, source=(grid.rank - 1) % 70)

    assert on_threads(70, rank) == [70, *range(1, 70)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda grid: grid.put(fng.address(0, 60), b"12345"), "5 bytes at offset 60 do not fit a heap of 64"),
        (lambda grid: grid.put(fng.address(1, 0), b"1"), "no rank 1"),
        (lambda grid: grid.put(-1, b"1"), "address is -1"),
        (lambda grid: grid.put_rows(0, bytes(16), 8, [2]), "Row 2"),
        (lambda grid: grid.put_rows(0, bytes(16), 8, [-1]), "Row -1"),
        (lambda grid: grid.put_rows(0, bytes(16), 8, [0] * 9), "do not fit"),
        (lambda grid: grid.signal(4, 1), "multiple of 8"),
        (lambda grid: grid.signal(64, 1), "do not fit"),
        (lambda grid: grid.wait(64, 1, source=0), "do not fit"),
        (lambda grid: grid.read(1, 64), "do not fit"),
        (lambda grid: grid.allocate(65), "64 bytes left"),
    ],
)
def test_nothing_reaches_outside_the_heap(call, message):
    with fng.Grid(fng.Rendezvous(fng.MemoryStore(), 0, 1), 64) as grid:
        with pytest.raises(ValueError, match=message):
            call(grid)
        assert grid.read(0, 64) == bytes(64)


def wait_for_nothing(rank):
    with connect(step_timeout=30 if rank else 2) as grid:
        if rank == 1:
            return grid.wait(0, 1, source=0)
        start = time.process_time()
        with pytest.raises(fng.StepTimeout, match=r"Rank 0 waited 2 s for rank 1 to set a signal.*step_timeout"):
            grid.wait(0, 1, source=1)
        grid.signal(fng.address(1, 0), 1)
        return time.process_time() - start


def test_wait_sleeps_and_has_a_deadline():
    cpu_seconds, _ = run_ranks(2, wait_for_nothing)
    assert cpu_seconds < 0.3


def interrupt_wait(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    grid = connect()
    if rank == 1:
        with pytest.raises(fng.RankLost, match=r"Rank 0 left the job\. KeyboardInterrupt"):
            grid.wait(0, 1, source=0)
    else:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt), grid:
            grid.wait(0, 1, source=1)


@pytest.mark.quick
def test_ctrl_c_ends_a_wait_and_the_peers_learn_of_it():
    run_ranks(2, interrupt_wait)


def test_closing_in_good_order_fails_only_those_who_need_the_rank():
    def rank(seat):
        with fng.Grid(seat, 64) as grid:
            if grid.rank > 0:
                with pytest.raises(fng.RankLost, match="Rank 0 has closed"):
                    grid.wait(0, 1, source=0)
                grid.signal(fng.address(3 - grid.rank, 8), 1)
                grid.wait(8, 1, source=3 - grid.rank)
        with pytest.raises(fng.FabricError, match="closed"):
            grid.read(0, 1)
        return grid.lost

    assert on_threads(3, rank) == [()] * 3


def test_import_needs_no_framework():
    script = "import sys; sys.modules['torch'] = None; import fng; print('fine'); import fng.torch"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "fine\n"
    assert "Run: pip install torch" in done.stderr
