"""The picture of `fluidic plan --plot`."""

from typing import Any

from fluidic_cli._figures import new_figure, save
from fluidic_cli._runs import runs_in


def draw(report: dict[str, Any], path: str) -> None:
    """Write the placement, each rank's memory and the simulated times, in the format that the suffix names."""
    figure = new_figure(13, 4)
    figure.suptitle(report["model"], parse_math=False)
    where, memory, times = figure.subplots(1, 3)

    for rank, (host, held) in enumerate(zip(report["hosts"], report["experts"], strict=True)):
        spans = [(first - 0.5, last - first + 1) for first, last in runs_in(held)]
        where.broken_barh(spans, (rank - 0.4, 0.8), color=f"C{host % 10}")
    where.set(title="Experts, coloured by host", xlabel="expert")

    needed, dense = [size / 2**30 for size in report["memory"]["per_rank"]], report["memory"]["dense"] / 2**30
    memory.barh(range(len(needed)), needed, label="experts")
    if cache := report["memory"]["kv_cache"] / 2**30:
        memory.barh(range(len(needed)), dense + cache, color="C1", label="KV cache")
    memory.barh(range(len(needed)), dense, color="0.7", label="dense")
    memory.axvline(report["memory"]["limit_per_rank"] / 2**30, color="C3", label="limit")
    memory.set(title="Memory for training" if report["train"] else "Memory for weights", xlabel="GiB")
    memory.legend()
    for axes in where, memory:
        axes.set(ylabel="rank", ylim=(len(needed) - 0.5, -0.5))
        axes.locator_params(axis="y", integer=True, min_n_ticks=1)

    if rows := report["simulated"]["layer"]:
        for key, label in ("seconds", "without PIM"), ("pim_seconds", "with PIM"):
            times.loglog([row["tokens_per_rank"] for row in rows], [row[key] * 1e6 for row in rows], "o-", label=label)
        times.set(title="One layer, simulated", xlabel="tokens a rank", ylabel="microseconds")
        times.legend()
    else:
        times.remove()
    save(figure, path)
