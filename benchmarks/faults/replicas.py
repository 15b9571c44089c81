"""One replica falls sick and then heals. Print, as Markdown, what that costs each client.

It takes about seven minutes on two cores. The replicas share a process with the client, so a trial
at 500 calls a second needs a core to itself, while all those at 20 can run together.
"""

import argparse
import json
import os
import subprocess
import sys
import textwrap
import time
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
#: Trials run together until they add up to this many calls a second for each core.
CALLS_PER_CORE = 500


def seconds_at(rate, options):
    return options.seconds or max(8, 1000 // rate)


def cell(client, fault, rate, size, seconds):
    command = [sys.executable, "-m", "benchmarks.faults.replica_trial", client, fault]
    command += map(str, (rate, size, seconds))
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=False)
    text = "no result: the trial failed" if done.returncode else in_words(**json.loads(done.stdout))
    print(f"{client}, {fault}, {rate} a second, {size} replicas: {text}", file=sys.stderr)
    return text


def in_words(before, lost, failed, back):
    if not before:
        return "no result: the replica had no calls before the fault"
    verdict = PASSED if lost < 0.01 and back is not None else FAILED
    when = "not back" if back is None else f"back in {back} s"
    return f"{verdict} {lost:.2%}, {failed:.2%} failed, {when}"


def run_trials(options):
    cells = {}
    for rate in options.rate:
        with ThreadPoolExecutor(max(options.cores * CALLS_PER_CORE // rate, 1)) as workers:
            # The peers go first, because one that never comes back takes longest.
            for client, size, fault in product(
                options.client[::-1], options.replicas, options.fault
            ):
                if client == "greenpool" or size in options.peers_at:
                    trial = (client, fault, rate, size)
                    cells[trial] = workers.submit(cell, *trial, seconds_at(rate, options))
                    time.sleep(0.5)  # starting up takes more of a core than a light trial does
    return {trial: job.result() for trial, job in cells.items()}


def markdown(cells, options):
    spans = " and ".join(f"{seconds_at(each, options)} s at {each}" for each in options.rate)
    method = (
        "After a few hundred calls, one replica falls sick, and later it heals."
        " Calls go over TLS, arrive at random, and take about"
        " 20 ms. A cell gives the share of calls that failed or reached the sick replica, then the"
        " share that failed, and how soon after healing the replica had half of its share again."
        f" Each is one trial, counted from 2 s after the fault, for {spans} calls a second."
        f" {PASSED} means under 1%, and back within 30 s. A dash was not run."
    )
    rows = [["One replica", "Calls a second", "Replicas", *map(CLIENTS.get, options.client)]]
    rows.append(["---"] * len(rows[0]))
    for case in product(options.fault, options.rate, options.replicas):
        results = (cells.get((client, *case), "-") for client in options.client)
        rows.append([FAULTS[case[0]], *map(str, case[1:]), *results])
    return "\n".join([textwrap.fill(method, 100), "", *(f"| {' | '.join(row)} |" for row in rows)])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.faults.replicas", description=__doc__)
    parser.add_argument("--fault", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--client", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--rate", nargs="+", type=int, default=[20, 500], help="calls a second")
    parser.add_argument("--replicas", nargs="+", type=int, default=[2, 3, 50])
    parser.add_argument("--peers-at", nargs="+", type=int, default=[3], metavar="REPLICAS")
    parser.add_argument("--seconds", type=int, help="default: 1,000 calls' worth, and at least 8")
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    options = parser.parse_args()

    cells = run_trials(options)
    print(markdown(cells, options))
    if not all(text.startswith(PASSED) for key, text in cells.items() if key[0] == "greenpool"):
        sys.exit("greenpool did not come through every fault.")


if __name__ == "__main__":
    main()
