"""Makers and connections that misbehave."""

import gevent
import pytest

from greenpool import ConnectError, Connection, ConnectionMaker, PoolError
from greenpool.testing import MockConnection, MockMaker
from tests.core.support import assert_whole, connection_with, eventually, explode, fill, hang, spawn

pytestmark = pytest.mark.usefixtures("simulated")


class Unprintable(Exception):
    __str__ = explode

    def __bool__(self):
        return False


def test_three_members_make_a_connection_and_one_makes_a_maker(new_pool):
    class Least(Connection):
        raw = "raw"

        def is_open(self):
            return True

        def close(self):
            self.raw = "closed"

    class Maker(ConnectionMaker):
        def make_connection(self, uri):
            return Least()

    with new_pool(Maker()) as pool:
        first, second = fill(pool, 1) + fill(pool, 1)
    assert (first is second, first.raw, first.ping()) == (True, "closed", True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda uri: None, "returned a NoneType, not a greenpool.Connection"),
        (lambda uri: Connection(), r"does not define is_open\(\)"),
        (MockMaker(close_rate=1).make_connection, "closed already"),
        (lambda uri: MockConnection(max_borrowers=0), "closed already"),
        (lambda uri: Connection, "returned a type"),
        (MockMaker(error=Unprintable).make_connection, "Unprintable"),
    ],
)
def test_a_useless_result_is_a_clear_error(new_pool, maker, make, message):
    pool = new_pool(max_size=1)
    maker.make_connection = make
    with pytest.raises(ConnectError, match=message):
        pool.borrow()
    del maker.make_connection
    assert_whole(pool, maker)


def test_a_connection_that_is_made_twice_is_not_lent_twice(new_pool, maker):
    pool = new_pool()
    with pool.connection() as raw:
        maker.make_connection = lambda uri: raw
        with pytest.raises(PoolError, match="pooled already"):
            pool.borrow(timeout=0.05)
        assert raw.alive


@pytest.mark.parametrize("fault", [explode, hang])
@pytest.mark.parametrize("hook", ["is_open", "lend", "reset", "close"])
def test_a_hook_that_raises_or_hangs_costs_one_connection(new_pool, maker, caplog, hook, fault):
    pool = new_pool(max_size=1, connect_timeout=0.1)
    [connection] = fill(pool, 1)

    def faulty(*args):
        connection.closes += hook == "close"
        fault()

    setattr(connection, hook, faulty)
    if hook == "lend":
        with pytest.raises(PoolError, match=r"lend\(\) failed"):
            pool.borrow()
    else:
        (pool.discard if hook == "close" else pool.restore)(pool.borrow())
    eventually(lambda: connection.closed and f"{hook}() failed" in caplog.text)
    assert_whole(pool, maker)


def test_a_caller_killed_inside_a_hook_that_should_not_yield_loses_nothing(new_pool, maker):
    pool = new_pool(max_size=1)
    [connection] = fill(pool, 1)
    connection.lend = hang
    caller = spawn(pool.borrow)
    caller.kill()
    assert isinstance(caller.value, gevent.GreenletExit)
    eventually(lambda: connection.closed)
    assert_whole(pool, maker)


@pytest.mark.parametrize("hook", ["is_open", "fileno"])
def test_a_hook_that_raises_in_the_background_does_not_stop_the_care(new_pool, hook):
    pool = new_pool(MockMaker(connection_with(reports_death=False)))
    [connection] = fill(pool, 1)
    setattr(connection, hook, explode)
    gevent.sleep(5)
    assert connection.closed == (hook == "is_open")
    connection.alive = False
    eventually(lambda: connection.closed, timeout=3)


def test_a_limit_that_turns_to_rubbish_costs_one_connection(new_pool, maker, caplog):
    pool = new_pool(max_size=1)
    fill(pool, 1)[0].max_borrowers = None
    assert fill(pool, 1) == maker.connections[1:]
    assert "max_borrowers failed" in caplog.text
    assert_whole(pool, maker)


def test_an_address_that_cannot_be_read_is_left_out(new_pool):
    maker = MockMaker(connection_with(local_address=property(explode, lambda *_: None)))
    pool = new_pool(maker, max_size=1)
    with pool.borrow() as token:
        assert "local" not in repr(token) + pool.describe()
        pool.discard(token)
    assert_whole(pool, maker)


@pytest.mark.parametrize("late", [False, True])
def test_a_hooks_own_timeout_in_the_background_is_logged(new_pool, logs, late):
    def close(self):
        with gevent.Timeout(0.25):
            hang()

    maker = MockMaker(connection_with(close=close), connect_time=2 * late)
    pool = new_pool(maker, connect_timeout=1)
    spawn(pool.warm).join()
    pool.retire_all()
    eventually(lambda: "a hook timed out: Timeout: 0.25 seconds" in logs.text)
    assert pool.stats().size == 0
