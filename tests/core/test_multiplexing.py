import gevent
import pytest

from greenpool.testing import MockMaker
from tests.core.support import GatedMaker, assert_whole, eventually, fill, result, settle, spawn

pytestmark = pytest.mark.usefixtures("simulated")


def test_a_connection_fills_up_before_another_is_opened(new_pool):
    maker = MockMaker(max_borrowers=3)
    pool = new_pool(maker, max_size=3)
    lent = fill(pool, 7)
    assert [lent.count(connection) for connection in maker.connections] == [3, 3, 1]
    assert_whole(pool, maker)


def test_a_cold_pool_starts_one_connect_and_then_sizes_by_what_it_saw(new_pool):
    maker = GatedMaker(max_borrowers=10)
    pool = new_pool(maker)
    callers = [gevent.spawn(pool.borrow) for _ in range(25)]
    settle()
    assert len(maker.gates) == 1
    maker.succeed()
    assert len(maker.gates) == 2
    maker.succeed()
    maker.succeed()
    for caller in callers:
        pool.restore(result(caller))


def test_a_cold_pool_adds_a_connect_when_the_first_is_slow(new_pool):
    maker = GatedMaker(multiplexed=True)
    pool = new_pool(maker)
    caller = spawn(fill, pool, 1)
    eventually(lambda: len(maker.gates) >= 2, timeout=3)
    maker.succeed(1)
    assert result(caller) == maker.connections


def test_a_discarded_connection_closes_at_its_last_restore(new_pool):
    pool = new_pool(MockMaker(multiplexed=True))
    first, second = pool.borrow(), pool.borrow()
    assert first.state.borrowed and first.state.borrowable
    pool.discard(first)
    with pool.connection() as other:
        assert second.raw.alive and other is not second.raw
    pool.restore(second)
    assert second.connection.closes == 1


def test_a_waiter_is_not_lent_a_connection_that_was_discarded_as_it_woke(new_pool):
    pool = new_pool(MockMaker(max_borrowers=2), max_size=1)
    first, second = pool.borrow(), pool.borrow()
    waiter = spawn(fill, pool, 1)
    pool.restore(first)
    pool.discard(second)
    assert result(waiter) != [first.connection]


def test_the_limit_is_read_afresh(new_pool):
    pool = new_pool(MockMaker(max_borrowers=2), max_size=1)
    with pool.connection() as raw:
        raw.max_borrowers = 1
        waiters = [spawn(pool.borrow) for _ in range(3)]
        assert pool.stats().waiting == 3
        raw.max_borrowers = 3
        raw.changed()
        settle()
        assert [waiter.ready() for waiter in waiters] == [True, True, False]
    for waiter in waiters:
        pool.restore(result(waiter))


def test_a_draining_connection_finishes_its_loans_and_is_replaced(new_pool):
    pool = new_pool(MockMaker(multiplexed=True), max_size=1)
    with pool.connection() as raw:
        raw.max_borrowers = 0
        waiter = spawn(fill, pool, 1)
        assert raw.alive and not waiter.ready()
    assert result(waiter) != [raw]
    assert raw.closed


def test_a_dropped_token_costs_only_its_own_stream(new_pool):
    maker = MockMaker(max_borrowers=2)
    pool = new_pool(maker, max_size=1)
    with pool.connection() as raw:
        pool.borrow()
        assert fill(pool, 1) == [raw]
    assert pool.stats().reclaimed == 1
    assert_whole(pool, maker)
