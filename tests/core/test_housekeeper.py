import gc
import math

import gevent
import pytest

from greenpool.testing import MockMaker
from tests.core.support import (
    connection_with,
    eventually,
    explode,
    fill,
    hang,
    result,
    settle,
    spawn,
)

pytestmark = pytest.mark.usefixtures("simulated")


@pytest.mark.parametrize("option", ["idle_timeout", "max_lifetime"])
def test_an_untouched_pool_closes_what_has_grown_old(new_pool, maker, option):
    pool = new_pool(**{option: 0.08})
    fill(pool, 3)
    eventually(lambda: not maker.open)
    assert pool.stats().size == 0


def test_idle_connections_close_oldest_first_down_to_min_idle(new_pool, maker, clock):
    pool = new_pool(min_idle=2, max_size=5)
    connections = fill(pool, 5)
    clock.skip(45, pool)
    assert len(maker.open) == 5
    clock.skip(6, pool)
    assert set(maker.open) == set(connections[-2:])


def test_min_idle_is_kept_up_through_loans_and_deaths(new_pool, maker):
    pool = new_pool(min_idle=2, idle_timeout=0.1)
    with pool.connection() as raw:
        eventually(lambda: pool.stats().idle == 2)
        for connection in maker.open:
            if connection is not raw:
                connection.die()
        eventually(lambda: pool.stats().closed == pool.stats().idle == 2)


def test_pings_keep_a_connection_alive_but_not_past_idle_timeout(new_pool, clock):
    pool = new_pool(ping_interval=20)
    [connection] = fill(pool, 1)
    for pings in 0, 1, 1, 2:
        clock.skip(11, pool)
        assert (connection.pings, connection.alive) == (pings, True)
    clock.skip(11, pool)
    assert connection.closed


@pytest.mark.parametrize("ping", [lambda _: False, explode, hang])
def test_a_ping_that_fails_retires_the_connection(new_pool, ping):
    pool = new_pool(MockMaker(connection_with(ping=ping)), ping_interval=0.01, connect_timeout=0.1)
    [connection] = fill(pool, 1)
    eventually(lambda: connection.closed)


def test_a_connection_is_not_lent_during_its_ping(new_pool, clock):
    answer = gevent.event.AsyncResult()
    maker = MockMaker(connection_with(ping=lambda _: answer.get()))
    pool = new_pool(maker, max_size=1, ping_interval=20)
    connections = fill(pool, 1)
    clock.skip(21, pool)
    waiter = spawn(fill, pool, 1)
    assert not waiter.ready()
    answer.set(True)
    assert result(waiter) == connections


def test_connections_that_report_their_deaths_are_closed_with_no_traffic(new_pool, maker):
    pool = new_pool(max_size=20)
    for connection in fill(pool, 20):
        connection.die()
    eventually(lambda: not maker.open, timeout=0.9)


def test_a_dormant_pool_polls_what_it_cannot_watch(new_pool, monkeypatch):
    monkeypatch.setattr("greenpool.core.schedule.POLL_INTERVAL", 0.02)
    pool = new_pool(MockMaker(connection_with(reports_death=False)), hold_warning=0.04)
    [connection] = fill(pool, 1)
    gevent.sleep(0.08)
    connection.alive = False
    eventually(lambda: connection.closed)


def test_a_collected_pool_closes_its_idle_connections(new_pool, new_router, maker):
    fill(new_pool(idle_timeout=math.inf, min_idle=1), 3)
    new_router().warm("mock://a", "mock://b")
    gc.collect()
    settle()
    assert len(maker.connections) >= 5
    assert not maker.open


def test_a_dormant_origin_with_nothing_due_sets_no_timer_off(new_router, simulated):
    router = new_router()
    router.warm(*(f"mock://{number}" for number in range(50)))
    gevent.sleep(5)
    steps = []
    simulated.before_step = lambda: steps.append(simulated.time)
    gevent.sleep(40)
    assert len(steps) < 10 and router.stats().idle == 50
    gevent.sleep(7)
    assert router.stats().idle == 0
