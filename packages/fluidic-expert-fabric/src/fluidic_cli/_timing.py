"""Timing ours beside the peer, in turns, so that both meet the same noise."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

OURS = "fluidic"


@dataclass(frozen=True)
class Race:
    """Median seconds per call, by contender."""

    seconds: dict[str, float]
    samples: int

    @property
    def ours(self) -> float:
        return self.seconds[OURS]

    @property
    def peer(self) -> str:
        """The fastest of the others."""
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.peer] / self.ours


@torch.no_grad()
def race(
    contenders: Mapping[str, Callable[..., Any]],
    make_arguments: Callable[[], tuple[Any, ...]],
    *,
    budget: float,
    together: bool,
    calls: int = 1,
    least: int = 3,
    warm_up: bool = True,
    finish: Callable[[], None] = lambda: None,
) -> Race:
    """Take samples of `calls` calls on fresh arguments, until there are `least` and `budget` seconds are spent.

    With `together` it is collective, and a sample takes as long as its slowest rank. `finish` waits for a GPU.
    """

    def sample(contender: Callable[..., Any]) -> float:
        batch = [make_arguments() for _ in range(calls)]
        finish()
        if together:
            dist.barrier()
        start = time.perf_counter()
        for arguments in batch:
            contender(*arguments)
        finish()
        seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        if together:
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    samplers = {name: partial(sample, contender) for name, contender in contenders.items()}
    result = take_turns(samplers, budget=budget, least=least, warm_up=warm_up)
    return Race({name: seconds / calls for name, seconds in result.seconds.items()}, result.samples)


def take_turns(samplers: Mapping[str, Callable[[], float]], *, budget: float, least: int, warm_up: bool = True) -> Race:
    """The same for contenders that time themselves, and return their seconds."""
    if warm_up:
        for sampler in samplers.values():
            sampler()
    rounds: list[list[float]] = []
    while len(rounds) < least or (sum(map(sum, rounds)) < budget and len(rounds) < 100):
        rounds.append([sampler() for sampler in samplers.values()])
    return Race(dict(zip(samplers, map(statistics.median, zip(*rounds, strict=True)), strict=True)), len(rounds))


def seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def random_tokens(vocabulary: int, batch: int, length: int) -> tuple[torch.Tensor]:
    return (torch.randint(vocabulary, (batch, length)),)


def random_routing(x: torch.Tensor, experts: int, top_k: int) -> tuple[torch.Tensor, ...]:
    """x, with fresh expert ids and weights."""
    scores, expert_ids = torch.randn(len(x), experts).topk(top_k)
    return x, expert_ids, scores.softmax(-1).to(x.dtype)


def duration(seconds: float) -> str:
    for unit, scale in ("s", 1), ("ms", 1e3):
        if seconds * scale >= 1:
            return f"{seconds * scale:.4g} {unit}"
    return f"{seconds * 1e6:.4g} us"


def table(rows: list[list[str]]) -> str:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )
