"""A job lives as long as its owner wants, and a closed model leaves nothing behind."""

import ctypes
import gc
import logging
import os
import time
import weakref

import psutil
import pytest
import torch

import fluidic_expert_fabric as fef
from faults import die
from fluidic_expert_fabric._core._exit import _on_exit
from jobs import on_ranks
from saved import edit_json
from tiny_models import prompt_of, tiny_model

TIMEOUT = 2


def generates_right(model):
    assert torch.equal(*(each.generate(prompt_of(0), max_new_tokens=3) for each in (model, tiny_model())))


def wait_for_a_quiet_rank(rank, way):
    notes = []
    logging.getLogger("fng").addFilter(lambda record: notes.append(record.getMessage()))
    # So that a slow start does not count against the short deadline.
    fef.close(fef.shard(tiny_model()))
    models = [fef.shard(tiny_model(), step_timeout=TIMEOUT, replicas=2) for _ in range(1 + (way == "exit"))]
    if way == "close":
        models[0](prompt_of(rank))  # in step, and so the wait is for the end of its span
    if rank == 0:
        time.sleep(2 * TIMEOUT + 1)
        for model in reversed(models):
            generates_right(model)
    if rank == 2:
        time.sleep(1)
        die()
    {"serve": fef.serve, "close": fef.close, "exit": lambda _: _on_exit(None)}[way](models[0])
    return [note for note in notes if "no work" in note]


@pytest.mark.parametrize(("way", "ranks"), [("serve", 2), ("close", 2), ("exit", 2), ("exit", 3)])
def test_a_rank_waits_for_work_without_a_deadline_and_says_so_once(way, ranks):
    notes = on_ranks(ranks, wait_for_a_quiet_rank, way, doomed=[2][: ranks - 2])
    assert len(notes[1]) == 1
    assert notes[1][0].startswith("Rank 1 has had no work for 2 s. It keeps serving until rank 0")


def close_in_another_order(rank, in_step):
    fef.close(fef.shard(tiny_model()))
    models = [fef.shard(tiny_model(), step_timeout=TIMEOUT) for _ in range(2)]
    for model in models * in_step:
        model(prompt_of(rank))
    try:
        fef.close(models[rank])
    except fef.StepTimeout as error:
        return str(error)
    return ""  # the other rank was first, and has left


@pytest.mark.parametrize("in_step", [False, True])
def test_ranks_that_wait_for_each_other_in_different_models_raise(in_step):
    assert "Serve and close them in the same order" in "".join(on_ranks(2, close_in_another_order, in_step, timeout=60))


class MallocInfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "in_use", "i", "j"))


def bytes_in_use():
    """From malloc, and in heaps. The resident size also counts what malloc keeps for later, which comes and goes."""
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    with open("/proc/self/maps") as maps:
        heaps = [line.split()[0].split("-") for line in maps if "memfd" in line]
    info = libc.mallinfo2()
    return info.mapped + info.in_use + sum(int(end, 16) - int(start, 16) for start, end in heaps)


def load_and_close(rank, folder, count):
    process, usage = psutil.Process(), []
    gc.freeze()  # or each collection would walk over all of torch
    for _ in range(count):
        model = fef.from_pretrained(folder, device="cpu")
        model.generate(prompt_of(rank), max_new_tokens=1)
        stack = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
        held = bytes_in_use()
        fef.close(model)
        del model
        gc.collect()
        assert stack() is None and held - bytes_in_use() > 64 << 20  # the two heaps and the experts
        usage.append((bytes_in_use(), len(os.listdir("/proc/self/task")), process.num_fds()))
    return usage


@pytest.mark.quick
@pytest.mark.parametrize("count", [6, 50])
def test_loads_and_closes_leave_memory_threads_and_files_flat(count, tmp_path):
    tiny_model(num_hidden_layers=2, intermediate_size=4096).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1)  # the other is kept on disk, in an open file
    for usage in on_ranks(2, load_and_close, tmp_path, count):
        (memory, threads, files), (last_memory, _, last_files) = usage[3], usage[-1]
        assert last_memory - memory < 1 << 20
        # A pool's threads may still be on their way out.
        assert min(each[1] for each in usage[-2:]) <= threads and last_files == files, usage
