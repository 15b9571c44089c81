"""Makers, hooks and listeners that raise, hang or return rubbish, around real connections."""

import gevent
import pytest

from greenpool import ConnectError, ConnectTimeout, PoolError
from tests.support import eventually


def explode(*args):
    raise RuntimeError("out of order")


def hang(*args):
    gevent.sleep(600)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (explode, ConnectError, "RuntimeError: out of order"),
        (hang, ConnectTimeout, "timed out after 0.05 s"),
        (lambda uri: "rubbish", ConnectError, "returned a str"),
    ],
)
def test_a_broken_maker_gives_a_clear_error(protocol, server, pool_to, fault, error, message):
    maker = protocol.maker()
    pool = pool_to(server.uri, maker, max_size=1, connect_timeout=0.05, connect_grace=0)
    maker.make_connection = fault
    with pytest.raises(error, match=message):
        pool.borrow()
    del maker.make_connection
    protocol.call(pool, connect_timeout=5)


@pytest.mark.parametrize(
    ("hook", "fault"),
    [("is_open", explode), ("reset", explode), ("reset", hang), ("ping", explode), ("ping", hang)],
)
def test_a_broken_hook_retires_its_connection(protocol, server, pool_to, caplog, hook, fault):
    pool = pool_to(server.uri, max_size=1, connect_timeout=0.05, ping_interval=0.02)
    with pool.borrow(connect_timeout=5) as token:
        setattr(token.connection, hook, fault)
    eventually(lambda: pool.stats().closed == 1 and not server.sockets)
    eventually(lambda: f"{hook}() failed" in caplog.text)
    protocol.call(pool, connect_timeout=5)


def test_a_broken_lend_fails_one_caller(protocol, server, pool_to):
    pool = pool_to(server.uri, max_size=1)
    with pool.borrow() as token:
        token.connection.lend = explode
    with pytest.raises(PoolError, match=r"lend\(\) failed"):
        pool.borrow()
    assert protocol.call(pool) != token.connection.local_address


@pytest.mark.parametrize("fault", [explode, hang])
def test_a_broken_close_still_frees_its_slot(protocol, server, pool_to, caplog, fault):
    pool = pool_to(server.uri, max_size=1, connect_timeout=0.05)
    token = pool.borrow(connect_timeout=5)
    close, token.connection.close = token.connection.close, fault
    pool.discard(token)
    protocol.call(pool, connect_timeout=5)
    assert "close() failed" in caplog.text
    close()


def test_a_broken_listener_is_logged_and_harms_no_call(protocol, server, pool_to, caplog):
    pool = pool_to(server.uri, max_size=1, listener=explode)
    assert protocol.call(pool) == protocol.call(pool)
    eventually(lambda: "out of order" in caplog.text)
