"""Kills, timeouts, dropped tokens, and loans that outlive what the pool has planned."""

import gc
import random
from contextlib import closing

import gevent
import pytest
from gevent.pool import Pool

from greenpool import BorrowTimeout
from tests.support import eventually, open_descriptors


def assert_whole(protocol, pool):
    """Every slot can be borrowed and used, and there is not one more."""
    tokens = [pool.borrow(timeout=10) for _ in range(pool.max_size)]
    with pytest.raises(BorrowTimeout):
        pool.borrow(timeout=0.01)
    for token in tokens:
        with token:
            protocol.exchange(token.raw, "whole")


def yield_in_hooks(maker):
    """Have ``reset`` and ``close`` yield, as they may, so that kills land in them too."""
    make = maker.make_connection

    def make_connection(uri):
        connection = make(uri)
        reset, close = connection.reset, connection.close

        def slow_reset(raw, error):
            gevent.sleep(0)
            return reset(raw, error)

        def slow_close():
            try:
                gevent.sleep(0)
            finally:
                close()

        connection.reset, connection.close = slow_reset, slow_close
        return connection

    maker.make_connection = make_connection
    return maker


@pytest.mark.filterwarnings("ignore:libuv only supports millisecond")
def test_a_storm_of_timeouts_and_kills_loses_nothing(protocol, server, pool_to):
    baseline = open_descriptors()
    pool = pool_to(server.uri, yield_in_hooks(protocol.maker()), max_size=5)
    rng = random.Random(1)
    finished = []

    def call(number, limit):
        with gevent.Timeout(limit, False):
            protocol.call(pool, f"word{number}")
            finished.append(number)

    def kill(victim, delays):
        for delay in delays:
            gevent.sleep(delay)
            victim.kill(block=False)

    callers, killers = Pool(10), Pool()
    for number in range(5000):
        delays = [rng.uniform(0, 0.004), 0][: number % 3]
        victim = callers.spawn(call, number, None if delays else rng.uniform(0, 0.004))
        killers.spawn(kill, victim, delays)
    callers.join(raise_error=True)
    killers.join()
    assert 0 < len(finished) < 5000
    assert pool.stats().closed > 0
    assert_whole(protocol, pool)
    assert pool.stats().reclaimed == 0
    pool.close()
    eventually(lambda: open_descriptors() <= baseline)


@pytest.mark.parametrize("blow", [gevent.GreenletExit, gevent.Timeout])
@pytest.mark.parametrize("restore_first", [True, False])
def test_a_waiter_killed_as_it_is_served_passes_the_connection_on(
    protocol, server, pool_to, restore_first, blow
):
    pool = pool_to(server.uri, max_size=1)
    token = pool.borrow()

    def call():
        try:
            return protocol.call(pool)
        except blow as error:
            return error

    first, second = gevent.spawn(call), gevent.spawn(call)
    eventually(lambda: pool.stats().waiting == 2)

    def in_one_turn():
        steps = [lambda: pool.restore(token), lambda: first.throw(blow())]
        for step in steps if restore_first else reversed(steps):
            step()

    # From the hub, as a timer does it, so that the blow overtakes the waiter's wake-up.
    gevent.get_hub().loop.run_callback(in_one_turn)
    assert isinstance(first.get(), blow)
    assert second.get() == token.connection.local_address
    assert server.accepted == 1


def through_with(protocol, pool, interruption):
    with interruption, pool.connection() as raw:
        protocol.exchange(raw, "held")


def through_finally(protocol, pool, interruption):
    token = None
    with interruption:
        try:
            token = pool.borrow()
            protocol.exchange(token.raw, "held")
        finally:
            pool.restore(token)


def swallowed(protocol, pool, interruption):
    with pool.connection() as raw, interruption:
        protocol.exchange(raw, "held")


def never_read(protocol, pool, interruption):
    with pool.connection() as raw:
        protocol.send(raw, "held")


@pytest.mark.parametrize("leave", [through_with, through_finally, swallowed, never_read])
def test_nobody_gets_the_reply_to_an_interrupted_request(protocol, server, pool_to, leave):
    pool = pool_to(server.uri, max_size=1)
    first = protocol.call(pool)
    with closing(gevent.Timeout(0.01, False)) as interruption:
        leave(protocol, pool, interruption)
    eventually(lambda: "held" in server.words)
    with pool.borrow() as token:
        server.release.set()
        protocol.exchange(token.raw, "mine")
        assert token.connection.local_address != first


def drop(protocol, pool):
    protocol.send(pool.borrow().raw, "dropped")


def drop_in_a_cycle(protocol, pool):
    cycle = [pool.borrow()]
    cycle.append(cycle)
    protocol.send(cycle[0].raw, "dropped")


def die_holding(protocol, pool):
    def hold():
        token = pool.borrow()
        protocol.send(token.raw, "dropped")
        raise gevent.GreenletExit

    gevent.spawn(hold).join()


@pytest.mark.parametrize("lose", [drop, drop_in_a_cycle, die_holding])
def test_each_dropped_token_gives_its_slot_back_once(protocol, server, pool_to, cleanup, lose):
    baseline = open_descriptors()
    pool = pool_to(server.uri, max_size=3)
    cleanup.callback(gc.unfreeze)
    gc.freeze()  # so that a full collection takes no time
    cleanup.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(1, 1, 1)  # finalizers then run inside borrow and restore
    for _ in range(10):
        lose(protocol, pool)
        protocol.call(pool)
        gc.collect()
    assert_whole(protocol, pool)
    assert pool.stats().reclaimed == 10
    pool.close()
    eventually(lambda: gc.collect() >= 0 and open_descriptors() <= baseline)


def test_a_socket_that_outlives_its_dropped_token_still_works(protocol, server, pool_to):
    pool = pool_to(server.uri, max_size=1)
    raw = pool.borrow().raw
    protocol.send(raw, "orphan")
    protocol.call(pool)
    assert protocol.receive(raw) == "orphan"


UPHEAVALS = {
    "max_lifetime": lambda pool: None,
    "resize": lambda pool: pool.resize(1),
    "retire_all": lambda pool: pool.retire_all(),
    "close": lambda pool: pool.close(),
}


@pytest.mark.parametrize("upheaval", UPHEAVALS)
def test_a_long_poll_finishes_and_only_then_is_closed(protocol, server, pool_to, upheaval):
    lifetime = 0.1 if upheaval == "max_lifetime" else 600
    pool = pool_to(server.uri, protocol.maker(read_timeout=0.05), max_lifetime=lifetime)

    def poll():
        with pool.connection() as raw:
            protocol.set_timeout(raw, 300)
            protocol.exchange(raw, "held")

    polls = [gevent.spawn(poll) for _ in range(2)]
    eventually(lambda: len(server.words) == 2)
    UPHEAVALS[upheaval](pool)
    assert not gevent.wait(polls, timeout=0.12)
    assert pool.stats().borrowed == 2
    server.release.set()
    gevent.joinall(polls, raise_error=True)
    eventually(lambda: len(server.sockets) == (1 if upheaval == "resize" else 0))
