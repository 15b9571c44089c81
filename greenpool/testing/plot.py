"""A soak's timeline as a picture. It needs matplotlib, which is the ``plot`` extra."""

import os

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from greenpool.testing.report import Report

#: The file extensions that ``plot`` can write.
FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())


def plot(report: Report, path: str | os.PathLike[str]) -> None:
    """Draw size, borrowed, waiting and wait time, in the format of ``path``'s extension."""
    samples = report.timeline
    times = [sample.time for sample in samples]
    figure = Figure(figsize=(10, 7), layout="constrained")
    pool, queue, wait = panels = figure.subplots(3, sharex=True)
    pool.plot(times, [s.size for s in samples], color="#1b5e20", label="size")
    pool.fill_between(times, [s.borrowed for s in samples], color="#a5d6a7", label="borrowed")
    pool.set_ylabel("connections and loans")
    queue.plot(times, [s.waiting for s in samples], color="#1565c0", linewidth=1)
    queue.set_ylabel("callers waiting")
    wait.plot(times, [s.wait * 1000 for s in samples], color="#6a1b9a", linewidth=1)
    wait.set(ylabel="longest wait (ms)", xlabel="seconds", xlim=(0, report.seconds or 1))
    for name, marker, colour, height in (
        ("errors", "|", "#ef6c00", 1.0),
        ("violations", "x", "r", 0.9),
    ):
        totals = [0, *(getattr(sample, name) for sample in samples)]
        if when := [time for n, time in enumerate(times) if totals[n + 1] > totals[n]]:
            style = {"color": colour, "label": name, "clip_on": False}
            wait.plot(
                when, [height] * len(when), marker, transform=wait.get_xaxis_transform(), **style
            )
    for panel in panels:
        panel.set_ylim(0, max(panel.get_ylim()[1] * 1.1, 1))
        panel.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    violations = sum(finding.count for finding in report.violations.values())
    title = f"{report.origin}: {report.borrows:,} borrows, {violations:,} violations"
    figure.suptitle(title, parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
