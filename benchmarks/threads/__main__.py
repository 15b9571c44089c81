"""Measure the pool under native threads, and print Markdown tables."""

import argparse
import json
import os
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from greenpool import URIPool
from greenpool.testing import MockMaker
from tests.servers import Certificates, Nginx
from tests.servers.postgres import Postgres
from tests.servers.process import Server
from tests.support import ROOT

SLOTS, HOLD = 10, 0.01
SERVERS = {
    "runserver": "django runserver {} --noreload --settings=benchmarks.threads.django_site",
    "flask run": "flask --app=benchmarks.threads.flask_app run --port={}",
}


class DevelopmentServer(Server):
    def __init__(self, name, **variables):
        super().__init__()
        self._name = name
        self._variables = {"PYTHONPATH": ROOT, **variables}

    def command(self):
        return [
            *("sh", "-c", 'ulimit -n 1024 && exec env "$@"', "sh"),
            *(f"{name}={value}" for name, value in self._variables.items()),
            *(sys.executable, "-m", *SERVERS[self._name].format(self.port).split()),
        ]

    def usage(self):
        """Return its descriptors and resident MiB, once its last threads have ended."""
        time.sleep(0.5)
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return len(os.listdir(f"/proc/{self.pid}/fd")), pages * os.sysconf("SC_PAGESIZE") / 2**20

    def visit(self, count):
        def get(_):
            with urllib.request.urlopen(f"http://{self.host}:{self.port}/", timeout=30) as reply:
                return json.load(reply)

        with ThreadPoolExecutor(8) as visitors:
            return list(visitors.map(get, range(count)))


def development_servers(requests):
    """Any failed request ends the run with its error."""
    print("| Server | Descriptors | Resident MiB | Connections: GreenPool, Client, Adapter |")
    print("| --- | --- | --- | --- |")
    with Certificates() as certs, Nginx(certs) as nginx, Postgres() as postgres:
        database = postgres.url.replace("postgresql:", "postgresql+psycopg:")
        for name in SERVERS:
            upstream = f"{nginx.url}/users"
            with DevelopmentServer(name, DATABASE_URL=database, UPSTREAM_URL=upstream) as server:
                replies = server.visit(requests // 5)
                early = server.usage()
                replies += server.visit(requests - len(replies))
                late = server.usage()
            backends, by_client, by_adapter = zip(*replies, strict=True)
            print(
                f"| `{name}` | {early[0]}, then {late[0]} | {early[1]:.1f}, then {late[1]:.1f}"
                f" | {len(set(backends))}, {max(by_client)}, {max(by_adapter)} |"
            )


def busy_threads(count, seconds):
    def work(number):
        while time.monotonic() < end:
            with pool.connection():
                time.sleep(HOLD)
            loans[number] += 1

    pool, loans = URIPool("mock://a", MockMaker(connect_time=0.02), max_size=SLOTS), [0] * count
    threads = [threading.Thread(target=work, args=(number,)) for number in range(count)]
    began = time.monotonic()
    end = began + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    share = sum(loans) * HOLD / SLOTS / (time.monotonic() - began)
    print(f"| {count} | {share:.0%} | {pool.stats().created} | {min(loans)} to {max(loans)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("--requests", type=int, default=5000, help="through each server")
    parser.add_argument("--seconds", type=float, default=5, help="for each count of threads")
    options = parser.parse_args()
    development_servers(options.requests)
    print("\n| Threads | Share of the ideal loans | Connects | Loans for each thread |")
    print("| --- | --- | --- | --- |")
    for threads in 11, 50, 300:
        busy_threads(threads, options.seconds)
