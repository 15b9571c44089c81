import dataclasses
import math
import re

import gevent
import pytest

from greenpool import ConnectError, ConnectionState, PoolClosed, State, Stats, Token
from greenpool.testing import MockMaker
from tests.core.support import (
    GatedMaker,
    assert_whole,
    connection_with,
    fill,
    result,
    settle,
    spawn,
)
from tests.support import eventually


def test_nothing_connects_before_the_first_borrow(new_pool, maker):
    pool = new_pool(min_idle=3)
    settle()
    assert (maker.attempts, pool.stats()) == (0, Stats())


def test_the_newest_idle_connection_is_lent_first(new_pool):
    pool = new_pool()
    connections = fill(pool, 3)
    with pool.connection() as first, pool.connection() as second:
        assert [first, second] == [connections[2], connections[1]]


def test_a_warm_borrow_and_restore_never_yield(new_pool):
    pool = new_pool()
    pool.warm()
    bystander = gevent.spawn(list)
    pool.restore(pool.borrow())
    assert not bystander.ready()


def test_waves_of_callers_share_no_more_than_max_size(new_pool):
    maker = MockMaker(connect_time=0.02)
    pool = new_pool(maker, max_size=4)

    def call():
        with pool.connection():
            gevent.sleep(0)

    for wave in 50, 200, 200:
        gevent.joinall([gevent.spawn(call) for _ in range(wave)], raise_error=True)
    assert (maker.attempts, pool.stats().borrows) == (4, 450)
    assert_whole(pool, maker)


def test_dead_connections_are_skipped_in_silence(new_pool, caplog):
    pool = new_pool(max_size=20)
    connections = fill(pool, 20)
    for connection in connections:
        connection.alive = False
    with pool.connection() as raw:
        assert raw.alive
    assert all(connection.closed for connection in connections)
    assert not caplog.records


def test_a_connection_passes_through_the_five_states(new_pool, clock):
    pool = new_pool(max_size=2)
    held, idle = pool.borrow(), pool.borrow()
    pool.restore(idle)
    assert (idle.state.state, idle.state.borrowable) == (State.NOT_BORROWED_VALID, True)
    assert (held.state.state, held.state.borrowable) == (State.BORROWED_VALID, False)
    clock.skip(601)
    assert (idle.state.state, idle.state.borrowable) == (State.NOT_BORROWED_EXPIRED, False)
    assert held.state.state is State.BORROWED_EXPIRED
    pool.restore(held)
    assert (held.state.state, held.connection.closes) == (State.CLOSED, 1)
    with pool.connection() as raw:
        assert raw is not idle.connection


def test_lifetimes_are_shortened_by_up_to_a_tenth(new_pool, clock):
    pool = new_pool(max_size=60)
    tokens = [pool.borrow() for _ in range(60)]
    expired = []
    for step in 530, 40, 31:
        clock.skip(step)
        expired.append(sum(token.state.expired for token in tokens))
    assert expired[0] == 0 < expired[1] < expired[2] == 60
    for token in tokens:
        pool.restore(token)


@pytest.mark.parametrize("event", ["expiry", "resize", "retire_all", "close"])
def test_a_connection_in_use_closes_only_when_it_is_restored(new_pool, clock, event):
    pool = new_pool(max_size=2)
    token, other = pool.borrow(), pool.borrow()
    {
        "expiry": lambda: clock.skip(601, pool),
        "resize": lambda: pool.resize(1),
        "retire_all": pool.retire_all,
        "close": pool.close,
    }[event]()
    clock.skip(100, pool)
    assert token.raw.alive and other.raw.alive
    pool.restore(token)
    assert token.connection.closes == 1
    pool.restore(other)


def test_discard_closes_the_connection_and_frees_its_slot(new_pool, maker):
    pool = new_pool(max_size=1)
    with pool.borrow() as token:
        pool.discard(token)
        assert token.connection.closed
    pool.discard(None)
    assert_whole(pool, maker)


def test_retire_all_replaces_idle_and_connecting_connections(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker)
    caller = spawn(pool.borrow)
    pool.retire_all()
    maker.succeed()
    maker.succeed()
    with result(caller) as token:
        assert maker.open == [token.raw] == maker.connections[1:]
    pool.retire_all()
    settle()
    assert not maker.open


def test_growing_serves_those_who_wait(new_pool):
    pool = new_pool(max_size=1)
    with pool.connection():
        waiter = spawn(pool.borrow)
        pool.resize(2)
        pool.restore(result(waiter))
    assert pool.max_size == pool.stats().size == 2


def test_shrinking_repays_the_debt_before_serving_anyone(new_pool, maker):
    pool = new_pool(max_size=4)
    tokens = [pool.borrow() for _ in range(4)]
    pool.restore(tokens.pop())
    pool.resize(1)
    waiter = spawn(pool.borrow)
    for left in 3, 2, 1:
        assert (len(maker.open), waiter.ready()) == (left, False)
        pool.restore(tokens.pop())
        settle()
    pool.restore(result(waiter))
    assert maker.attempts == 4
    assert_whole(pool, maker)


def test_the_cap_can_be_lifted_while_connections_are_open(new_pool):
    pool = new_pool(max_size=2)
    fill(pool, 2)
    pool.resize(math.inf)
    pool.retire_all()
    settle()
    assert len(set(fill(pool, 5))) == 5


@pytest.mark.parametrize(("min_idle", "expected"), [(0, 1), (3, 3), (40, 40)])
def test_warm_waits_for_min_idle_or_one(new_pool, min_idle, expected):
    pool = new_pool(MockMaker(connect_time=0.002), min_idle=min_idle, max_size=50)
    pool.warm()
    pool.warm()
    assert pool.stats() == Stats(size=expected, idle=expected, created=expected)


def test_warm_raises_what_borrow_would(new_pool):
    with pytest.raises(ConnectError):
        new_pool(MockMaker(error=OSError)).warm()


def test_close_fails_waiters_and_later_callers(new_pool, maker):
    with new_pool(max_size=1) as pool:
        token = pool.borrow()
        waiter = spawn(pool.borrow)
    assert pool.closed
    assert isinstance(result(waiter), PoolClosed)
    for call in pool.borrow, pool.warm, pool.connection().__enter__:
        with pytest.raises(PoolClosed, match="mock://origin"):
            call()
    pool.restore(token)
    pool.close()
    assert [connection.closes for connection in maker.connections] == [1]


def test_close_waits_for_loans_as_long_as_it_is_told(new_pool, maker):
    pool = new_pool()
    token = pool.borrow()
    pool.close(timeout=0.01)
    assert token.raw.alive
    gevent.spawn_later(0.01, pool.restore, token)
    pool.close(timeout=10)
    assert not maker.open


def test_a_connect_that_outlives_close_is_closed(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker)
    spawn(pool.borrow)
    pool.close()
    maker.succeed()
    eventually(lambda: maker.connections[0].closed)


def test_stats_are_a_frozen_snapshot(new_pool):
    maker = GatedMaker()
    pool = new_pool(maker)
    callers = [spawn(pool.borrow) for _ in range(3)]
    maker.succeed()
    before = pool.stats()
    maker.succeed()
    maker.succeed()
    pool.discard(result(callers[0]))
    pool.restore(result(callers[1]))
    assert before == Stats(size=1, borrowed=1, waiting=2, connecting=2, borrows=1, created=1)
    assert pool.stats() == Stats(size=2, idle=1, borrowed=1, borrows=3, created=3, closed=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.size = 0
    pool.restore(result(callers[2]))


def test_reprs_show_the_state(new_pool):
    pool = new_pool(name="cache")
    assert (pool.name, pool.origin, pool.max_size) == ("cache", "mock://origin", 10)
    with pool.borrow() as token:
        assert (type(token), type(token.state)) == (Token, ConnectionState)
        assert repr(pool) == "<URIPool cache (mock://origin) size=1/10 borrowed=1 waiting=0>"
        state = r"<ConnectionState BORROWED_VALID age=[\d.]+s borrowers=1 local=mock:\d+>"
        assert re.fullmatch(f"<Token on loan {state}>", repr(token))
    assert repr(token).startswith("<Token restored <ConnectionState NOT_BORROWED_VALID")
    pool.close()
    assert " closed size=0/10" in repr(pool)


def test_the_hub_can_close_a_pool_whose_connections_yield_to_close(new_pool):
    def close(self):
        gevent.sleep(0)
        self.closes += 1

    pool = new_pool(maker := MockMaker(connection_with(close=close)))
    fill(pool, 2)
    gevent.get_hub().loop.run_callback(pool.close)  # as a signal handler does in an idle program
    eventually(lambda: not maker.open)
