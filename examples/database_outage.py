"""A network outage between an application and its database, and recovery with no restart.

    python examples/database_outage.py postgresql://app@127.0.0.1:5432/app
    python examples/database_outage.py mysql://app@127.0.0.1:3306/app

Twenty greenlets query through a FaultProxy, which goes silent and then heals. Connections that
were open or opening in between never answer again, as when a firewall has forgotten them. A pool
with one unbounded read stays dead after that. The only statement that is sent is a SELECT.

It needs the ``psycopg`` or the ``pymysql`` extra.
"""

import argparse
import time
from collections import Counter
from urllib.parse import unquote, urlsplit

import gevent

from greenpool import PoolError, URIPool
from greenpool.makers import DBAPIMaker
from greenpool.testing import FaultProxy

CALLERS = 20
PORTS = {"postgresql": 5432, "postgres": 5432, "mysql": 3306}


def driver_for(url, proxy):
    """Return the driver, and a function that connects to ``url`` by way of the proxy."""
    if url.scheme == "mysql":
        import pymysql

        return pymysql, lambda: pymysql.connect(
            host=proxy.host,
            port=proxy.port,
            user=unquote(url.username or ""),
            password=unquote(url.password or ""),
            database=url.path[1:],
        )
    import psycopg

    return psycopg, lambda: psycopg.connect(url.geturl(), host=proxy.host, port=proxy.port)


def keep_querying(pool, driver, outcomes):
    while True:
        try:
            with pool.connection() as connection, connection.cursor() as cursor:
                cursor.execute("SELECT 1")
                cursor.fetchone()
            outcomes["ok"] += 1
        except (PoolError, driver.OperationalError) as error:
            outcomes[type(error).__name__] += 1
        gevent.sleep(0.01)


def replay(pool, proxy, driver, seconds):
    outcomes = Counter()

    def report(phase):
        counts = ", ".join(f"{count} {name}" for name, count in sorted(outcomes.items()))
        print(f"{phase:8} {counts or 'every caller is waiting'}  {pool!r}")
        outcomes.clear()

    pool.warm()
    callers = [gevent.spawn(keep_querying, pool, driver, outcomes) for _ in range(CALLERS)]
    try:
        gevent.sleep(seconds / 4)
        report("traffic")

        proxy.silence()
        gevent.sleep(seconds)
        while outcomes.keys() <= {"ok"}:  # a short outage lasts until some caller has noticed it
            gevent.sleep(0.01)
        report("silence")

        proxy.heal()
        healed = time.monotonic()
        with gevent.Timeout(60, SystemExit("Service did not come back.")):
            while not outcomes["ok"]:
                gevent.sleep(0.01)
        recovery = time.monotonic() - healed
        gevent.sleep(seconds / 4)
        report("healed")
        print(f"Service was back {recovery:.2f} s after the network.")
    finally:
        gevent.killall(callers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", type=urlsplit, help="postgresql://... or mysql://...")
    parser.add_argument("--outage", type=float, default=5, help="seconds of silence, at least")
    parser.add_argument("--connect-timeout", type=float, default=1)
    parser.add_argument("--read-timeout", type=float, default=2)
    options = parser.parse_args()
    url = options.url
    if url.scheme not in PORTS or not url.hostname:
        parser.error("the URL must look like postgresql://user@host/name or mysql://user@host/name")

    with FaultProxy(url.hostname, url.port or PORTS[url.scheme]) as proxy:
        driver, connect = driver_for(url, proxy)
        maker = DBAPIMaker(connect, read_timeout=options.read_timeout)
        with URIPool("database", maker, connect_timeout=options.connect_timeout) as pool:
            replay(pool, proxy, driver, options.outage)


if __name__ == "__main__":
    main()
