"""Run the benchmark suites and print a Markdown table. A missed target is not an error."""

import argparse
import dataclasses
import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import chart, suites
from benchmarks.harness import Row, Settings

ROOT = Path(__file__).resolve().parent.parent
COLUMNS = ("Work", "greenpool", "Peer", "Ratio", "Target", "Result")


def run_suite(name: str, settings: Settings) -> tuple[list[Row], bool]:
    """The rows that the suite yielded, and whether it ran to its end."""
    with tempfile.NamedTemporaryFile("r") as output:
        arguments = [name, json.dumps(dataclasses.asdict(settings)), output.name]
        status = subprocess.call(
            [sys.executable, "-m", "benchmarks.worker", *arguments], cwd=ROOT, stdout=sys.stderr
        )
        return [Row(**json.loads(line)) for line in output], status == 0


def amount(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"


def cells(row: Row) -> list[str]:
    peer = ratio = target = ""
    if row.peer is not None:
        peer = f"{row.peer}: {amount(row.peers[row.peer], row.unit)}"
        others = [
            f"{name}: {amount(cost, row.unit)}"
            for name, cost in row.peers.items()
            if name != row.peer
        ]
        if others:
            peer += f" ({'; '.join(others)})"
        ratio = f"{row.ratio:.2f}x"
    if row.target is not None:
        target = f"at least {row.target:g}x"
    if row.limit is not None:
        target = f"at most {amount(row.limit, row.unit)}"
    result = {True: "met", False: "missed", None: ""}[row.met]
    return [row.work, amount(row.cost, row.unit), peer, ratio, target, result]


def table(rows: list[Row]) -> str:
    lines = [list(COLUMNS), ["---"] * len(COLUMNS), *map(cells, rows)]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def main() -> None:
    known = [m.name for m in pkgutil.iter_modules(suites.__path__) if not m.name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"default: all of {', '.join(known)}")
    parser.add_argument("--quick", action="store_true", help="small batches and few rounds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the headline rows here")
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="select rows by their work")
    options = parser.parse_args()
    if unknown := [name for name in options.suite if name not in known]:
        parser.error(f"no suite named {', '.join(unknown)}; choose from {', '.join(known)}")

    rows: list[Row] = []
    failed = []
    for name in options.suite or known:
        print(f"Running {name} ...", file=sys.stderr, flush=True)
        measured, finished = run_suite(name, Settings(options.quick, options.only))
        rows += measured
        if not finished:
            failed.append(name)

    print(table(rows))
    if options.json:
        records = [{**dataclasses.asdict(row), "ratio": row.ratio, "met": row.met} for row in rows]
        options.json.write_text(json.dumps(records, indent=2) + "\n")
    if options.chart and rows:
        chart.draw(rows, options.chart)
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}")
    if not rows:
        sys.exit("Nothing was measured.")


if __name__ == "__main__":
    main()
