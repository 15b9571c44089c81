import gevent
import pytest

from greenpool import BorrowTimeout, ConnectError, PoolFull
from tests.core.support import GatedMaker, assert_whole, fill, name_of, result, settle, spawn


def test_callers_who_never_pause_are_served_in_turn(new_pool):
    pool = new_pool(max_size=2)
    asked, served = [], []

    def loop(number):
        for _ in range(20):
            asked.append(number)
            with pool.connection():
                served.append(number)
                gevent.sleep(0)

    gevent.joinall([gevent.spawn(loop, number) for number in range(50)], raise_error=True)
    assert served == asked
    assert all(served[:500].count(number) in (9, 10, 11) for number in range(50))


def test_whoever_restores_cannot_barge_back_in(new_pool):
    pool = new_pool(max_size=1)
    token = pool.borrow()
    waiter = spawn(pool.borrow)
    pool.restore(token)
    with pytest.raises(BorrowTimeout):
        pool.borrow(timeout=0)
    pool.restore(result(waiter))


@pytest.mark.parametrize("error", [gevent.GreenletExit(), gevent.Timeout()], ids=name_of)
@pytest.mark.parametrize("restore_first", [True, False])
def test_a_waiter_interrupted_as_it_is_served_passes_it_on(new_pool, maker, error, restore_first):
    pool = new_pool(max_size=1)
    token = pool.borrow()
    first, second = spawn(pool.borrow), spawn(pool.borrow)

    def in_one_turn():
        if restore_first:
            pool.restore(token)
        first.throw(error)
        pool.restore(token)

    gevent.get_hub().loop.run_callback(in_one_turn)
    assert result(first) is error
    with result(second) as passed_on:
        assert passed_on.raw is token.connection
    assert_whole(pool, maker)


@pytest.mark.parametrize("mishap", ["death", "retire_all"])
def test_a_waiter_whose_connection_is_lost_as_it_wakes_keeps_its_place(new_pool, mishap):
    pool = new_pool(max_size=1)
    token = pool.borrow()
    first, second = spawn(pool.borrow), spawn(pool.borrow)
    pool.restore(token)
    token.connection.die() if mishap == "death" else pool.retire_all()
    with result(first) as replacement:
        assert replacement.raw is not token.connection
        assert not second.ready()
    pool.restore(result(second))


def test_a_timeout_names_the_pool_the_wait_and_the_counts(new_pool):
    pool = new_pool(max_size=1, borrow_timeout=0.01, name="cache")
    with pool.connection(timeout=5), pytest.raises(BorrowTimeout) as caught:
        pool.borrow()
    caught.match(r"cache \(mock://origin\): no connection after [\d.]+ s \(size 1/1, idle 0, borr")
    caught.match("oldest loan: held for .* by the main greenlet")
    assert (pool.stats().borrow_timeouts, pool.stats().waiting) == (1, 0)


@pytest.mark.parametrize("max_waiters", [0, 2])
def test_max_waiters_counts_only_those_beyond_the_cap(new_pool, max_waiters):
    maker = GatedMaker()
    pool = new_pool(maker, max_size=2, max_waiters=max_waiters)
    callers = [spawn(fill, pool, 1) for _ in range(2 + max_waiters)]
    extra = spawn(fill, pool, 1)
    assert isinstance(result(extra), PoolFull)
    assert f"max_waiters={max_waiters}" in str(extra.value)
    maker.succeed()
    maker.succeed()
    assert all(isinstance(result(caller), list) for caller in callers)


def test_ten_thousand_waiters_can_leave_in_any_order(new_pool, maker):
    pool = new_pool(max_size=1)
    with pool.connection():
        waiters = [gevent.spawn(fill, pool, 1) for _ in range(10_000)]
        settle()
        assert pool.stats().waiting == 10_000
        gevent.killall(waiters[::-2])
    gevent.joinall(waiters)
    assert pool.stats().borrows == 5001
    assert_whole(pool, maker)


@pytest.mark.parametrize(("max_size", "left"), [(2, 2), (3, 3)])
def test_a_fresh_borrow_gets_a_new_connection_within_the_cap(new_pool, maker, max_size, left):
    pool = new_pool(max_size=max_size)
    old = fill(pool, 2)
    with pool.borrow(fresh=True) as token:
        assert token.raw not in old
        assert len(maker.open) == left


def test_a_fresh_borrow_on_a_busy_pool_replaces_the_next_one_restored(new_pool, maker):
    pool = new_pool(max_size=1)
    with pool.connection() as old:
        waiter = spawn(pool.borrow, fresh=True)
    with result(waiter) as token:
        assert old.closed and maker.open == [token.raw]


def test_a_fresh_borrow_hears_of_a_failure_that_old_connections_cannot_mend(new_pool, maker):
    pool = new_pool()
    fill(pool, 1)
    maker.error = ConnectionRefusedError
    with pytest.raises(ConnectError):
        pool.borrow(fresh=True, timeout=2)
