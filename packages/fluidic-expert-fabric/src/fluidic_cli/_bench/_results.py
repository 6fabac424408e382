"""The benchmarks' results, and their table."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, Self

from fluidic_cli._timing import Race, duration, table

# Student's t for 95%, by the number of samples.
_STUDENT = {3: 4.303, 5: 2.776, 9: 2.306}


@dataclass(frozen=True)
class Speed:
    """`ratio` is the peer's time over ours, and `target` the least that it should be.

    `share` is the machine's least time over ours. With `floor`, a share of `enough` and that ratio meet the target.
    """

    name: str
    seconds: float
    peer: str
    peer_seconds: float
    samples: int
    ratio: float
    target: float | None
    share: float | None
    met: bool
    interval: tuple[float, float] | None = None

    @classmethod
    def of_pairs(
        cls, name: str, peer: str, pairs: list[tuple[float, float]], target: float, limit: float | None = None
    ) -> Self:
        """From our time and the peer's. The ratio is their geometric mean.

        If we are to be the faster, its 95% interval must also lie above 1.
        """
        logs = [math.log(theirs / ours) for ours, theirs in pairs]
        mean, error = statistics.fmean(logs), _STUDENT[len(logs)] * statistics.stdev(logs) / math.sqrt(len(logs))
        low, ratio, high = map(math.exp, (mean - error, mean, mean + error))
        ours, theirs = map(statistics.geometric_mean, zip(*pairs, strict=True))
        met = ratio >= target and (low > 1 or target < 1)
        return cls(name, ours, peer, theirs, len(pairs), ratio, target, limit and limit / ours, met, (low, high))

    @classmethod
    def of(
        cls,
        name: str,
        race: Race,
        target: float | None,
        limit: float | None = None,
        floor: float = math.inf,
        enough: float = 0.9,
    ) -> Self:
        share = None if limit is None else limit / race.ours
        met = race.ratio >= (target or 0) or ((share or 0) >= enough and race.ratio >= floor)
        return cls(name, race.ours, race.peer, race.seconds[race.peer], race.samples, race.ratio, target, share, met)


@dataclass(frozen=True)
class Memory:
    """`ratio` is our bytes over the weights' or the peer's, and `target` the most that it should be."""

    name: str
    bytes: int
    reference_bytes: int
    ratio: float
    target: float
    met: bool

    @classmethod
    def of(cls, name: str, ours: int, reference: int, target: float) -> Self:
        return cls(name, ours, reference, ours / reference, target, ours / reference <= target)


@dataclass(frozen=True)
class Growth:
    """`ratio` is what a larger layer takes over what a smaller one does, and `target` the most that it should be."""

    name: str
    ratio: float
    target: float
    met: bool

    @classmethod
    def of(cls, name: str, small: float, large: float, target: float) -> Self:
        return cls(name, large / small, target, large / small <= target)


@dataclass(frozen=True)
class Divergence:
    """Mean KL divergences from the float32 model. `target` is the most that ours should be."""

    name: str
    ours: float
    peer: float | None
    target: float | None
    met: bool


@dataclass(frozen=True)
class Cost:
    """A time with no peer. `spread` is its 10th and its 90th percentile, and `target` the most that it should be."""

    name: str
    seconds: float
    spread: tuple[float, float] | None = None
    target: float | None = None

    @property
    def met(self) -> bool:
        return self.target is None or self.seconds <= self.target


def report(
    machine: dict[str, Any],
    speed: list[Speed],
    memory: list[Memory],
    growth: list[Growth],
    divergence: list[Divergence],
    cost: list[Cost],
) -> str:
    def verdict(result: Speed | Memory | Growth) -> list[str]:
        ratio = f"{result.ratio:.2f}x"
        if isinstance(result, Speed) and result.interval:
            ratio += " ({:.2f} to {:.2f})".format(*result.interval)
        if result.target is None:
            return [ratio, "", ""]
        return [ratio, f"{result.target:g}x", "ok" if result.met else "MISSED"]

    def times(result: Speed) -> list[str]:
        share = "" if result.share is None else f"{result.share:.0%}"
        return [duration(result.seconds), share, duration(result.peer_seconds), result.peer]

    def divergences(result: Divergence) -> list[str]:
        numbers = ["" if each is None else f"{each:.4f}" for each in (result.ours, result.peer, result.target)]
        return [*numbers, "" if result.target is None else "ok" if result.met else "MISSED"]

    tables = [
        (
            ["fluidic", "of limit", "peer", "", "ratio", "at least"],
            [[each.name, *times(each), *verdict(each)] for each in speed],
        ),
        (
            ["fluidic", "against", "ratio", "at most"],
            [
                [each.name, f"{each.bytes >> 20} MiB", f"{each.reference_bytes >> 20} MiB", *verdict(each)]
                for each in memory
            ],
        ),
        (["ratio", "at most"], [[each.name, *verdict(each)] for each in growth]),
        (["fluidic", "llama.cpp", "at most"], [[each.name, *divergences(each)] for each in divergence]),
    ]
    parts = [", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in machine.items())]
    parts += [table([["", *head, ""], *rows]) for head, rows in tables if rows]
    for each in cost:
        spread = f" ({' to '.join(map(duration, each.spread))})" if each.spread else ""
        bar = f", at most {duration(each.target)}: {'ok' if each.met else 'MISSED'}" if each.target else ""
        parts.append(f"{each.name}: {duration(each.seconds)}{spread}{bar}")
    return "\n\n".join(parts)
