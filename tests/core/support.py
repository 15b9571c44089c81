"""What the core's tests share."""

import gevent
import pytest
from gevent.event import AsyncResult

from greenpool import BorrowTimeout, PoolFull
from greenpool.testing import MockConnection, MockMaker

URI = "mock://origin"


def settle():
    """Let everything that is ready to run do so, without waiting for any timer."""
    for _ in range(12):
        gevent.sleep(0)


def eventually(predicate, timeout=10):
    """Yield until ``predicate()`` is true. It counts its sleeps, so simulated time counts too."""
    __tracebackhide__ = True
    for _ in range(round(timeout / 0.005)):
        if value := predicate():
            return value
        gevent.sleep(0.005)
    raise AssertionError(f"still false after {timeout} s")


def spawn(function, *args, **kwargs):
    """Start a greenlet whose value is what ``function`` returned or raised."""

    def run():
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            return error

    greenlet = gevent.spawn(run)
    settle()
    return greenlet


def result(greenlet):
    return greenlet.get(timeout=10)


def name_of(error):
    """A test's id. A repr may hold an address, which differs between parallel workers."""
    return type(error).__name__


def hang(*args):
    gevent.sleep(3600)


def explode(*args):
    raise RuntimeError("boom")


def connection_with(**hooks):
    """A mock connection class with some attributes replaced."""
    return type("Custom", (MockConnection,), hooks)


def fill(pool, count):
    """Leave ``count`` connections idle, and return them in the order that they were restored."""
    tokens = [pool.borrow() for _ in range(count)]
    for token in tokens:
        pool.restore(token)
    return [token.connection for token in tokens]


def assert_whole(pool, maker):
    """With no loan out: nothing has leaked, and the pool has exactly ``max_size`` slots."""
    eventually(lambda: not pool.stats().connecting and pool.stats().size == len(maker.open))
    stats = pool.stats()
    assert (stats.borrowed, stats.waiting, stats.idle) == (0, 0, stats.size)
    tokens = [pool.borrow(timeout=5) for _ in range(pool.max_size * maker.max_borrowers)]
    with pytest.raises((BorrowTimeout, PoolFull)):
        pool.borrow(timeout=0.002)
    assert len(maker.open) == pool.max_size
    for token in tokens:
        pool.restore(token)
    pool.close()
    assert {connection.closes for connection in maker.connections} == {1}


class GatedMaker(MockMaker):
    """Each connect waits until the test gives it an outcome."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        #: One for each connect that is running, oldest first.
        self.gates = []

    def make_connection(self, uri):
        gate = AsyncResult()
        self.gates.append(gate)
        try:
            gate.get(timeout=60)
        finally:
            self.gates.remove(gate)
        return super().make_connection(uri)

    def succeed(self, index=0):
        eventually(lambda: self.gates)[index].set()
        settle()

    def fail(self, index=0):
        eventually(lambda: self.gates)[index].set_exception(ConnectionRefusedError("refused"))
        settle()
