"""`fluidic soak`: many rounds of random sizes, each checked exactly, while memory and open files are watched."""

import json
import os
import random
import sys
import time
from argparse import Namespace

import torch
from torch import Tensor

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import job_options
from fluidic_cli._memory import resident_bytes
from fng import Rendezvous, RowFormat

_HIDDEN, _TOP_K, _MOST_TOKENS = 72, 3, 200
_REGION_ROWS = 32  # so that many batches go in chunks
_MOST_GROWTH = 4 << 20


def run(arguments: Namespace, seat: Rendezvous) -> None:
    heap_bytes = RowFormat(_HIDDEN, _TOP_K, "float32").heap_bytes(seat.world_size, _REGION_ROWS)
    experts = 4 * seat.world_size + 1
    with fef.Fabric(_HIDDEN, experts, _TOP_K, torch.float32, heap_bytes=heap_bytes, **job_options(arguments)) as fabric:
        soak, start, before = _Soak(fabric, arguments.seed), time.monotonic(), (0, 0)
        for number in range(arguments.rounds):
            soak.run_round(number)
            if number == arguments.rounds // 10:  # the warm-up
                before = _usage()
            if seat.rank == 0 and number % 10_000 == 9_999:
                print(f"{number + 1} rounds", file=sys.stderr, flush=True)
        with fabric.exchange.together("soak") as gather:
            memory, files = map(
                max, zip(*gather([now - then for now, then in zip(_usage(), before, strict=True)]), strict=True)
            )
    if seat.rank:
        return
    seconds = time.monotonic() - start
    if arguments.json:
        print(json.dumps({"rounds": arguments.rounds, "seconds": seconds, "added_bytes": memory, "added_files": files}))
    else:
        print(f"{arguments.rounds} rounds on {seat.world_size} ranks in {seconds:.0f} s, and every value was right.")
        print(f"After the first tenth, the worst rank added {memory >> 10} KiB of memory and {files} open files.")
    if memory > _MOST_GROWTH or files > 0:
        raise fef.FabricError(
            "Memory or open files kept growing. Try more --rounds to rule out a warm-up, and report it."
        )


class _Soak:
    """Expert e multiplies a row by e + 1, and all values are small integers, so every result is exact."""

    def __init__(self, fabric: fef.Fabric, seed: int) -> None:
        self._fabric, self._layer = fabric, fabric.layer(self._compute)
        self._factors = fabric.local_experts + 1
        self._shared, self._own = random.Random(seed), random.Random(f"{seed} {fabric.rank}")
        torch.manual_seed(self._own.getrandbits(32))

    def run_round(self, number: int) -> None:
        """Served, in step, or in step with a backward pass."""
        way = self._shared.choice(["served", "in step", "trained"])
        tokens = self._own.randint(0, self._own.choice([2, 20, _MOST_TOKENS]))
        x = torch.randint(-99, 100, (tokens, _HIDDEN), dtype=torch.float32).requires_grad_(way == "trained")
        ids = torch.randint(-1, self._fabric.num_experts, (tokens, _TOP_K))
        weights = torch.randint(1, 5, ids.shape, dtype=torch.float32)
        with torch.set_grad_enabled(way != "served"):
            y = self._layer(x, ids, weights)
        results = [y, *(torch.autograd.grad(y, x, x.detach()) if way == "trained" else ())]
        expected = x.detach() * ((ids + 1) * weights).sum(1, keepdim=True)
        if not all(torch.equal(result, expected) for result in results):
            raise fef.FabricError(
                f"Round {number} ({way}) gave rank {self._fabric.rank} a wrong value. Please report it."
            )

    def _compute(self, rows: Tensor, banks: Tensor, weights: Tensor) -> Tensor:
        return rows * (self._factors[banks] * weights).sum(1, keepdim=True)


def _usage() -> tuple[int, int]:
    return resident_bytes(peak=False), len(os.listdir("/proc/self/fd"))
