"""Abandoned statements are stopped on the server, and slow ones are told from silent ones."""

import math
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import gevent
import pytest

from greenpool.makers.dbapi import monitor, set_read_timeout
from tests.drivers import Driver, only, run
from tests.support import eventually, run_python


@pytest.fixture(autouse=True)
def patient_cancels(driver, monkeypatch):
    monkeypatch.setattr(monitor, "CANCEL_WITHIN", 10)
    monkeypatch.setattr(monitor, "REACH_WITHIN", 10)


def write_until_killed(driver, pool, table):
    """Start a write that must wait for a lock, and kill it once the server has it."""

    def write():
        with pool.connection() as connection:
            run(connection, f"INSERT INTO {table} VALUES (1)")

    writer = gevent.spawn(write)
    eventually(lambda: driver.running(f"INSERT INTO {table}"))
    writer.kill()


def test_the_cap_holds_on_the_server_and_no_abandoned_write_lands(driver, table, make_pool):
    def write(number):
        with suppress(driver.module.OperationalError), pool.connection() as connection:
            if number % 2:
                set_read_timeout(connection, 0.02)
            with gevent.Timeout(0.03, False):
                run(connection, f"INSERT INTO {table} VALUES ({number})")

    pool = make_pool(lambda: driver.connect(autocommit=True), max_size=2)
    counts = []
    with driver.locking(table):
        writers = [gevent.spawn(write, number) for number in range(8)]
        while len(gevent.wait(writers, timeout=0.02)) < len(writers):
            counts.append(driver.running(f"INSERT INTO {table}"))
        with pool.borrow(), pool.borrow():
            assert not driver.running(f"INSERT INTO {table}")
    assert max(counts, default=0) <= 2
    assert driver.admin(f"SELECT count(*) FROM {table}") == 0


def test_the_caller_leaves_at_once_and_the_slot_waits_for_the_cancel(
    driver, table, make_pool, network, certs
):
    options = {"autocommit": True, "host": "localhost", **driver.tls_options(certs)}
    pool = make_pool(lambda: driver.connect(network.port, **options))
    with driver.locking(table):
        with pool.connection() as connection:
            query = gevent.spawn(run, connection, f"INSERT INTO {table} VALUES (1)")
            eventually(lambda: driver.running(f"INSERT INTO {table}"))
            network.refuse()
            query.kill()
        waiter = gevent.spawn(pool.borrow)
        assert not waiter.join(0.05) and not waiter.dead
        assert driver.running(f"INSERT INTO {table}")
        network.heal()
        with waiter.get():
            assert not driver.running(f"INSERT INTO {table}")


def test_a_thread_that_never_yields_again_still_has_its_statement_cancelled(
    driver, table, make_pool
):
    def write():
        with suppress(driver.module.OperationalError), pool.connection() as connection:
            set_read_timeout(connection, 0.05)
            run(connection, f"INSERT INTO {table} VALUES (1)")
        failed.set()
        finish.wait(20)

    pool = make_pool(lambda: driver.connect(autocommit=True))
    failed, finish = threading.Event(), threading.Event()
    thread = threading.Thread(target=write)
    with driver.locking(table):
        thread.start()
        try:
            eventually(failed.is_set)
            with pool.connection(timeout=10):
                assert not driver.running(f"INSERT INTO {table}")
        finally:
            finish.set()
            thread.join()


@only("psycopg")
def test_a_program_that_exits_on_a_timeout_leaves_nothing_running(driver, table):
    source = """
        import sys, gevent, psycopg
        from greenpool import URIPool
        from greenpool.makers import DBAPIMaker

        pool = URIPool("app", DBAPIMaker(lambda: psycopg.connect(sys.argv[1], autocommit=True)))
        token = pool.borrow()
        with gevent.Timeout(0.05, False):
            token.raw.execute(sys.argv[2])
    """
    with driver.locking(table):
        run_python(source, driver.server.url, f"INSERT INTO {table} VALUES (1)")
        assert not driver.running(f"INSERT INTO {table}")


@only("psycopg")
def test_a_program_exits_cleanly_while_a_cancel_is_stuck(driver):
    source = """
        import sys, gevent, psycopg
        from greenpool import URIPool
        from greenpool.makers.dbapi import DBAPIMaker, monitor
        from greenpool.testing import FaultProxy

        monitor._EXIT_WITHIN = 0.5
        proxy = FaultProxy("127.0.0.1", int(sys.argv[1]))
        url = f"postgresql://app@127.0.0.1:{proxy.port}/app?sslmode=disable"
        token = URIPool("app", DBAPIMaker(lambda: psycopg.connect(url))).borrow()
        proxy.silence()
        with gevent.Timeout(0.01, False):
            token.raw.execute("SELECT 1")
        monitor._finish()
        print(token.connection.group.monitor.threads)
    """
    assert run_python(source, driver.server.port) == "0\n"


@only("psycopg")
def test_a_statement_that_ignores_its_cancel_loses_its_session(driver, make_pool):
    stubborn = """DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(9);
        EXCEPTION WHEN query_canceled THEN END; END LOOP; END $$"""
    with make_pool().connection() as connection:
        query = gevent.spawn(run, connection, stubborn)
        eventually(lambda: driver.running("DO"))
        query.kill()
    eventually(lambda: not driver.running("DO"))


def test_another_server_is_neither_believed_nor_told_to_end_a_session(driver, make_pool):
    with make_pool().borrow() as token:
        session = token.connection.identify()
        elsewhere = replace(session, **{"server" if driver.is_mysql else "server_started": "1"})
        with closing(session.connect()) as extra:
            assert not elsewhere.is_stalled(extra) and not elsewhere.end(extra)
            assert run(token.raw, "SELECT 7") == 7
            eventually(lambda: session.is_stalled(extra))
            eventually(lambda: session.end(extra))
        with pytest.raises(driver.module.Error):
            run(token.raw, "SELECT 7")


@pytest.mark.usefixtures("ask_soon")
class TestWithNoReadTimeout:
    @pytest.fixture
    def pool(self, driver, make_pool, network):
        connect = partial(driver.connect, network.port, autocommit=True)
        yield make_pool(connect, read_timeout=math.inf, max_size=3)
        eventually(lambda: not monitor.is_cancelling())  # while the proxy is still there

    def test_slow_queries_finish_with_one_extra_connection(self, driver, table, pool, network):
        def write(number):
            with pool.connection() as connection:
                run(connection, f"INSERT INTO {table} VALUES ({number})")

        def asked_often():
            # The proxy may not have seen the last extra connection end.
            assert network.open <= 3 + 2
            return network.accepted > 3 + 6

        with driver.locking(table):
            writers = [gevent.spawn(write, number) for number in range(3)]
            eventually(asked_often)
        gevent.joinall(writers, raise_error=True)

    def test_a_refusal_of_the_extra_connection_cuts_nothing(self, driver, pool, network):
        with pool.connection() as connection:
            network.refuse()
            run(connection, driver.sleep_sql(0.3))

    @pytest.mark.parametrize("reachable", [True, False])
    def test_a_silent_query_fails(self, driver, pool, network, reachable, monkeypatch):
        with pool.connection() as connection:
            network.silence()
            if reachable:
                network.heal()
            else:
                monkeypatch.setattr(monitor, "REACH_WITHIN", 0.05)
                monkeypatch.setattr(monitor, "CANCEL_WITHIN", 0.05)
            with pytest.raises(driver.module.OperationalError, match="not working on the query"):
                run(connection, "SELECT 1")

    def test_silence_is_noticed_on_a_thread_too(self, driver, pool, network):
        def query():
            with pytest.raises(driver.module.OperationalError), pool.connection() as connection:
                borrowed.set()
                silenced.wait(10)
                run(connection, "SELECT 1")
            failed.set()

        borrowed, silenced, failed = (threading.Event() for _ in range(3))
        threading.Thread(target=query, daemon=True).start()
        eventually(borrowed.is_set)
        network.silence()
        network.heal()
        silenced.set()
        eventually(failed.is_set)


@only("psycopg", "psycopg2")
class TestBehindPgBouncer:
    @pytest.fixture
    def pool(self, driver, make_pool, pgbouncer):
        connect = partial(Driver(driver.name, pgbouncer).connect, autocommit=True)
        return make_pool(connect, read_timeout=math.inf)

    def test_an_abandoned_write_is_cancelled(self, driver, table, pool):
        with driver.locking(table):
            write_until_killed(driver, pool, table)
            eventually(lambda: not driver.running(f"INSERT INTO {table}"))
        assert driver.admin(f"SELECT count(*) FROM {table}") == 0

    def test_an_abandoned_write_is_withdrawn_from_its_queue(
        self, driver, table, make_pool, pgbouncer, monkeypatch
    ):
        def count_request(cancel):
            requests.append(send_request(cancel))

        requests, send_request = [], monitor.Cancel.send_request
        monkeypatch.setattr(monitor.Cancel, "send_request", count_request)
        pool = make_pool(partial(driver.connect, pgbouncer.port, autocommit=True))
        with ExitStack() as others:
            with pool.connection() as connection:
                for _ in range(pgbouncer.POOL_SIZE):
                    run(others.enter_context(closing(driver.connect(pgbouncer.port))), "SELECT 1")
                with gevent.Timeout(0.05, False):
                    run(connection, f"INSERT INTO {table} VALUES (1)")
            eventually(lambda: len(requests) >= 2)
        with pool.connection() as connection:
            assert run(connection, f"SELECT count(*) FROM {table}") == 0

    def test_a_role_from_connect_is_not_lost_to_another_server_session(
        self, driver, make_pool, pgbouncer
    ):
        def connect():
            connection = driver.connect(pgbouncer.port, autocommit=True)
            run(connection, "SET ROLE pg_monitor")
            assert run(other, "SELECT current_user") == "pg_monitor"  # it now holds that session
            return connection

        with closing(driver.connect(pgbouncer.port)) as other:
            pool = make_pool(connect)
            with pool.connection():
                pass
            with pool.connection() as connection:
                try:
                    assert run(connection, "SELECT current_user") == "pg_monitor"
                finally:
                    pgbouncer.restart()  # for the next test, which must find no role

    def test_the_time_zone_that_it_keeps_for_a_client_is_put_back(self, pool):
        zones = set()
        for _ in range(2):
            with pool.connection() as connection:
                zones.add(run(connection, "SHOW timezone"))
                run(connection, "SET TIME ZONE 'Asia/Tokyo'")
        assert (len(zones), pool.stats().created) == (1, 1)

    def test_a_slow_query_is_left_to_finish(self, driver, pool, ask_soon):
        for _ in range(2):
            with pool.connection() as connection:
                run(connection, driver.sleep_sql(0.25))
        assert pool.stats().created == 1


@only("psycopg")
def test_an_old_libpq_cancels_through_pgbouncer_too(driver, table, pgbouncer):
    source = """
        import os, sys
        os.environ["PSYCOPG_IMPL"] = "python"  # which loads the system's libpq
        import gevent, psycopg
        from greenpool import URIPool
        from greenpool.makers import DBAPIMaker

        maker = DBAPIMaker(lambda: psycopg.connect(sys.argv[1], autocommit=True))
        with URIPool("app", maker).connection() as connection:
            connection.execute("SELECT 1")
            with gevent.Timeout(0.2, False):
                connection.execute(sys.argv[2])
        print(psycopg.pq.version())
    """
    url = f"postgresql://app@127.0.0.1:{pgbouncer.port}/app"
    with driver.locking(table):
        if int(run_python(source, url, f"INSERT INTO {table} VALUES (1)")) >= 170000:
            pytest.skip("the system's libpq is version 17 or later")
        assert not driver.running(f"INSERT INTO {table}")


def test_an_idle_connection_serves_any_thread(driver, make_pool, certs):
    def query():
        with pool.connection() as connection:
            sessions.append(run(connection, driver.session_sql))

    pool, sessions = make_pool(lambda: driver.connect(**driver.tls_options(certs))), []
    for _ in range(3):
        thread = threading.Thread(target=query)
        thread.start()
        thread.join()
        query()
    assert (len(sessions), len(set(sessions))) == (6, 1)
