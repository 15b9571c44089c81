"""DBAPIMaker, GreenPool and the Django backend, beside psycopg_pool and SQLAlchemy's QueuePool."""

import logging
import statistics
import time
from contextlib import ExitStack, suppress
from functools import partial

import django
import gevent
import psycopg_pool
import sqlalchemy
from django.conf import settings
from django.db import connections
from gevent.event import Event
from sqlalchemy import event
from sqlalchemy.pool import QueuePool

from benchmarks.harness import Row, compare, concurrently, measure, scaled, wanted
from greenpool import PoolError, URIPool
from greenpool.integrations.sqlalchemy import GreenPool
from greenpool.makers import DBAPIMaker, transaction
from greenpool.testing import FaultProxy
from tests.drivers import Driver
from tests.drivers import run as select
from tests.servers.mariadb import MariaDB
from tests.servers.postgres import Postgres

SIZE = 10
CROWDS = {"1 greenlet": 1, "50 greenlets": 50}
#: The peers under SQLAlchemy and Django never reset a session.
RESETS = {False: ", no reset", True: ", only greenpool resets"}
CONNECT_TIMEOUT = 1
READ_TIMEOUT = 2


def check(connection, number):
    if select(connection, f"SELECT {number}") != number:
        raise AssertionError("a wrong reply")


def batch(operation, total, greenlets):
    return lambda: concurrently(greenlets, scaled(total), operation)


def bare_pools(driver, stack):
    """Each pool's borrow, its way to the connection, and its restore. All are under autocommit,
    and none resets the session.
    """
    connect = partial(driver.connect, autocommit=True)
    ours = stack.enter_context(
        URIPool("app", DBAPIMaker(connect, reset_session=False), max_size=SIZE)
    )
    # At its fastest: it neither checks a connection nor rolls it back.
    queue = QueuePool(connect, pool_size=SIZE, max_overflow=0, reset_on_return=None, use_lifo=True)
    stack.callback(queue.dispose)
    pools = {
        "greenpool": (ours.borrow, lambda token: token.raw, ours.restore),
        "QueuePool": (queue.connect, lambda proxy: proxy.dbapi_connection, lambda p: p.close()),
    }
    if driver.name == "psycopg":
        options = {"autocommit": True, "sslmode": "disable"}
        theirs = psycopg_pool.ConnectionPool(
            driver.server.url, kwargs=options, min_size=SIZE, open=False
        )
        stack.enter_context(theirs).wait()
        pools["psycopg_pool"] = (theirs.getconn, lambda raw: raw, theirs.putconn)
    return pools


def time_in_pool(borrow, unwrap, restore):
    """Median microseconds in borrow and restore around a real query.

    With one greenlet neither yields. The CPU clock costs more to read than they take, so this is
    wall time, and the median leaves out the calls during which another process had the CPU.
    """
    clock, samples = time.perf_counter, []
    for number in range(scaled(2000)):
        start = clock()
        loan = borrow()
        borrowing = clock() - start
        check(unwrap(loan), number)
        start = clock()
        restore(loan)
        samples.append(clock() - start + borrowing)
    return statistics.median(samples) * 1e6


def overhead(work, pools):
    if not wanted(work):
        return None
    rounds = [{name: time_in_pool(*pool) for name, pool in pools.items()} for _ in range(8)]
    costs = {name: statistics.median(costs[name] for costs in rounds[1:]) for name in pools}
    ours = costs.pop("greenpool")
    return Row(work, ours, "µs", costs, min(costs, key=costs.get), target=1.8)


def whole_query(borrow, unwrap, restore, number):
    loan = borrow()
    check(unwrap(loan), number)
    restore(loan)


def bare(driver):
    with ExitStack() as stack:
        pools = bare_pools(driver, stack)
        yield overhead(f"Pool overhead per SELECT, {driver.name}", pools)
        work = {name: batch(partial(whole_query, *pool), 3000, 50) for name, pool in pools.items()}
        yield compare(f"SELECT, {driver.name}, 50 greenlets", work.pop("greenpool"), work)


def reset_by_hand(driver, connection):
    """What a careful user of another pool would write, with the driver's means."""
    if driver.is_mysql:
        connection._execute_command(0x1F, "")  # COM_RESET_CONNECTION, which PyMySQL does not offer
        connection._read_ok_packet()
        select(connection, "SET NAMES utf8mb4, autocommit = 0")
        connection.select_db("app")
    else:
        # Not DISCARD ALL, which would cost psycopg its prepared statements.
        connection.autocommit = True
        connection.execute(
            "RESET ALL; SET SESSION AUTHORIZATION DEFAULT; CLOSE ALL; UNLISTEN *; DISCARD TEMP;"
            " DISCARD SEQUENCES; SELECT pg_advisory_unlock_all()",
            prepare=False,
        )
        connection.autocommit = False


def peers_for_transactions(driver, stack, hook):
    """Each peer's way to run one transaction, with or without a hook that resets the session."""

    def through_queue(number):
        proxy = queue.connect()
        check(proxy.dbapi_connection, number)
        proxy.commit()
        proxy.close()

    def through_psycopg_pool(number):
        with theirs.connection() as connection:
            check(connection, number)

    queue = QueuePool(
        driver.connect, pool_size=SIZE, max_overflow=0, reset_on_return=None, use_lifo=True
    )
    stack.callback(queue.dispose)
    if hook:
        event.listen(queue, "reset", lambda connection, *_: hook(connection))
    if driver.is_mysql:
        return {"QueuePool": through_queue}
    theirs = psycopg_pool.ConnectionPool(
        driver.server.url, kwargs={"sslmode": "disable"}, min_size=SIZE, reset=hook, open=False
    )
    stack.enter_context(theirs).wait()
    return {"QueuePool": through_queue, "psycopg_pool": through_psycopg_pool}


def short_transactions(driver):
    def ours(number):
        with transaction(pool) as connection:
            check(connection, number)

    for peers_do, hook, target in (
        ("reset by a hook", partial(reset_by_hand, driver), 1.3),
        ("do not reset", None, 0.9),
    ):
        with ExitStack() as stack:
            pool = stack.enter_context(URIPool("app", DBAPIMaker(driver.connect), max_size=SIZE))
            peers = peers_for_transactions(driver, stack, hook)
            for crowd, greenlets in CROWDS.items():
                yield compare(
                    f"Transaction with the session reset, {driver.name}, {crowd}; peers {peers_do}",
                    batch(ours, 500, greenlets),
                    {name: batch(peer, 500, greenlets) for name, peer in peers.items()},
                    target=target,
                    headline=greenlets > 1,
                )


def through_sqlalchemy(driver):
    statement = sqlalchemy.text("SELECT 0 + :number")

    def query(engine, number):
        with engine.connect() as connection:
            if connection.scalar(statement, {"number": number}) != number:
                raise AssertionError("a wrong reply")

    make = partial(sqlalchemy.create_engine, driver.url(), pool_size=SIZE, max_overflow=0)
    theirs = make(pool_use_lifo=True)
    for reset_session, note in RESETS.items():
        ours = make(poolclass=GreenPool, reset_session=reset_session)
        for crowd, greenlets in CROWDS.items():
            yield compare(
                f"SELECT through SQLAlchemy, {driver.name}, {crowd}{note}",
                batch(partial(query, ours), 1000, greenlets),
                {"QueuePool": batch(partial(query, theirs), 1000, greenlets)},
                target=None if reset_session else 1,
                rounds=11,
            )
        ours.dispose()
    theirs.dispose()


def through_django(server):
    shared = {"NAME": "app", "USER": "app", "HOST": server.host, "PORT": server.port}
    ours = {
        **shared,
        "ENGINE": "greenpool.integrations.django.postgresql",
        "OPTIONS": {"sslmode": "disable"},
    }
    settings.configure(
        DATABASES={
            "default": {**ours, "POOL": {"max_size": SIZE}},
            "no reset": {**ours, "POOL": {"max_size": SIZE, "reset_session": False}},
            "stock": {
                **shared,
                "ENGINE": "django.db.backends.postgresql",
                "OPTIONS": {"sslmode": "disable", "pool": {"min_size": SIZE}},
            },
        }
    )
    django.setup()

    def request(alias, number):
        check(connections[alias], number)
        connections[alias].close_if_unusable_or_obsolete()  # as the end of a request does

    def in_new_greenlet(alias, number):
        gevent.spawn(request, alias, number).get()

    for work, operation, greenlets in (
        ("1 greenlet", request, 1),
        ("50 greenlets", request, 50),
        ("a greenlet per request", in_new_greenlet, 50),
    ):
        for reset_session, note in RESETS.items():
            alias = "default" if reset_session else "no reset"
            yield compare(
                f"SELECT through Django, {work}{note}",
                batch(partial(operation, alias), 1000, greenlets),
                {"Django's pool": batch(partial(operation, "stock"), 1000, greenlets)},
                target=None if reset_session else 1,
                rounds=11,
            )
    for alias in connections:
        connections[alias].close_pool()


def recovery(driver, *, warm, callers):
    """Seconds from healing to the first answer, when it heals just after everything has stuck."""
    answered = Event()

    def keep_trying():
        while True:
            with suppress(PoolError, driver.module.OperationalError), pool.connection() as raw:
                check(raw, 7)
                answered.set()
            gevent.sleep(0.01)

    with FaultProxy(driver.server.host, driver.server.port) as proxy:
        maker = DBAPIMaker(partial(driver.connect, proxy.port), read_timeout=READ_TIMEOUT)
        with URIPool("app", maker, max_size=SIZE, connect_timeout=CONNECT_TIMEOUT) as pool:
            for token in [pool.borrow() for _ in range(SIZE if warm else 0)]:
                pool.restore(token)
            gevent.sleep(0.1)  # for the resets to be answered
            proxy.silence()
            crowd = [gevent.spawn(keep_trying) for _ in range(callers)]
            gevent.sleep(0.05)
            proxy.heal()
            healed = time.monotonic()
            try:
                if not answered.wait(30):
                    raise AssertionError("service did not come back")
                return time.monotonic() - healed
            finally:
                gevent.killall(crowd)


def outages(driver):
    for work, warm, callers, timeout in (
        (f"every connect stuck, connect_timeout={CONNECT_TIMEOUT}", False, 50, CONNECT_TIMEOUT),
        (f"every query stuck, read_timeout={READ_TIMEOUT}", True, 50, READ_TIMEOUT),
        (f"idle connections silent, read_timeout={READ_TIMEOUT}", True, 1, READ_TIMEOUT),
    ):
        take = partial(recovery, driver, warm=warm, callers=callers)
        yield measure(f"Recovery, {driver.name}, {work}", take, "s", limit=timeout + 1)


def run():
    logging.getLogger("greenpool").setLevel(logging.ERROR)  # the outages are on purpose
    with Postgres() as postgres, MariaDB() as mariadb:
        drivers = [Driver("psycopg", postgres), Driver("pymysql", mariadb)]
        for driver in drivers:
            yield from bare(driver)
            yield from short_transactions(driver)
            yield from through_sqlalchemy(driver)
        yield from through_django(postgres)
        for driver in drivers:
            yield from outages(driver)
