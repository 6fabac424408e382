"""Ranks that are merely slow, and ranks that leave. test_conformance.py has those that die or pause."""

import ctypes
import os
import signal
import time

import pytest

import fng
from seats import connect, on_threads, run_ranks


def hold_the_gil(rank):
    with connect(peer_timeout=1) as grid:
        if rank == 1:
            ctypes.PyDLL(None).sleep(3)
        grid.signal(fng.address(1 - rank, 0), 1)
        grid.wait(0, 1, source=1 - rank)
        return grid.lost


@pytest.mark.heartbeats
def test_heartbeats_need_no_gil():
    assert run_ranks(2, hold_the_gil) == [(), ()]


def pause_everyone(rank):
    with connect(peer_timeout=1, step_timeout=1.5) as grid:
        rank_pid = os.getpid()
        if os.fork() == 0:
            time.sleep(0.1)
            os.kill(rank_pid, signal.SIGSTOP)
            time.sleep(2.5)
            os.kill(rank_pid, signal.SIGCONT)
            os._exit(0)
        if rank == 0:
            grid.wait(0, 1, source=1)
        os.wait()
        if rank == 1:
            grid.signal(fng.address(0, 0), 1)
        return grid.lost


@pytest.mark.heartbeats
def test_ctrl_z_of_the_whole_job_loses_nobody():
    assert run_ranks(2, pause_everyone) == [(), ()]


@pytest.mark.quick
def test_a_leavers_reason_reaches_all_even_when_cut_inside_a_character():
    def rank(seat):
        with fng.Grid(seat, 64) as grid:
            if grid.rank == 66:
                grid.leave(ValueError("é" * 2000 + "\udcff"))
            with pytest.raises(fng.RankLost, match=r"Rank 66 left the job\. ValueError: éé") as caught:
                grid.wait(0, 1, source=0)
            return caught.value.ranks

    assert on_threads(67, rank) == [(66,)] * 67
