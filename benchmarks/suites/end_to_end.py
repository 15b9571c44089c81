"""A whole application under load: one gunicorn worker, driven by wrk, stock against greenpool.

These are wall-clock figures, and wrk and the three servers share the machine with the worker.
"""

import json
import statistics
import subprocess
from contextlib import ExitStack

import psycopg
import redis

from benchmarks.harness import Row, settings, wanted
from tests.servers import Certificates, Nginx, Redis
from tests.servers.gunicorn import Gunicorn
from tests.servers.postgres import Postgres
from tests.servers.process import find_program

WORK = "End to end: a Flask view with Redis, PostgreSQL and HTTP"
CONNECTIONS = 50
PRODUCTS = 1000
#: wrk calls this when it has finished.
REPORT = """
done = function(summary, latency)
    local errors = summary.errors
    print(string.format("[%f, %f, %d]", summary.requests * 1e6 / summary.duration,
        latency:percentile(99) / 1000,
        errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


def start_backends(stack):
    """Start and fill the three servers, and return what the app needs to find them."""
    certs = stack.enter_context(Certificates())
    cache, database, upstream = map(stack.enter_context, (Redis(certs), Postgres(), Nginx(certs)))
    with redis.Redis.from_url(cache.url) as client:
        client.mset({f"session:{number}": f"user {number}" for number in range(PRODUCTS)})
    with psycopg.connect(database.url) as connection:
        connection.execute("CREATE TABLE products (id int PRIMARY KEY, name text)")
        fill = "INSERT INTO products SELECT n, 'product ' || n FROM generate_series(0, %s) n"
        connection.execute(fill, [PRODUCTS])
    postgres = database.url.replace("postgresql:", "postgresql+psycopg:")
    return {
        "REDIS": cache.url,
        "POSTGRES": postgres,
        "UPSTREAM": upstream.url,
        "PRODUCTS": PRODUCTS,
    }


def load(app, seconds):
    """Return the requests a second, and the 99th percentile of latency in milliseconds."""
    command = [find_program("wrk", "wrk"), "--threads=1", f"--connections={CONNECTIONS}"]
    command += [f"--duration={seconds}", "--timeout=10", f"--script={app.write('end.lua', REPORT)}"]
    output = subprocess.check_output([*command, f"http://{app.host}:{app.port}/"], text=True)
    rate, p99, errors = json.loads(output.splitlines()[-1])
    if errors:
        raise AssertionError(f"{errors} requests failed:\n{app.log()[-2000:]}")
    return rate, p99


def run():
    if not wanted(WORK):
        return
    seconds, rounds = (2, 3) if settings.quick else (5, 5)
    with ExitStack() as stack:
        backends = start_backends(stack)
        apps = {
            pools: stack.enter_context(
                Gunicorn("benchmarks.shop:app", "--workers=1", POOLS=pools, **backends)
            )
            for pools in ("stock", "drop-in", "client")
        }
        for app in apps.values():
            load(app, 2)  # which also waits for the worker to start
        samples = {pools: [] for pools in apps}
        for _ in range(rounds):
            for pools, app in apps.items():
                samples[pools].append(load(app, seconds))
    medians = {
        pools: [statistics.median(figures) for figures in zip(*taken, strict=True)]
        for pools, taken in samples.items()
    }
    stock_rate, stock_p99 = medians["stock"]
    for pools, work in {"drop-in": WORK, "client": f"{WORK}, through Client"}.items():
        rate, p99 = medians[pools]
        yield Row(work, rate, "requests/s", {"stock": stock_rate}, "stock", target=1, headline=True)
        yield Row(f"{work}: p99", p99, "ms", {"stock": stock_p99}, "stock", target=1)
