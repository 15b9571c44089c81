"""Each loan starts with the session as connecting left it."""

import io
import sys
from contextlib import closing
from importlib import import_module

import gevent
import pytest

from greenpool.makers import DBAPIMaker, transaction
from greenpool.makers.dbapi import hooks
from tests.drivers import only, run
from tests.support import eventually

# How to change each part of a session, and how to look at it.
POSTGRES = {
    "SET search_path = other": "SHOW search_path",
    "SET TIME ZONE 'Asia/Tokyo'": "SHOW timezone",
    "DO $$ BEGIN PERFORM set_config('app.' || 'user', 'b', false); END $$": (
        "SELECT coalesce(current_setting('app.user', true), '')"
    ),
    "SELECT pg_advisory_lock(7)": "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'",
    "CREATE TEMPORARY TABLE mine (n integer)": "SELECT to_regclass('mine')::text",
    "LISTEN news": "SELECT count(*) FROM pg_listening_channels()",
    "PREPARE mine AS SELECT 1": "SELECT count(*) FROM pg_prepared_statements WHERE from_sql",
    "DECLARE mine CURSOR WITH HOLD FOR SELECT 1": (
        "SELECT count(*) FROM pg_cursors WHERE is_holdable"
    ),
    "SET client_encoding = LATIN1": "SHOW client_encoding",
    "SET SESSION AUTHORIZATION pg_monitor": "SELECT session_user",
    "SET ROLE pg_read_all_stats": "SELECT current_user",
}
MYSQL = {
    "SET time_zone = '+09:00'": "SELECT @@time_zone",
    "DO @user := 'b'": "SELECT @user",
    "SELECT get_lock('mine', 0)": "SELECT is_free_lock('mine')",
    "SET NAMES latin1": "SELECT @@character_set_client",
    "SET ROLE reader": "SELECT current_role()",
    "USE mysql": "SELECT database()",
}


@pytest.mark.parametrize("way", ["autocommit", "transaction", "rollback"])
def test_nothing_of_a_session_reaches_the_next_borrower(driver, make_pool, way):
    parts = MYSQL if driver.is_mysql else POSTGRES
    if driver.is_mysql:
        driver.admin("CREATE ROLE IF NOT EXISTS reader")
        driver.admin("GRANT reader TO app")
    pool = make_pool(lambda: driver.connect(autocommit=way == "autocommit"))
    with transaction(pool) if way == "transaction" else pool.connection() as connection:
        clean = {look: run(connection, look) for look in parts.values()}
        for change, look in parts.items():
            run(connection, change)
            connection.commit()
            assert run(connection, look) != clean[look], change
    with pool.connection() as again:
        assert again is connection
        assert {look: run(again, look) for look in parts.values()} == clean


@only("pymysql")
def test_mysql_forgets_temporary_tables_and_prepared_statements(driver, make_pool):
    pool = make_pool()
    with pool.connection() as connection:
        run(connection, "CREATE TEMPORARY TABLE mine (n integer)")
        run(connection, "PREPARE mine FROM 'SELECT 1'")
    with pool.connection() as again:
        assert again is connection
        for sql in ("SELECT * FROM mine", "EXECUTE mine"):
            with pytest.raises(driver.module.Error, match="mine"):
                run(again, sql)


def test_locks_are_freed_at_restore_and_not_at_the_next_borrow(driver, table, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True))
    take = "SELECT get_lock('mine', 0)" if driver.is_mysql else "SELECT pg_try_advisory_lock(7)"
    with pool.connection() as connection:
        assert run(connection, take)
        assert not driver.admin(take)
        if driver.is_mysql:
            run(connection, f"LOCK TABLES {table} WRITE")
    eventually(lambda: driver.admin(take))
    assert driver.admin(f"SELECT count(*) FROM {table}") == 0
    assert pool.stats().closed == 0


def test_what_connect_set_up_is_kept(driver, make_pool):
    odd = "ż'\\;"
    if driver.is_mysql:
        driver.admin("CREATE ROLE IF NOT EXISTS reader")
        driver.admin("GRANT reader TO app")
        driver.admin("CREATE PROCEDURE IF NOT EXISTS start_up() SET @region = 1.50")
        set_up = ["SET time_zone = '+02:00', sql_mode = 'ANSI', wait_timeout = 77"]
        set_up += ["CALL start_up()", "SET ROLE reader", "USE mysql"]
        name, change = "SET @tenant = %s", "SET @region = 0, time_zone = '+00:00', @tenant = 'b'"
        look = """SELECT concat_ws(' ', @tenant, @region, @@time_zone, @@sql_mode LIKE '%ANSI%',
            @@wait_timeout, current_role() LIKE '%reader%', database())"""
        expected = f"{odd} 1.50 +02:00 1 77 1 mysql"
    else:
        driver.admin("""CREATE OR REPLACE FUNCTION start_up() RETURNS text
            AS $$ SELECT set_config('app.region', 'eu', false) $$ LANGUAGE sql""")
        set_up = ["SELECT start_up()", "SET\napp.kind = web", 'LISTEN "News"']
        set_up += ["PREPARE kept AS SELECT 1", "SET work_mem = '7MB'", "SET ROLE pg_monitor"]
        name, change = "SELECT set_config('app.tenant', %s, false)", "RESET ALL; RESET ROLE"
        look = """EXECUTE kept; SELECT concat_ws(' ', current_setting('app.tenant'),
            current_setting('app.region'), current_setting('app.kind'), pg_listening_channels(),
            current_setting('work_mem'), current_user)"""
        expected = f"{odd} eu web News 7MB pg_monitor"

    def connect():
        connection = driver.connect()
        connection.cursor().execute(name, [odd])
        for sql in set_up:
            run(connection, sql)
        return connection

    pool = make_pool(connect)
    with transaction(pool) as connection:
        run(connection, change)
    with pool.connection() as again, again.cursor() as cursor:
        assert again is connection
        cursor.execute(look)
        if driver.name == "psycopg":
            cursor.nextset()
        assert cursor.fetchone()[0] == expected


@only("psycopg", "psycopg2")
@pytest.mark.parametrize(
    ("way", "connections"), [("composed", 1), ("called", 1), ("joined", 2), ("formatted", 2)]
)
def test_a_made_up_setting_is_kept_however_connect_names_it(driver, make_pool, way, connections):
    sql = import_module(f"{driver.name}.sql")
    body = {
        "joined": "PERFORM set_config('app.' || 'zone', 'a', false)",
        "formatted": "EXECUTE format('SET app.%I = a', 'zone')",
    }.get(way, "PERFORM set_config('app.zone', 'a', false)")
    function = f"FUNCTION choose() RETURNS void AS $$ BEGIN {body}; END $$ LANGUAGE plpgsql"
    driver.admin(f"CREATE OR REPLACE {function}")

    def connect():
        cursor = driver.connect().cursor()
        if way == "composed":
            cursor.execute(sql.SQL("SET {} = a").format(sql.Identifier("app", "zone")))
        elif driver.name == "psycopg2":
            cursor.callproc("choose")
        else:
            cursor.execute(b"SELECT choose()")
        return cursor.connection

    pool = make_pool(connect)
    for _ in range(2):
        with transaction(pool) as connection:
            assert run(connection, "SHOW app.zone") == "a"
    assert pool.stats().created == connections


@only("pymysql")
@pytest.mark.parametrize("change", ["USE APP", "SET ROLE reader"])
def test_mysql_puts_a_role_or_a_database_back_every_time(driver, make_pool, change):
    driver.admin("CREATE DATABASE IF NOT EXISTS APP")
    driver.admin("CREATE ROLE IF NOT EXISTS reader")
    driver.admin("GRANT reader TO app")
    pool = make_pool()
    for _ in range(3):
        with transaction(pool) as connection:
            look = "SELECT concat_ws(' ', database(), current_role(), @@autocommit + 0)"
            assert run(connection, look) == "app 0"
            run(connection, change)
    assert pool.stats().created == 1


@only("psycopg2")
def test_no_other_thread_can_find_psycopg2s_callback_gone_during_a_copy(driver, make_pool):
    from psycopg2.extensions import get_wait_callback

    seen = set()
    with make_pool().connection() as connection:
        # Threads take turns only where Python code runs.
        sys.setprofile(lambda _, event, __: event == "call" and seen.add(get_wait_callback()))
        try:
            connection.cursor().copy_expert("COPY (SELECT 1) TO STDOUT", io.StringIO())
        finally:
            sys.setprofile(None)
    assert seen == {get_wait_callback()}


@only("psycopg")
def test_a_connection_that_connect_opens_on_the_side_is_not_recorded(driver, make_pool):
    side = []
    make_pool(lambda: side.append(driver.connect()) or driver.connect()).warm()
    with side[0]:
        assert side[0] not in hooks.set_up_sql


@only("pymysql")
def test_each_loan_finds_the_table_that_a_procedure_made_for_connect(driver, table, make_pool):
    driver.admin(f"CREATE PROCEDURE inner_{table}() CREATE TEMPORARY TABLE made SELECT 7")
    driver.admin(f"CREATE PROCEDURE outer_{table}() CALL app.`inner_{table}`()")

    def connect():
        connection = driver.connect()
        connection.cursor().callproc(f"outer_{table}")
        return connection

    pool = make_pool(connect)
    for _ in range(2):
        with pool.connection() as connection:
            assert run(connection, "SELECT * FROM made") == 7


def test_a_session_that_a_reset_would_spoil_serves_one_loan(driver, make_pool, caplog):
    def connect():
        connection = driver.connect()
        run(connection, "CREATE TEMPORARY TABLE scratch (n integer)")
        return connection

    pool = make_pool(connect)
    for _ in range(2):
        with transaction(pool) as connection:
            assert run(connection, "SELECT count(*) FROM scratch") == 0
            run(connection, "INSERT INTO scratch VALUES (1)")
    eventually(lambda: caplog.text.count("reset_session=False") == 1)


@only("pymysql", "psycopg")
def test_a_reset_that_fails_costs_no_caller_an_error(driver, make_pool):
    def connect():
        if driver.is_mysql:  # with no database
            return driver.module.connect(port=driver.server.port, user="app", ssl_disabled=True)
        return driver.connect(autocommit=True)

    pool = make_pool(connect)
    with pool.connection() as connection:
        if not driver.is_mysql:
            connection.execute("SELECT 1", prepare=True)
    with pool.connection() as same:
        assert same is connection
        run(same, "USE app" if driver.is_mysql else "PREPARE mine AS SELECT 1")
    with pool.connection() as other:
        assert other is not connection
        assert run(other, "SELECT 7") == 7


@only("pymysql", "psycopg")
def test_restoring_does_not_wait_for_the_reset(driver, make_pool, network):
    pool = make_pool(lambda: driver.connect(network.port, autocommit=True), connect_timeout=0.3)
    token = pool.borrow(connect_timeout=10)
    network.silence()
    meanwhile = gevent.spawn(lambda: None)
    pool.restore(token)
    assert not meanwhile.dead
    network.heal()
    with pool.connection(connect_timeout=10) as connection:
        assert run(connection, "SELECT 7") == 7


@only("psycopg")
def test_the_reset_travels_with_the_commit(driver, make_pool, network):
    pool = make_pool(lambda: driver.connect(network.port))
    with transaction(pool) as connection:
        run(connection, "SELECT 1")
    network.silence()
    with pool.connection(timeout=1) as again:
        assert again is connection


@only("psycopg")
def test_psycopg_keeps_its_prepared_statements_and_loses_a_borrowers_handlers(driver, make_pool):
    from psycopg.types.string import TextLoader

    def connect():
        connection = driver.connect(autocommit=True)
        connection.add_notice_handler(lambda notice: heard.append("connect"))
        return connection

    heard = []
    pool = make_pool(connect)
    with pool.connection() as connection:
        connection.execute("SELECT 7", prepare=True)
        connection.execute("LISTEN news; NOTIFY news")
        connection.add_notice_handler(heard.append)
        connection.add_notify_handler(heard.append)
        connection.adapters.register_loader("int4", TextLoader)
    with pool.connection() as again:
        assert again.execute("SELECT 7", prepare=True).fetchone() == (7,)
        assert list(again.notifies(timeout=0)) == []
        again.execute("LISTEN news; NOTIFY news; DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
    assert (again, heard) == (connection, ["connect"])


@only("psycopg2")
def test_psycopg2_loses_a_borrowers_types_encoding_and_messages(driver, make_pool):
    from psycopg2 import extensions

    pool = make_pool(lambda: driver.connect(autocommit=True))
    with pool.connection() as connection:
        run(connection, "LISTEN news; NOTIFY news; DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        extensions.register_type(extensions.new_type((23,), "text", lambda v, _: v), connection)
        connection.set_client_encoding("LATIN1")
    with pool.connection() as again:
        assert (again, again.notices, again.notifies) == (connection, [], [])
        assert (run(again, "SELECT 7"), run(again, "SELECT chr(380)")) == (7, "ż")


def test_without_the_reset_a_session_is_left_as_it_is(driver, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True), reset_session=False)
    with pool.connection() as connection:
        run(connection, "SET @mine = 'a'" if driver.is_mysql else "SET app.mine = 'a'")
    with pool.connection() as again:
        assert run(again, "SELECT @mine" if driver.is_mysql else "SHOW app.mine") == "a"
    with pytest.raises(TypeError, match="reset_session must be True or False"):
        DBAPIMaker(driver.connect, reset_session="no")


@only("psycopg2")
@pytest.mark.parametrize("pooled", [True, False])
def test_psycopg2_can_copy_and_use_large_objects(driver, table, make_pool, pooled):
    pool = make_pool()
    pool.warm()
    with pool.connection() if pooled else closing(driver.connect()) as connection:
        cursor, out = connection.cursor(), io.StringIO()
        cursor.copy_from(io.StringIO("1\n2\n"), table, columns=["n"])
        cursor.copy_expert(sql=f"COPY {table} FROM STDIN", file=io.StringIO("3\n"))
        cursor.copy_to(out, table, sep=",")
        assert (out.getvalue(), cursor.rowcount) == ("1\n2\n3\n", 3)
        large = connection.lobject(mode="rwb")
        assert large.write(bytes(8_000_000)) == large.seek(0, 2) == 8_000_000
        with pytest.raises(driver.module.IntegrityError):
            cursor.copy_from(io.StringIO("1\n"), table)
        connection.rollback()
    with pool.connection() as connection:
        meanwhile = gevent.spawn(lambda: None)
        run(connection, driver.sleep_sql(0.05))
        assert meanwhile.dead


@only("psycopg2")
@pytest.mark.parametrize("is_async", [False, True])
def test_psycopg2_can_stream_replication_beside_a_pool(driver, make_pool, is_async):
    from psycopg2 import extras

    def stop(message):
        raise extras.StopReplication(message)

    pool = make_pool()
    with transaction(pool) as connection:
        start = run(connection, "SELECT pg_current_wal_flush_lsn()::text")
        run(connection, "CREATE TEMPORARY TABLE logged (n integer)")
    driver.admin("CHECKPOINT")
    kind = extras.PhysicalReplicationConnection
    replica = driver.module.connect(driver.server.url, connection_factory=kind, async_=is_async)
    with closing(replica):
        extras.wait_select(replica)
        cursor = replica.cursor()
        cursor.start_replication(start_lsn=start)
        if is_async:
            extras.wait_select(replica)
            eventually(cursor.read_message)
        else:
            with pytest.raises(extras.StopReplication) as caught:
                cursor.consume_stream(stop, keepalive_interval=1)
            assert caught.value.args[0].payload
        with pool.connection() as connection:
            meanwhile = gevent.spawn(lambda: None)
            run(connection, driver.sleep_sql(0.01))
            assert meanwhile.dead
