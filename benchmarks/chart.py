"""Draw each headline comparison's ratio beside its target."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.harness import Row

MET, MISSED = "#2e7d32", "#c62828"
TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64)


def draw(rows: list[Row], path: Path) -> None:
    compared = [row for row in rows if row.ratio is not None]
    compared = [row for row in compared if row.headline] or compared
    figure = Figure(figsize=(10, 1.2 + 0.36 * len(compared)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(compared):
        assert row.ratio is not None
        colour = MET if row.ratio >= (row.target or 1) else MISSED
        axes.barh(place, row.ratio - 1, left=1, height=0.7, color=colour)
        end = max(row.ratio, 1)
        axes.text(end * 1.03, place, f"{row.ratio:.2f}x {row.peer}", va="center", fontsize=9)
        if row.target is not None:
            axes.plot(row.target, place + 0.35, "k^", markersize=5)
    axes.set_yticks(range(len(compared)), [row.work for row in compared], fontsize=9)
    axes.set_ylim(len(compared) - 0.5, -0.5)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(0.4, 5 * max(max(row.ratio or 1, row.target or 1) for row in compared))
    axes.axvline(1, color="black", linewidth=0.5)
    title = "How many times as fast as the peer. A triangle is a target, and red misses it."
    figure.suptitle(title, size=10)
    figure.savefig(path, dpi=110)
