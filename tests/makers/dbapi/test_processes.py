"""Patch order and forking, each in an interpreter of its own."""

import gevent

from tests.support import run_python

PRELUDE = """
import os, sys
from types import SimpleNamespace
import gevent
from gevent import monkey

patch, ca, *places = sys.argv[1:]
if patch == "first":
    monkey.patch_all()
from greenpool import URIPool
from greenpool.makers import DBAPIMaker, transaction
from greenpool.testing import FaultProxy
from tests.drivers import Driver, run
from tests.support import eventually

drivers = [Driver(n, SimpleNamespace(port=int(p))) for n, p in zip(places[::2], places[1::2])]
certs = SimpleNamespace(ca=ca)
if patch == "late":
    monkey.patch_all()
"""

# The proxy runs on this hub, so a driver that blocked the hub at any point would get no answer.
COOPERATES = """
def connect():
    connection = driver.connect(proxy.port, host="localhost", **driver.tls_options(certs))
    run(connection, "SELECT 1")
    return connection

for driver in drivers:
    with FaultProxy("127.0.0.1", driver.server.port) as proxy:
        with transaction(URIPool("app", DBAPIMaker(connect))) as connection:
            print(run(connection, f"SELECT length('{'x' * 5_000_000}')"))
"""

FORKS = """
(driver,) = drivers
port, tls = driver.server.port, driver.tls_options(certs)

def use(pool):
    with pool.connection() as connection:
        return run(connection, driver.session_sql)

def slow_query():
    with pool.connection() as connection:
        run(connection, driver.sleep_sql(0.2))
        return "finished"

def quietly(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error

parent = os.getpid()
proxy = FaultProxy("127.0.0.1", port)
proxy.silence()
connecting = URIPool("app", DBAPIMaker(lambda: driver.connect(proxy.port, **tls)))
pool = URIPool("app", DBAPIMaker(lambda: driver.connect(**tls)))

tokens = [pool.borrow() for _ in range(3)]
sessions = {run(token.raw, driver.session_sql) for token in tokens}
descriptors = [token.connection.fileno() for token in tokens]
borrowed = tokens.pop()
run(borrowed.raw, "CREATE TEMPORARY TABLE kept (n integer)")
run(borrowed.raw, "INSERT INTO kept VALUES (7)")
for token in tokens:
    pool.restore(token)
gevent.spawn(quietly, use, connecting)
eventually(lambda: proxy.accepted)
querying = gevent.spawn(quietly, slow_query)
gevent.sleep(0)

def peers():
    from _socket import dup, socket
    ports = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        try:
            ports.append(socket(fileno=dup(descriptor)).getpeername()[1])
        except (OSError, IndexError):
            pass
    return ports

assert {proxy.port, port} <= set(peers())
child = gevent.fork()
if not child:
    assert not {proxy.port, port} & set(peers()), "the child holds a socket of its parent's"
    assert use(pool) not in sessions
    borrowed.raw.close()
    pool.restore(borrowed)
    pool.close()
    sys.exit(0)

assert os.waitpid(child, 0)[1] == 0
assert querying.get() == "finished"
assert run(borrowed.raw, "SELECT n FROM kept") == 7
assert use(pool) in sessions
print(pool.stats().created, pool.stats().closed)
"""


def test_drivers_cooperate_whenever_gevent_patches(postgres, mariadb, certs):
    places = ("psycopg", postgres.port, "psycopg2", postgres.port, "pymysql", mariadb.port)
    runs = {
        patch: gevent.spawn(run_python, PRELUDE + COOPERATES, patch, certs.ca, *places)
        for patch in ("first", "late", "never")
    }
    gevent.joinall(list(runs.values()))
    outputs = {patch: run.get() for patch, run in runs.items()}
    assert outputs == dict.fromkeys(runs, "5000000\n" * 3)


def test_a_child_is_cut_off_from_idle_borrowed_busy_and_connecting_connections(driver, certs):
    arguments = ("first", certs.ca, driver.name, driver.server.port)
    assert run_python(PRELUDE + FORKS, *arguments) == "3 0\n"


def test_a_driver_that_connect_itself_imports_cooperates_too(mariadb):
    source = """
        import sys, gevent
        from greenpool import URIPool
        from greenpool.makers import DBAPIMaker

        def connect():
            import pymysql
            return pymysql.connect(port=int(sys.argv[1]), user="app", ssl_disabled=True)

        with URIPool("app", DBAPIMaker(connect)).connection() as connection:
            gevent.spawn(print, "meanwhile")
            connection.cursor().execute("SELECT sleep(0.05)")
            print("done", {"psycopg", "psycopg2"} & set(sys.modules))
    """
    assert run_python(source, mariadb.port) == "meanwhile\ndone set()\n"


def test_psycopg2_is_left_alone_until_a_pool_uses_it_and_other_callbacks_go_on(postgres):
    source = """
        import sqlite3, sys
        import gevent, psycopg2, psycopg2.extras
        from psycopg2.extensions import get_wait_callback, set_wait_callback
        from greenpool import URIPool
        from greenpool.makers import DBAPIMaker

        URIPool("other", DBAPIMaker(lambda: sqlite3.connect(":memory:"))).warm()
        assert get_wait_callback() is None

        pool = URIPool("app", DBAPIMaker(lambda: psycopg2.connect(sys.argv[1])))
        pool.warm()
        shared = psycopg2.connect(sys.argv[1])
        queries = [gevent.spawn(shared.cursor().execute, "SELECT pg_sleep(0.01)") for _ in "ab"]
        gevent.joinall(queries, raise_error=True)

        served = set()
        set_wait_callback(lambda raw: served.add(raw) or psycopg2.extras.wait_select(raw))
        with pool.connection() as pooled:
            pooled.cursor().execute("SELECT 1")
        outsider = psycopg2.connect(sys.argv[1])
        print(served == {outsider})
    """
    assert run_python(source, postgres.url) == "True\n"
