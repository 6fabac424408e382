"""What scrubbing and heartbeats take from decoding."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fluidic_expert_fabric as fef
from fluidic_cli._bench._results import Speed
from fluidic_cli._timing import OURS, Race
from fluidic_expert_fabric.tooling import set_scrubbing

_TURNS, _STEPS, _BUDGET = range(4, 201), 2, 60


@torch.no_grad()
def measure_scrubbing(model: Any, decode: Callable[[], None]) -> Speed:
    """Heartbeats cannot be switched off, so their threads' processor time on all ranks is added to ours."""

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(_STEPS):
            decode()
        return (time.perf_counter() - start) / _STEPS

    fef.seal(model)
    start, beating, plain, ratios = time.perf_counter(), _heartbeat_seconds(), [], []
    for turn in range(_TURNS.stop):
        seconds = {}
        for sealed in (True, False) if turn % 2 else (False, True):
            # Short turns, since the machine's speed drifts by more than is being measured.
            set_scrubbing(model, False)
            dist.barrier()
            set_scrubbing(model, sealed)
            seconds[sealed] = sample()
        plain.append(seconds[False])
        ratios.append(seconds[True] / seconds[False])
        totals = torch.tensor([time.perf_counter() - start, _heartbeat_seconds() - beating], dtype=torch.float64)
        dist.all_reduce(totals)
        elapsed = totals[0].item() / dist.get_world_size()
        if turn + 1 >= _TURNS.start and elapsed > _BUDGET:
            break
    fef.unseal(model)
    usual, slower = statistics.median(plain), statistics.median(ratios) + totals[1].item() / elapsed
    return Speed.of(
        "model decoding while scrubbing", Race({OURS: usual * slower, "not scrubbing": usual}, len(plain)), 0.97
    )


def _heartbeat_seconds() -> float:
    total = 0
    for thread in Path("/proc/self/task").iterdir():
        try:
            if (thread / "comm").read_text() == "fng-heartbeat\n":
                total += int((thread / "schedstat").read_text().split()[0])
        except (FileNotFoundError, ProcessLookupError):  # another thread, which has just ended
            if thread.exists():
                raise
    return total / 1e9
