"""One replica falls sick and then heals. Print a Markdown table of what that costs each client.

A cell gives the share of calls that failed or reached the sick replica, from 2 s after the fault,
then the share that failed, and how soon after healing the replica had half of its share again.
At 500 calls a second, give each job a core: the replicas share a process with the client.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from benchmarks.faults.scenarios import FAILED, PASSED
from tests.support import ROOT

CLIENTS = {"greenpool": "greenpool", "requests": "requests", "haproxy": "requests through HAProxy"}
FAULTS = {
    "tls-hang": "Hangs in TLS",
    "tls-reset": "Resets in TLS",
    "hang": "Hangs on requests",
    "503": "Answers 503",
    "slow": "Is ten times slower",
}


def cell(client, fault, rate, size, seconds):
    print(f"Running {fault} on {client}: {rate} a second, {size} replicas", file=sys.stderr)
    command = [sys.executable, "-m", "benchmarks.faults.replica_trial", client, fault]
    command += map(str, (rate, size, seconds))
    seen = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    passed = seen["lost"] < 0.01 and seen["back"] is not None and seen["back"] <= 30
    back = "not back" if seen["back"] is None else f"back in {seen['back']} s"
    text = f"{PASSED if passed else FAILED} {seen['lost']:.1%}, {seen['failed']:.1%} failed, {back}"
    return text if seen["before"] else "no result: the replica had no calls before the fault"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.faults.replicas", description=__doc__)
    parser.add_argument("--fault", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--client", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--rate", nargs="+", type=int, default=[20, 500], help="calls a second")
    parser.add_argument("--replicas", nargs="+", type=int, default=[2, 3, 50])
    parser.add_argument("--seconds", type=int, default=30, help="how long the fault is measured")
    parser.add_argument("--jobs", type=int, default=2, help="trials to run at once")
    options = parser.parse_args()

    cases = list(product(options.fault, options.rate, options.replicas))
    with ThreadPoolExecutor(options.jobs) as workers:
        cells = {
            (client, case): workers.submit(cell, client, *case, options.seconds)
            for case, client in product(cases, options.client)
        }
    rows = [["One replica", "Calls a second", "Replicas", *map(CLIENTS.get, options.client)]]
    rows.append(["---"] * len(rows[0]))
    for case in cases:
        results = (cells[client, case].result() for client in options.client)
        rows.append([FAULTS[case[0]], *map(str, case[1:]), *results])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    ours = [job.result() for (client, _), job in cells.items() if client == "greenpool"]
    if not all(text.startswith(PASSED) for text in ours):
        sys.exit("greenpool did not come through every fault.")


if __name__ == "__main__":
    main()
