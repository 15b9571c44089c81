"""Run the main faults against greenpool and its peers, and print a Markdown table. Needs Linux."""

import argparse
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from benchmarks.faults.clients import CLIENTS
from benchmarks.faults.scenarios import FAILED, PASSED, SCENARIOS
from tests.support import ROOT

TIME_LIMIT = 120


def trial(fault, client, option=""):
    """Return the verdict, followed by what was seen."""
    print(f"Running {fault} on {client} {option}", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "benchmarks.faults.trial", fault, client, option]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True) as run:
        try:
            output, _ = run.communicate(timeout=TIME_LIMIT)
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)  # with its nginx
            return f"{FAILED} no result in {TIME_LIMIT} s"
    if run.returncode:
        raise RuntimeError(f"{fault} on {client} exited with {run.returncode}")
    verdict, seen = json.loads(output)
    return f"{verdict} {', '.join(seen)}"


def cell(fault, client):
    """Try the client's defaults and, unless they pass, the option that might help."""
    text = trial(fault, client)
    option = SCENARIOS[fault].option
    if not text.startswith(PASSED) and (setting := CLIENTS[client].options.get(option)):
        text += f"<br>With `{setting}`: {trial(fault, client, option)}"
    return text


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("fault", nargs="*", help=f"default: all of {', '.join(SCENARIOS)}")
    parser.add_argument("--client", action="append", choices=CLIENTS, help="default: all")
    options = parser.parse_args()
    if unknown := [name for name in options.fault if name not in SCENARIOS]:
        parser.error(f"no fault named {', '.join(unknown)}; choose from {', '.join(SCENARIOS)}")
    faults, clients = options.fault or list(SCENARIOS), options.client or list(CLIENTS)

    with ThreadPoolExecutor(2) as workers:
        cells = {(f, c): workers.submit(cell, f, c) for f in faults for c in clients}
    rows = [["Fault", *(f"{name} {version(name)}" for name in clients)]]
    rows.append(["---"] * len(rows[0]))
    rows += [[SCENARIOS[f].title, *(cells[f, c].result() for c in clients)] for f in faults]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    ours = [job.result() for (_, client), job in cells.items() if client == "greenpool"]
    if not all(text.startswith(PASSED) for text in ours):
        sys.exit("greenpool did not come through every fault.")


if __name__ == "__main__":
    main()
