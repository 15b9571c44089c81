"""``GreenPool`` under real engines. These also fail if SQLAlchemy's private pool hooks change."""

import gc
import math
from contextlib import closing
from contextvars import ContextVar
from functools import partial

import gevent
import pytest
from gevent.event import Event
from sqlalchemy import Column, Integer, create_engine, event, exc, text
from sqlalchemy.orm import Session

from greenpool.integrations.sqlalchemy import GreenPool, uri_pool_of
from greenpool.makers.dbapi import server, set_read_timeout
from tests.drivers import only, patiently, run
from tests.integrations.overload import SERVICE, share_of_capacity_served
from tests.support import eventually, run_python

one_driver = only("pymysql")
EVENTS = ("first_connect", "connect", "checkout", "reset", "checkin", "invalidate", "close")


@pytest.fixture
def make_engine(driver):
    engines = []

    def make(port=None, **options):
        engines.append(create_engine(driver.url(port), poolclass=GreenPool, **options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.dispose()


def scalar(engine, sql):
    with engine.connect() as connection:
        return connection.scalar(text(sql))


def record_events(engine):
    seen = []
    for name in EVENTS:
        event.listen(engine, name, partial(lambda name, *_: seen.append(name), name))
    return seen


def test_pool_size_caps_a_crowd_on_a_cold_engine(driver, make_engine):
    engine = make_engine(pool_size=3)
    callers = [gevent.spawn(scalar, engine, driver.session_sql) for _ in range(50)]
    assert len({caller.get() for caller in callers}) <= 3
    eventually(lambda: engine.pool.checkedin() == 3)
    assert (engine.pool.size(), engine.pool.checkedout(), engine.pool.overflow()) == (3, 0, 0)


def test_threads_take_turns_at_the_first_connect_after_a_hub_that_now_rests():
    source = """
        import sqlite3, threading
        import gevent
        from greenpool.integrations.sqlalchemy import GreenPool

        def connect():
            if is_down:
                raise OSError("down")
            gevent.sleep(0.1)
            return sqlite3.connect(":memory:", check_same_thread=False)

        def use():
            connection = pool.connect()
            all_served.wait()
            connection.close()

        is_down, pool = True, GreenPool(connect, pool_options={"connect_timeout": 5})
        try:
            pool.connect()
        except Exception:
            is_down = False
        pool.dispose()
        all_served = threading.Barrier(3, lambda: print("served"), timeout=4)
        threads = [threading.Thread(target=use) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    """
    assert run_python(source) == "served\n"


@one_driver
@pytest.mark.parametrize("pool_timeout", [0, 0.2])
def test_max_overflow_adds_to_the_cap_and_pool_timeout_ends_the_wait(make_engine, pool_timeout):
    engine = make_engine(pool_size=1, max_overflow=1, pool_timeout=pool_timeout)
    with patiently(engine.connect), patiently(engine.connect), pytest.raises(exc.TimeoutError):
        assert engine.pool.overflow() == 1
        engine.connect()


@pytest.mark.parametrize("options", [{"pool_size": 0}, {"max_overflow": -1}])
def test_sqlalchemys_ways_of_saying_no_limit_work(options):
    engine = create_engine("sqlite://", poolclass=GreenPool, **options)
    assert engine.pool.uri_pool.max_size == math.inf


@pytest.mark.parametrize(
    "options",
    [{"pool_size": -2}, {"pool_timeout": -1}, {"read_timeout": 0}, {"pool_options": {"idle": 1}}],
)
def test_a_bad_setting_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=r"pool_size|_timeout|'idle'"):
        create_engine("sqlite://", poolclass=GreenPool, **options)


def test_a_kill_between_two_writes_commits_nothing(driver, table, make_engine):
    engine = make_engine(pool_size=1)
    halfway = Event()

    def write():
        with Session(engine) as session, session.begin():
            session.execute(text(f"INSERT INTO {table} VALUES (1)"))
            halfway.set()
            session.execute(text(driver.sleep_sql(2)))

    writer = gevent.spawn(write)
    assert halfway.wait(10)
    writer.kill()
    with engine.begin() as connection:
        connection.execute(text(f"INSERT INTO {table} VALUES (2)"))
    assert driver.admin(f"SELECT sum(n) FROM {table}") == 2


def test_an_sql_error_keeps_the_connection_and_its_isolation_level(driver, make_engine):
    engine = make_engine(pool_size=1, isolation_level="SERIALIZABLE")
    with pytest.raises(exc.ProgrammingError), engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").execute(text("nonsense"))
    with engine.connect() as connection:
        assert connection.get_isolation_level() == "SERIALIZABLE"
    assert engine.pool.uri_pool.stats().created == 1


def test_a_killed_session_is_skipped_without_pre_ping(driver, make_engine):
    engine = make_engine()
    session = scalar(engine, driver.session_sql)
    driver.kill(session)
    eventually(lambda: not driver.has_session(session))
    assert scalar(engine, driver.session_sql) != session


def test_a_session_that_cannot_be_reset_is_not_passed_on(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/db", poolclass=GreenPool, pool_size=1)
    with engine.begin() as connection:
        connection.execute(text("CREATE TEMP TABLE secret (n)"))
    assert scalar(engine, "SELECT count(*) FROM temp.sqlite_master") == 0
    engine.dispose()


def test_connect_failures_are_operational_errors(make_engine, network):
    engine = make_engine(network.port, pool_options={"connect_timeout": 0.3})
    network.silence()
    with pytest.raises(exc.OperationalError, match="could not connect"):
        engine.connect()
    network.refuse()
    with pytest.raises(exc.OperationalError, match="refused"):
        make_engine(network.port).connect()
    network.heal()
    with patiently(engine.connect) as connection:
        set_read_timeout(connection.connection.dbapi_connection, 10)
        assert connection.scalar(text("SELECT 7")) == 7


def test_a_silent_query_is_a_disconnect_that_renews_the_pool(make_engine, network):
    engine = make_engine(network.port, reset_session=False)
    with engine.connect(), engine.connect():
        assert engine.pool.checkedout() == 2
    network.silence()
    with pytest.raises(exc.OperationalError) as caught, engine.connect() as connection:
        set_read_timeout(connection.connection.dbapi_connection, 0.05)
        connection.execute(text("SELECT 1"))
    assert caught.value.connection_invalidated
    network.heal()
    assert scalar(engine, "SELECT 7") == 7


def test_silence_renews_the_pool_for_raw_connections_too(driver, make_engine, network):
    engine = make_engine(network.port, reset_session=False)
    with engine.connect(), engine.connect():
        assert engine.pool.checkedout() == 2
    network.silence()
    network.heal()
    with closing(engine.raw_connection()) as raw, pytest.raises(driver.module.OperationalError):
        set_read_timeout(raw.dbapi_connection, 0.05)
        run(raw, "SELECT 1")
    with closing(engine.raw_connection()) as raw:
        assert engine.pool.uri_pool.stats().created == 3
        assert run(raw, "SELECT 7") == 7


def test_invalidating_a_connection_wakes_a_greenlet_that_waits_on_it(driver, make_engine, network):
    def query():
        with pytest.raises(driver.module.Error):
            run(raw, "SELECT 1")

    raw = make_engine(network.port).raw_connection()
    network.silence()
    waiting = gevent.spawn(query)
    gevent.sleep(0)
    raw.invalidate()
    waiting.get(timeout=10)


@one_driver
def test_the_reconnect_after_a_failed_pre_ping_is_bounded_too(make_engine, network):
    options = {"connect_timeout": 0.3}
    engine = make_engine(
        network.port,
        pool_pre_ping=True,
        read_timeout=0.2,
        reset_session=False,
        pool_options=options,
    )
    patiently(scalar, engine, "SELECT 1")
    network.silence()
    with pytest.raises(exc.OperationalError, match="could not connect within"):
        engine.connect()
    network.heal()
    with patiently(engine.connect) as connection:
        set_read_timeout(connection.connection.dbapi_connection, 10)
        assert connection.scalar(text("SELECT 7")) == 7


@one_driver
def test_a_raised_read_timeout_ends_with_the_checkout(driver, make_engine):
    engine = make_engine(read_timeout=0.15)
    with patiently(engine.connect) as connection:
        set_read_timeout(connection.connection.dbapi_connection, 30)
        connection.execute(text(driver.sleep_sql(0.25)))
    with pytest.raises(exc.OperationalError):
        scalar(engine, driver.sleep_sql(2))


@one_driver
def test_events_are_those_of_the_stock_pool(driver, make_engine):
    def life_of(engine):
        seen = record_events(engine)
        scalar(engine, "SELECT 1")
        with engine.connect() as connection:
            connection.invalidate()
        with engine.connect() as connection:
            connection.connection.invalidate(soft=True)
        scalar(engine, "SELECT 1")
        engine.dispose()
        return seen

    assert life_of(make_engine()) == life_of(create_engine(driver.url()))


@one_driver
def test_pool_recycle_replaces_an_old_connection(driver, make_engine):
    engine = make_engine(pool_recycle=0.1)
    first = scalar(engine, driver.session_sql)
    eventually(lambda: scalar(engine, driver.session_sql) != first)


@one_driver
def test_a_detached_connection_lives_on_and_frees_its_slot(driver, make_engine):
    engine = make_engine(pool_size=1)
    with engine.connect() as detached:
        detached.detach()
        assert scalar(engine, driver.session_sql) != detached.scalar(text(driver.session_sql))


@one_driver
def test_dispose_spares_loans_and_waiters_and_keeps_the_settings(driver, make_engine):
    engine = make_engine(pool_size=1, pool_timeout=7, pool_logging_name="orders")
    with engine.connect() as held:
        waiter = gevent.spawn(scalar, engine, "SELECT 7")
        eventually(lambda: engine.pool.uri_pool.stats().waiting)
        engine.dispose()
        session = held.scalar(text(driver.session_sql))
    assert waiter.get() == 7
    eventually(lambda: not driver.has_session(session))
    pool = engine.pool
    assert (pool.uri_pool.max_size, pool.timeout(), pool.uri_pool.name) == (1, 7, "orders")


def test_a_collected_connection_gives_its_slot_back_with_no_query_from_the_collector(
    driver, table, make_engine
):
    engine = make_engine(pool_size=1)
    dropped = engine.connect()
    cursor = dropped.connection.cursor()  # which keeps the driver's connection alive
    cursor.execute(f"INSERT INTO {table} VALUES (1)")
    seen = record_events(engine)
    del dropped
    gc.collect()
    assert seen == ["checkin"]
    with engine.begin() as connection:
        connection.execute(text(f"INSERT INTO {table} VALUES (1)"))
    assert driver.admin(f"SELECT count(*) FROM {table}") == 1


def test_a_checkout_starts_with_the_session_that_the_connect_event_made(driver, make_engine):
    def set_to(name, value, raw, *_):
        run(raw, f"SET {prefix}{name} = '{value}'")

    def look():
        sql = "concat(@a, '/', @b)" if driver.is_mysql else "current_setting('app.a') || '/' || "
        sql += "" if driver.is_mysql else "current_setting('app.b')"
        return scalar(engine, f"SELECT {sql}")

    def fail_once(*_):
        if not failed:
            failed.append(True)
            raise exc.DisconnectionError

    prefix, failed = "@" if driver.is_mysql else "app.", []
    engine = make_engine(pool_size=1)
    for name in "ab":
        event.listen(engine, "connect", partial(set_to, name, "connect"))
    event.listen(engine, "checkout", fail_once)  # so that SQLAlchemy itself reconnects
    event.listen(engine, "checkout", partial(set_to, "a", "checkout"), once=True)
    with engine.begin() as connection:
        session = connection.scalar(text(driver.session_sql))
        set_to("b", "borrower", connection.connection)
    assert (look(), scalar(engine, driver.session_sql)) == ("connect/connect", session)


@one_driver
def test_a_slow_query_is_cancelled_and_costs_only_its_own_connection(
    driver, make_engine, monkeypatch
):
    monkeypatch.setattr(server, "PING_WITHIN", 10)
    monkeypatch.setattr(server.monitor, "CANCEL_WITHIN", 10)
    engine = make_engine(pool_size=2)
    with engine.connect(), pytest.raises(exc.OperationalError), engine.connect() as connection:
        set_read_timeout(connection.connection.dbapi_connection, 0.05)
        connection.execute(text(driver.sleep_sql(29)))
    with engine.connect(), engine.connect():
        assert not driver.running(driver.sleep_sql(29))
    assert uri_pool_of(engine).stats().created == 3


@only("psycopg")
def test_overload_under_gevent_timeouts_costs_only_the_excess(driver, make_engine):
    engine = make_engine(pool_size=2)
    call = partial(scalar, engine, driver.sleep_sql(SERVICE))
    # Serving strictly in order would give next to nothing. The margin is for a busy machine.
    assert share_of_capacity_served(call, 2, exc.TimeoutError) > 0.25


@one_driver
def test_record_info_outlives_a_connection_and_info_does_not(make_engine):
    engine = make_engine(pool_size=1)
    with closing(engine.raw_connection()) as raw:
        raw.record_info["slot"] = raw.info["session"] = 7
        raw.invalidate(soft=True)
    with closing(engine.raw_connection()) as raw:
        assert (raw.record_info, raw.info) == ({"slot": 7}, {})


@one_driver
def test_do_connect_sees_the_callers_context_variables(make_engine):
    engine, seen, tenant = make_engine(), [], ContextVar("tenant")
    event.listen(engine, "do_connect", lambda *_: seen.append(tenant.get(None)))
    tenant.set("a")
    scalar(engine, "SELECT 1")
    assert seen == ["a"]


def test_the_origin_and_the_connect_timeout_follow_the_url():
    url = "postgresql+psycopg://app:secret@/orders?host=a:5432&host=b:5433&connect_timeout=20"
    engine = create_engine(url, poolclass=GreenPool)
    for _ in range(2):
        assert "orders" in uri_pool_of(engine).origin and "a,b" in uri_pool_of(engine).origin
        assert "secret" not in uri_pool_of(engine).origin
        assert engine.pool._options.connect_timeout == 40
        engine.dispose()
    with pytest.raises(TypeError, match="poolclass=GreenPool"):
        uri_pool_of(create_engine(url))


@only("psycopg")
def test_alembic_migrates_under_a_session_lock(driver, table, make_engine):
    from alembic.migration import MigrationContext
    from alembic.operations import Operations

    engine = make_engine(pool_size=1, read_timeout=math.inf)
    with engine.connect() as connection:
        context = MigrationContext.configure(connection)
        with context.begin_transaction():
            connection.execute(text("SELECT pg_advisory_lock(9)"))
            Operations(context).add_column(table, Column("m", Integer))
            with context.autocommit_block():
                Operations(context).create_index("by_m", table, ["m"], postgresql_concurrently=True)
            assert not driver.admin("SELECT pg_try_advisory_lock(9)")
    eventually(lambda: driver.admin("SELECT pg_try_advisory_lock(9)"))
    assert scalar(engine, "SELECT tablename FROM pg_indexes WHERE indexname = 'by_m'") == table


def test_a_child_gets_its_own_connections_without_dispose(postgres):
    source = """
        from gevent import monkey; monkey.patch_all()
        import os, sys
        from sqlalchemy import create_engine, text
        from greenpool.integrations.sqlalchemy import GreenPool, uri_pool_of

        def session():
            with engine.connect() as connection:
                return connection.scalar(text("SELECT pg_backend_pid()"))

        engine = create_engine(sys.argv[1].replace(":", "+psycopg:", 1), poolclass=GreenPool)
        parents = session()
        if not os.fork():
            print(session() != parents)
            engine.dispose()
            sys.exit()
        os.waitpid(-1, 0)
        print(session() == parents)
    """
    assert run_python(source, postgres.url) == "True\nTrue\n"


def test_without_sqlalchemy_the_import_says_what_to_install():
    source = """
        import sys
        sys.modules["sqlalchemy"] = None
        try:
            import greenpool.integrations.sqlalchemy
        except ImportError as error:
            print(error)
    """
    assert "pip install SQLAlchemy" in run_python(source)
