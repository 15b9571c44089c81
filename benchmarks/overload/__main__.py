"""Measure goodput, the calls a second that meet their deadline, as the load passes capacity."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.overload.clients import CLIENTS, HIDDEN, HTTP2, KNOWN
from benchmarks.overload.trial import CAPACITY, WORK

OURS = (KNOWN, HIDDEN, HTTP2)
LOADS = (0.5, 0.8, 1, 1.2, 1.5, 2, 3, 5)
OVERLOADS = (1.2, 2, 5)
LEAST_GOODPUT = 0.9 * CAPACITY
LONGEST_RECOVERY = 3
#: If calls begin later than this on average, the machine was measured and not the pool.
LONGEST_LAG = 0.003


def run_all(trials, options, jobs=None):
    """Trials spend their time waiting, so several can run at once."""

    def run(trial):
        command = [sys.executable, "-m", "gevent.monkey", "--module", "benchmarks.overload.trial"]
        return json.loads(
            subprocess.check_output([*command, json.dumps([*trial, options.seconds])])
        )

    trials = list(trials)
    with ThreadPoolExecutor(jobs or options.jobs) as executor:
        found = dict(zip(trials, executor.map(run, trials), strict=True))
    for trial, figures in found.items():
        if figures["lag"] > LONGEST_LAG:
            print(f"{trial} was short of CPU: calls began {figures['lag']:.3f} s late")
    return found


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)


def peers(options):
    names = [name for name in CLIENTS if name != HTTP2]
    found = run_all(
        product(["steady"], [n for n in names if n != "httpx"], ["even"], LOADS), options
    )
    # With a long queue httpx uses a whole core, which would starve the others.
    found |= run_all(product(["steady"], ["httpx"], ["even"], LOADS), options, jobs=1)
    curves = {n: [found["steady", n, "even", load]["goodput"] for load in LOADS] for n in names}
    header = ["Calls a second offered", *(f"{load * CAPACITY:.0f}" for load in LOADS)]
    table(header, ([name, *(f"{y:.0f}" for y in curve)] for name, curve in curves.items()))
    if options.chart:
        draw(curves, options.chart)
    return True


def workloads(options):
    found = run_all(product(["steady"], OURS, WORK, OVERLOADS), options)
    rows = []
    for work in WORK:
        cells = ([found["steady", name, work, load] for load in OVERLOADS] for name in OURS)
        rows.append([work, *(", ".join(f"{one['goodput']:.0f}" for one in c) for c in cells)])
    table([f"Goodput at {', '.join(map(str, OVERLOADS))} times capacity", *OURS], rows)
    for work in WORK:
        most = max(figures["connects"] for trial, figures in found.items() if trial[2] == work)
        print(f"{work}: at most {most:.1f} connects for 100 calls")
    print()
    return all(figures["goodput"] >= LEAST_GOODPUT for figures in found.values())


def pause(options):
    found = run_all(product(["recovery"], OURS), options)
    seconds = [figures["seconds"] for figures in found.values()]
    table(
        ["After a pause", *OURS], [["Seconds until no call fails", *map("{:.1f}".format, seconds)]]
    )
    return max(seconds) <= LONGEST_RECOVERY


def draw(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    offered = [load * CAPACITY for load in LOADS]
    ideal = [0, CAPACITY, CAPACITY]
    axes.plot([0, CAPACITY, offered[-1]], ideal, color="#dddddd", linewidth=8, label="ideal")
    colours = ("#1b5e20", "#66bb6a", "#1565c0", "#64b5f6", "#ef6c00", "#6a1b9a", "#c62828")
    for (name, curve), colour, marker in zip(curves.items(), colours, "oossv^x", strict=True):
        ours = name in OURS
        style = {"linewidth": 2.5 if ours else 1.2, "zorder": 3 if ours else 2, "markersize": 5}
        label = f"greenpool {name}" if ours else name
        axes.plot(offered, curve, color=colour, marker=marker, label=label, clip_on=False, **style)
    axes.set(xlabel="calls a second offered", ylabel="calls a second that met their deadline")
    axes.set(xlim=(0, offered[-1]), ylim=(0, CAPACITY * 1.2))
    axes.set_title("10 connections, 100 ms a call, a deadline of 1 s", size=10)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    parts = {part.__name__: part for part in (peers, workloads, pause)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="run only this part")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the peers' curves")
    parser.add_argument("--seconds", type=float, default=20, help="counted in each trial (20)")
    parser.add_argument("--jobs", type=int, default=6, help="trials that run at once (6)")
    options = parser.parse_args()
    if options.seconds <= LONGEST_RECOVERY + 1 or options.jobs < 1:
        parser.error(f"--seconds must be over {LONGEST_RECOVERY + 1}, and --jobs at least 1")
    chosen = [options.part] if options.part else parts
    if missed := [name for name in chosen if not parts[name](options)]:
        sys.exit(f"Below the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
