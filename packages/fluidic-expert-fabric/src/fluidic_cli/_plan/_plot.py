"""The picture of `fluidic plan --plot`."""

from typing import Any

import numpy as np

from fluidic_cli._figures import new_figure, save
from fluidic_cli._runs import runs_in

_PARTS = (
    ("process", "process", "0.4"), ("dense", "dense", "0.7"), ("kv_cache", "KV cache", "C1"),
    ("experts", "experts", "C0"),
)  # fmt: skip


def draw(report: dict[str, Any], path: str) -> None:
    """Write the placement, each rank's memory and the simulated times, in the format that the suffix names."""
    figure = new_figure(13, 4)
    figure.suptitle(report["model"], parse_math=False)
    where, memory, times = figure.subplots(1, 3)

    for rank, (host, held) in enumerate(zip(report["hosts"], report["experts"], strict=True)):
        spans = [(first - 0.5, last - first + 1) for first, last in runs_in(held)]
        where.broken_barh(spans, (rank - 0.4, 0.8), color=f"C{host % 10}")
    where.set(title="Experts, coloured by host", xlabel="expert")

    sizes = report["memory"]["ranks"]
    ranks, left = range(len(sizes)), np.zeros(len(sizes))
    for key, label, color in _PARTS:
        if (part := np.array([each[key] for each in sizes]) / 1e9).any():
            memory.barh(ranks, part, left=left, color=color, label=label)
            left = left + part
    limits = [each["limit"] / 1e9 for each in sizes]
    memory.vlines(limits, np.array(ranks) - 0.5, np.array(ranks) + 0.5, color="C3", label="limit")
    memory.set(title="Memory for training" if report["train"] or report["lora"] else "Memory", xlabel="GB")
    memory.legend()
    for axes in where, memory:
        axes.set(ylabel="rank", ylim=(len(sizes) - 0.5, -0.5))
        axes.locator_params(axis="y", integer=True, min_n_ticks=1)

    if rows := report["simulated"]["layer"]:
        for key, label in ("seconds", "without PIM"), ("pim_seconds", "with PIM"):
            times.loglog([row["tokens_per_rank"] for row in rows], [row[key] * 1e6 for row in rows], "o-", label=label)
        times.set(title="One layer, simulated", xlabel="tokens a rank", ylabel="microseconds")
        times.legend()
    else:
        times.remove()
    save(figure, path)
