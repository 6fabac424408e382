"""Ways for the tests' ranks to meet."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from urllib.parse import quote

import fng
from fng import testing

_LIGHT = ["pytest", "fng._proof"]
# torch would import these in each rank, at its first comparison, operator or compiled call.
_WITH_TORCH = [
    *_LIGHT,
    "hypothesis",
    "fng.torch",
    "torch.distributed.tensor",
    "torch._dynamo.backends.common",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "torch.testing._internal.optests",
    "frozen",
]
run_ranks = partial(testing.run_ranks, preload=_WITH_TORCH)


def connect(heap_bytes=4096, **options):
    """For a process that run_ranks started."""
    from fng.torch import launcher_rendezvous

    return fng.Grid(launcher_rendezvous(30), heap_bytes, fng.GridOptions(**({"step_timeout": 30} | options)))


def on_threads(world_size, function):
    """Call `function(seat)` for each rank, all in this process."""
    store = fng.MemoryStore()
    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(function, [fng.Rendezvous(store, rank, world_size) for rank in range(world_size)]))


class FolderStore:
    """Needs no torch, whose import takes half a minute on an emulated machine."""

    def __init__(self, folder):
        self.folder = folder

    def set(self, key, value):
        partial_file = self.folder / f"{quote(key, safe='')}.{os.getpid()}"
        partial_file.write_bytes(value)
        partial_file.rename(self.folder / quote(key, safe=""))

    def get(self, key):
        with suppress(FileNotFoundError):
            return (self.folder / quote(key, safe="")).read_bytes()


def _start(rank, function, folder, world_size, defaults, *arguments):
    seat = fng.Rendezvous(FolderStore(folder), rank, world_size)

    def open_grid(heap_bytes=4096, **options):
        return fng.Grid(seat, heap_bytes, fng.GridOptions(**({"step_timeout": 60} | defaults | options)))

    return function(rank, open_grid, *arguments)


def over(transport, folder, world_size, function, *arguments, **keywords):
    """Call `function(rank, open_grid, *arguments)` in one process per rank."""
    preload = _LIGHT if transport == "verbs" else _WITH_TORCH
    setup = function, folder, world_size, {"transport": transport}
    return run_ranks(world_size, _start, *setup, *arguments, preload=preload, **keywords)
