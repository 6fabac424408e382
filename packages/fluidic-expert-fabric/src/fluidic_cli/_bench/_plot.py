"""The picture of `fluidic bench --plot`."""

from typing import Any

from fluidic_cli._bench._results import Speed
from fluidic_cli._figures import new_figure, save


def draw(machine: dict[str, Any], speeds: list[Speed], path: str) -> None:
    """Each ratio to a peer, and the target."""
    rows = [each for each in speeds if each.target and each.target >= 1]
    figure = new_figure(8, 1.2 + 0.22 * len(rows))
    axes, places = figure.subplots(), range(len(rows))
    axes.barh(places, [each.ratio - 1 for each in rows], left=1, color=["C0" if each.met else "C1" for each in rows])
    for place, each in enumerate(rows):
        if each.interval:
            axes.plot(each.interval, [place, place], color="k", linewidth=0.8)
    axes.plot([each.target for each in rows], places, "k|", label="target")
    for place, each in enumerate(rows):
        axes.annotate(
            f"  {each.ratio:.1f}x",
            (max(each.ratio, each.target or 1, *each.interval or ()), place),
            va="center",
            fontsize=8,
        )
    axes.set_yticks(places, [each.name for each in rows], fontsize=8)
    axes.set(xscale="log", xlabel="times faster than the peer", ylim=(len(rows), -1))
    axes.set_xlim(right=1.5 * max((each.ratio for each in rows), default=1))
    axes.xaxis.set_major_formatter("{x:g}")
    # A range under a decade has no major tick but its first.
    axes.xaxis.set_minor_formatter("{x:g}" if axes.get_xlim()[1] < 10 else "")
    axes.set_title(f"{machine['cpu']}, {machine['cores']} cores, {machine['path']}", parse_math=False)
    figure.legend(loc="outside lower right")
    save(figure, path)
