"""What the Django backend does under stress, at full scale and on real servers.

    python -m benchmarks.database_scenes [locked] [crowd] [overload] [slow]

Each prints what it saw, and the command fails if that is not what the manual promises. ``slow``
takes five minutes, nearly all of it waiting.
"""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import argparse
import logging
import sys
import time
from contextlib import ExitStack

import django
import gevent
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.db import OperationalError, connections
from django.http import HttpResponse
from django.urls import path
from gevent.pywsgi import WSGIServer

from greenpool.http import Client
from greenpool.testing import FaultProxy
from tests.drivers import Driver, run
from tests.integrations.overload import SERVICE, share_of_capacity_served
from tests.servers.mariadb import MariaDB
from tests.servers.postgres import Postgres

SLOW_QUERY = 300
REQUESTS = 1000


def view(request, alias, number):
    """A query, a second's wait as if for an API, and another query."""
    first = run(connections[alias], f"SELECT {number}")
    gevent.sleep(1)
    return HttpResponse(str(run(connections[alias], f"SELECT {first} + 1")))


urlpatterns = [path("<alias>/<int:number>", view)]


def timed(alias, sql):
    """Return how long a query took, and its error if it had one."""
    started = time.monotonic()
    try:
        run(connections[alias], sql)
    except OperationalError as error:
        return time.monotonic() - started, error
    return time.monotonic() - started, None


def locked(driver, proxies):
    """100 writes to a locked table, each given up after 0.1 s, on a pool of 5."""

    def write():
        connection = connections[f"{driver.name}-five"]
        connection.ensure_connection()
        with gevent.Timeout(0.1, False):
            run(connection, "INSERT INTO writes VALUES (1)")

    driver.admin("CREATE TABLE writes (n integer)")
    most = 0
    with driver.locking("writes"):
        writers = [gevent.spawn(write) for _ in range(100)]
        while not all(writer.dead for writer in writers):
            most = max(most, driver.running("INSERT INTO writes"))
        gevent.joinall(writers, raise_error=True)
        gevent.sleep(1)
    gevent.sleep(1)
    landed = driver.admin("SELECT count(*) FROM writes")
    print(f"{driver.name}: at most {most} statements ran at once, and {landed} writes landed")
    return 0 < most <= 5 and not landed


def slow(driver, proxies):
    """A five-minute query, beside two that meet silence."""

    def silent(kind):
        run(connections[f"{driver.name}-{kind}"], "SELECT 1")
        proxies[kind].silence()
        if kind == "reachable":
            proxies[kind].heal()  # for new connections only
        seconds, error = timed(f"{driver.name}-{kind}", "SELECT 1")
        print(f"{driver.name}: silent and {kind}: failed after {seconds:.1f} s: {error}")
        return error is not None and seconds < 30

    others = [gevent.spawn(silent, kind) for kind in proxies]
    seconds, error = timed(driver.name, driver.sleep_sql(SLOW_QUERY))
    print(f"{driver.name}: a slow query took {seconds:.0f} s: {error or 'it finished'}")
    return all(other.get() for other in others) and error is None and seconds >= SLOW_QUERY


def crowd(driver, proxies):
    """1,000 HTTP requests at once, which each wait a second, on 10 connections."""
    alias = f"{driver.name}-releasing"
    server = WSGIServer(("127.0.0.1", 0), WSGIHandler(), backlog=REQUESTS, log=None)
    server.start()
    with Client(f"http://127.0.0.1:{server.server_port}", max_size=REQUESTS) as client:
        started = time.monotonic()
        calls = [gevent.spawn(client.get, f"/{alias}/{n}") for n in range(REQUESTS)]
        right = sum(call.get().text == str(n + 1) for n, call in enumerate(calls))
        seconds = time.monotonic() - started
    server.stop()
    made = connections[alias].uri_pool.stats().created
    print(f"{driver.name}: {right} of {REQUESTS} right, in {seconds:.1f} s, on {made} connections")
    # Had each request kept its connection, this would have taken 100 s.
    return right == REQUESTS and made <= 10 and seconds < 20


def overload(driver, proxies):
    """Twice what a pool of 5 can serve, with each caller under a one-second gevent.Timeout."""

    def call():
        run(connections[alias], driver.sleep_sql(SERVICE))

    alias = f"{driver.name}-five"
    before = connections[alias].uri_pool.stats()
    share = share_of_capacity_served(call, 5, OperationalError, deadline=1, seconds=5)
    after = connections[alias].uri_pool.stats()
    loans, connects = after.borrows - before.borrows, after.created - before.created
    print(f"{driver.name}: {share:.0%} of capacity, with {connects} connects for {loans} loans")
    return share >= 0.9 and connects < loans / 20


def aliases(driver, proxies):
    backend = "mysql" if driver.is_mysql else "postgresql"

    def database(port=driver.server.port, **pool):
        return {
            "ENGINE": f"greenpool.integrations.django.{backend}",
            "OPTIONS": {"ssl_disabled": True} if driver.is_mysql else {"sslmode": "disable"},
            "NAME": "app",
            "USER": "app",
            "HOST": "127.0.0.1",
            "PORT": port,
            "POOL": pool,
        }

    return {
        driver.name: database(),
        f"{driver.name}-five": database(max_size=5),
        f"{driver.name}-releasing": database(release="transaction"),
        **{f"{driver.name}-{kind}": database(proxy.port) for kind, proxy in proxies.items()},
    }


def main():
    scenes = {scene.__name__: scene for scene in (locked, crowd, overload, slow)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenes", nargs="*", metavar="|".join(scenes), default=list(scenes))
    chosen = parser.parse_args().scenes
    if unknown := set(chosen) - set(scenes):
        parser.error(f"there is no scene {unknown.pop()!r}")
    logging.getLogger("greenpool").setLevel(logging.ERROR)  # the faults are on purpose
    with ExitStack() as stack:
        databases, stages = {"default": {}}, []
        for name, server in (("psycopg", Postgres()), ("pymysql", MariaDB())):
            driver = Driver(name, stack.enter_context(server))
            proxies = {
                kind: stack.enter_context(FaultProxy(server.host, server.port))
                for kind in ("reachable", "unreachable")
            }
            databases |= aliases(driver, proxies)
            stages.append((driver, proxies))
        settings.configure(DATABASES=databases, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
        django.setup()
        passed = []
        for scene in map(scenes.get, chosen):
            print(scene.__doc__)
            if scene is slow:
                passed += [job.get() for job in [gevent.spawn(slow, *stage) for stage in stages]]
            else:
                passed += [scene(*stage) for stage in stages]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
