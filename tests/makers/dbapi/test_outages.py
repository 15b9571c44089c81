"""Servers that go silent, restart or end sessions."""

import math
import os
import select
import socket
import time
from functools import partial

import gevent
import pytest
from gevent.event import Event

from greenpool import ConnectError, ConnectTimeout
from greenpool.makers import transaction
from greenpool.makers.dbapi import server, set_read_timeout
from greenpool.testing import fault_proxy
from tests.drivers import only, run
from tests.support import eventually


def test_a_silent_greeting_times_out_and_the_pool_recovers(driver, make_pool, network):
    pool = make_pool(lambda: driver.connect(network.port), connect_timeout=0.1, connect_grace=0.1)
    network.silence()
    with pytest.raises(ConnectTimeout):
        pool.borrow()
    network.heal()
    with pool.connection(connect_timeout=10) as connection:
        assert run(connection, "SELECT 7") == 7
        eventually(lambda: network.open == 1)


@pytest.mark.parametrize("tls", [False, True])
def test_silence_in_a_query_times_out_and_the_pool_recovers(driver, make_pool, network, certs, tls):
    options = driver.tls_options(certs) if tls else {}
    pool = make_pool(lambda: driver.connect(network.port, **options))
    with pytest.raises(driver.module.OperationalError), pool.connection() as connection:
        set_read_timeout(connection, 0.05)
        network.silence()
        run(connection, "SELECT 1")
    network.heal()
    with pool.connection() as connection:
        assert run(connection, "SELECT 7") == 7
        eventually(lambda: network.open == 1)


def fill(pool):
    for token in [pool.borrow() for _ in range(pool.max_size)]:
        pool.restore(token)


@pytest.mark.parametrize("step", ["query", "commit"])
def test_idle_connections_that_went_silent_cost_one_failure_in_all(
    driver, make_pool, network, step, monkeypatch
):
    monkeypatch.setattr(server, "PING_WITHIN", 0.05)
    pool = make_pool(lambda: driver.connect(network.port), max_size=3, reset_session=False)
    fill(pool)
    with pytest.raises(driver.module.OperationalError), pool.connection() as connection:
        run(connection, "SELECT 1")
        network.silence()
        network.heal()
        set_read_timeout(connection, 0.05)
        connection.commit() if step == "commit" else run(connection, "SELECT 1")
    for _ in range(2):
        with pool.connection() as connection:
            assert pool.stats().created == 4
            assert run(connection, "SELECT 7") == 7


def test_a_slow_querys_timeout_costs_only_its_own_connection(driver, make_pool, monkeypatch):
    monkeypatch.setattr(server, "PING_WITHIN", 10)
    pool = make_pool(max_size=3)
    fill(pool)
    with pytest.raises(driver.module.OperationalError), pool.connection() as connection:
        set_read_timeout(connection, 0.02)
        run(connection, driver.sleep_sql(2))
    with pool.connection() as one, pool.connection() as other:
        assert run(one, "SELECT 7") == run(other, "SELECT 7") == 7
    assert pool.stats().created == 3


def test_a_loan_can_raise_the_read_timeout_for_itself_alone(driver, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True), reset_session=False)
    with pool.borrow() as token:
        token.connection.read_timeout = 0.15  # only now, so that connecting is not hurried
        connection = token.raw
        set_read_timeout(connection, math.inf)
        run(connection, driver.sleep_sql(0.25))
    with pool.connection() as again, pytest.raises(driver.module.OperationalError):
        assert again is connection
        run(again, driver.sleep_sql(2))


def test_a_hub_that_was_held_up_does_not_time_out_a_query_that_was_answered(driver, make_pool):
    def hold_the_hub():
        time.sleep(0.15)
        select.select([token.connection.fileno()], [], [], 10)

    with make_pool(lambda: driver.connect(autocommit=True)).borrow() as token:
        set_read_timeout(token.raw, 0.1)
        blocker = gevent.spawn(hold_the_hub)
        run(token.raw, driver.sleep_sql(0.1))
        assert blocker.dead


def test_a_rollback_that_hangs_is_given_up(driver, make_pool, network):
    pool = make_pool(lambda: driver.connect(network.port), connect_timeout=0.2)
    with pool.connection(connect_timeout=10) as connection:
        run(connection, "SELECT 1")
        network.silence()
    eventually(lambda: pool.stats().size == 0)


@pytest.mark.linux
def test_the_kernel_watches_for_a_dead_peer_as_long_as_the_read_timeout(make_pool):
    pool = make_pool(read_timeout=20)
    with pool.borrow() as token, socket.socket(fileno=os.dup(token.connection.fileno())) as sock:
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 5
        set_read_timeout(token.raw, 300)
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 300_000
        pool.restore(token)
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 20_000


@pytest.mark.linux
@only("psycopg", "psycopg2")
def test_the_users_own_tcp_options_are_left_alone(driver, make_pool):
    def options_with(read_timeout=20, **own):
        pool = make_pool(lambda: driver.connect(**own), read_timeout=read_timeout)
        with pool.connection() as raw, socket.socket(fileno=os.dup(raw.fileno())) as sock:
            if own:
                set_read_timeout(raw, 300)
            names = (socket.TCP_USER_TIMEOUT, socket.TCP_KEEPIDLE)
            return [sock.getsockopt(socket.IPPROTO_TCP, name) for name in names]

    assert options_with(tcp_user_timeout=3000) == [3000, 5]
    assert options_with(keepalives_idle=2) == [0, 2]
    # The kernel's limit would also end a healthy upload that is waiting for a lock.
    assert options_with(math.inf) == [0, 15]


@pytest.mark.parametrize("reset_session", [False, True])
def test_a_primary_that_turns_read_only_costs_one_failure(driver, table, make_pool, reset_session):
    def write():
        with pytest.raises(driver.module.Error, match=r"read.only"), transaction(pool) as raw:
            run(raw, f"INSERT INTO {table} VALUES (1)")

    def make_read_only(value):
        if driver.is_mysql:
            return driver.admin(f"SET GLOBAL read_only = {value}")
        driver.admin(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        driver.admin("SELECT pg_reload_conf()")
        eventually(lambda: driver.admin("SHOW default_transaction_read_only") == value)

    user = "plain" if driver.is_mysql else "app"  # MariaDB's administrators may always write
    make = partial(make_pool, lambda: driver.connect(user=user), reset_session=reset_session)
    pool = make(max_size=3)
    fill(pool)
    make_read_only("on")
    try:
        write()
        with pool.connection():
            assert pool.stats().created == 4
        pool = make()  # as if it were meant for a replica
        write()
        write()
        assert pool.stats().created == 1
    finally:
        make_read_only("off")


def test_a_borrowers_own_read_only_transaction_retires_nothing(driver, table, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True))
    with pool.connection() as connection, pytest.raises(driver.module.Error):
        run(connection, "START TRANSACTION READ ONLY")
        run(connection, f"INSERT INTO {table} VALUES (1)")
    with pool.connection() as again:
        assert again is connection


@only("psycopg")
def test_plans_that_a_migration_has_outdated_cost_one_failure(driver, table, make_pool):
    def read(connection):
        return connection.execute(f"SELECT * FROM {table}", prepare=True).description

    pool = make_pool(lambda: driver.connect(autocommit=True), max_size=2)
    with pool.connection() as one, pool.connection() as other:
        assert len(read(one)) == len(read(other)) == 1
    driver.admin(f"ALTER TABLE {table} ADD m integer")
    with pool.connection() as one:
        with pytest.raises(driver.module.NotSupportedError):
            read(one)
        assert len(read(one)) == 2
    with pool.connection() as one, pool.connection() as other:
        assert len(read(one)) == len(read(other)) == 2


@pytest.mark.parametrize("tls", [False, True])
def test_an_idle_session_is_reused_until_the_server_ends_it(driver, make_pool, certs, tls):
    options = driver.tls_options(certs) if tls else {}
    pool = make_pool(lambda: driver.connect(**options))
    pool.warm()
    with pool.connection() as connection:
        session = run(connection, driver.session_sql)
        cipher = run(
            connection,
            "SELECT variable_value FROM information_schema.session_status"
            " WHERE variable_name = 'ssl_cipher'"
            if driver.is_mysql
            else "SELECT cipher FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
        )
    assert bool(cipher) == tls
    assert pool.stats().created == 1
    driver.kill(session)
    eventually(lambda: not driver.has_session(session))
    with pool.connection() as connection:
        assert run(connection, driver.session_sql) != session


@only("psycopg", "psycopg2")
def test_a_session_that_has_said_goodbye_is_not_lent_before_it_hangs_up(
    driver, make_pool, network, monkeypatch
):
    receive, hung_up = fault_proxy._receive, Event()
    monkeypatch.setattr(
        fault_proxy, "_receive", lambda sock: receive(sock) or hung_up.set() or Event().wait()
    )
    pool = make_pool(lambda: driver.connect(network.port, autocommit=True))
    with pool.connection() as connection:
        session = run(connection, driver.session_sql)
    # The goodbye then arrives behind the answer to the reset, and is read along with it.
    reset = f"SELECT 1 FROM pg_stat_activity WHERE pid = {session} AND query LIKE 'RESET ALL%'"
    eventually(lambda: driver.admin(f"{reset} AND state = 'idle'"))
    driver.kill(session)
    assert hung_up.wait(10)
    gevent.idle()
    with pool.connection() as connection:
        set_read_timeout(connection, 2)
        assert run(connection, driver.session_sql) != session


def test_an_untrusted_certificate_is_still_refused(driver, make_pool, certs):
    options = {
        name: certs.untrusted.cert if value == certs.ca else value
        for name, value in driver.tls_options(certs).items()
    }
    with pytest.raises(ConnectError, match="certificate verify failed"):
        make_pool(lambda: driver.connect(**options)).borrow()


def test_no_caller_notices_a_restart(driver, make_pool):
    pool = make_pool(max_size=3)

    def use_all():
        tokens = [pool.borrow() for _ in range(3)]
        assert [run(token.raw, "SELECT 7") for token in tokens] == [7] * 3
        for token in tokens:
            pool.restore(token)

    use_all()
    driver.server.restart()
    use_all()


def test_a_refusal_carries_the_drivers_error(driver, make_pool, network):
    network.refuse()
    with pytest.raises(ConnectError, match="refused") as caught:
        make_pool(lambda: driver.connect(network.port)).borrow()
    assert isinstance(caught.value.__cause__, driver.module.OperationalError)


def test_a_ping_finds_a_silent_server_and_leaves_no_transaction(driver, make_pool, network):
    pool = make_pool(lambda: driver.connect(network.port), ping_interval=0.02)
    with pool.borrow() as token:
        token.connection.read_timeout = 0.2  # from the end of this loan
        set_read_timeout(token.raw, 60)
        assert token.connection.ping()
        assert not token.connection.in_transaction()
    network.silence()
    eventually(lambda: pool.stats().size == 0)


@only("pymysql")
def test_a_blocking_socket_of_the_callers_own_is_refused(driver, make_pool):
    def connect():
        connection = driver.connect(defer_connect=True)
        connection.connect(socket.create_connection((driver.server.host, driver.server.port)))
        return connection

    with pytest.raises(ConnectError, match="patch_all"):
        make_pool(connect).borrow()


@only("psycopg2")
def test_psycopg2_goes_past_a_silent_host(driver, make_pool, network):
    network.silence()
    ports = f"{network.port},{driver.server.port}"
    pool = make_pool(lambda: driver.connect(ports, host="127.0.0.1,localhost", connect_timeout=1))
    with pool.borrow() as token:
        assert (token.raw.info.host, network.accepted > 0) == ("localhost", True)


def test_host_names_and_unix_sockets_work(driver, make_pool):
    place = driver.server
    unix = {"unix_socket": place.unix_path} if driver.is_mysql else {"host": str(place.directory)}
    for options in ({"host": "localhost"}, unix):
        with make_pool(lambda o=options: driver.connect(**o)).connection() as connection:
            assert run(connection, "SELECT 7") == 7
