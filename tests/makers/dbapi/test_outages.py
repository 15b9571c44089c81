"""Servers that go silent, restart or end sessions."""

import math
import os
import socket
import time

import gevent
import pytest

from greenpool import ConnectError, ConnectTimeout
from greenpool.makers.dbapi import set_read_timeout
from tests.drivers import patiently, run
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
    driver, make_pool, network, step
):
    pool = make_pool(lambda: driver.connect(network.port), max_size=3)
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


def test_a_callers_own_timeout_casts_no_doubt_on_other_connections(driver, make_pool):
    pool = make_pool(max_size=2)
    fill(pool)
    with pool.connection() as connection, gevent.Timeout(0.02, False):
        run(connection, driver.sleep_sql(2))
    with pool.connection():
        assert (pool.stats().created, pool.stats().closed) == (2, 1)


def test_a_loan_can_raise_the_read_timeout_for_itself_alone(driver, make_pool):
    pool = make_pool(lambda: driver.connect(autocommit=True), read_timeout=0.15)
    patiently(pool.warm)
    with pool.connection() as connection:
        set_read_timeout(connection, math.inf)
        run(connection, driver.sleep_sql(0.25))
    with pool.connection() as again, pytest.raises(driver.module.OperationalError):
        assert again is connection
        run(again, driver.sleep_sql(2))


def test_a_hub_that_was_held_up_does_not_time_out_a_query_that_was_answered(driver, make_pool):
    def query():
        with pool.connection() as connection:
            set_read_timeout(connection, 0.1)
            gevent.spawn(time.sleep, 0.25)
            run(connection, driver.sleep_sql(0.02))

    pool = make_pool(lambda: driver.connect(autocommit=True))
    patiently(query, attempts=5)


def test_a_rollback_that_hangs_is_given_up(driver, make_pool, network):
    pool = make_pool(lambda: driver.connect(network.port), connect_timeout=0.2)
    with pool.connection(connect_timeout=10) as connection:
        run(connection, "SELECT 1")
        network.silence()
    assert pool.stats().size == 0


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
    pool = make_pool(lambda: driver.connect(network.port), read_timeout=0.2, ping_interval=0.02)
    with patiently(pool.borrow) as token:
        set_read_timeout(token.raw, 60)
        assert token.connection.ping()
        assert not token.connection.in_transaction()
    network.silence()
    eventually(lambda: pool.stats().size == 0)


@pytest.mark.parametrize("driver", ["pymysql"], indirect=True)
def test_a_blocking_socket_of_the_callers_own_is_refused(driver, make_pool):
    def connect():
        connection = driver.connect(defer_connect=True)
        connection.connect(socket.create_connection((driver.server.host, driver.server.port)))
        return connection

    with pytest.raises(ConnectError, match="patch_all"):
        make_pool(connect).borrow()


@pytest.mark.parametrize("driver", ["psycopg2"], indirect=True)
def test_psycopg2_goes_past_a_silent_host(driver, make_pool, network):
    network.silence()
    ports = f"{network.port},{driver.server.port}"
    pool = make_pool(lambda: driver.connect(ports, host="127.0.0.1,localhost", connect_timeout=1))
    with patiently(pool.borrow, attempts=3) as token:
        assert (token.raw.info.host, network.accepted > 0) == ("localhost", True)


def test_host_names_and_unix_sockets_work(driver, make_pool):
    server = driver.server
    unix = {"unix_socket": server.unix_path} if driver.is_mysql else {"host": str(server.directory)}
    for options in ({"host": "localhost"}, unix):
        with make_pool(lambda o=options: driver.connect(**o)).connection() as connection:
            assert run(connection, "SELECT 7") == 7
