"""Servers that go silent, restart, stay down, refuse or move."""

import gevent
import pytest
from gevent import socket

from greenpool import ConnectError, ConnectionPool, ConnectTimeout
from tests.faults.echo import Callers, Echo
from tests.support import eventually, open_descriptors


def within(seconds, predicate):
    """Whether it comes true in time. Short sleeps are counted, so a stall of the machine is not."""
    return any(predicate() or gevent.sleep(0.01) for _ in range(round(seconds * 100)))


def test_service_returns_though_silent_connections_stay_silent(
    protocol, tls_server, proxy_to, pool_to
):
    proxy = proxy_to(tls_server)
    pool = pool_to(proxy.uri, max_size=4, connect_timeout=0.25, connect_grace=0.5)
    proxy.silence()
    first = gevent.spawn(pytest.raises, ConnectTimeout, pool.borrow)
    assert within(0.25 + 1, first.successful)
    held = []
    with Callers(protocol, pool, 20, tolerate=ConnectTimeout) as callers:
        eventually(lambda: held.append(proxy.open) or callers.errors >= 20)
        proxy.heal()
        assert within(0.25 + 1, lambda: callers.served)
    assert max(held) <= 2 * 4
    pool.close()
    eventually(lambda: proxy.open == 0)


def test_a_restart_fails_no_later_caller(protocol, tls_server, pool_to):
    pool = pool_to(tls_server.uri, max_size=20)
    before = protocol.crowd(pool, 20)
    eventually(lambda: pool.stats().idle == 20)
    tls_server.stop()
    tls_server.start()
    assert before.isdisjoint(protocol.crowd(pool, 40))


def test_connections_that_the_server_closed_go_without_any_traffic(protocol, server, pool_to):
    baseline = open_descriptors()
    pool = pool_to(server.uri, max_size=20)
    protocol.crowd(pool, 20)
    eventually(lambda: pool.stats().idle == len(server.sockets) == 20)
    server.hang_up()
    eventually(lambda: open_descriptors() <= baseline)
    protocol.call(pool)


def test_a_server_that_is_down_is_not_hammered_and_is_soon_found_again(protocol, server, pool_to):
    pool = pool_to(server.uri)
    server.stop()
    with Callers(protocol, pool, 200, pause=0, tolerate=ConnectError) as callers:
        gevent.sleep(2)
        assert pool.stats().connect_failures < 50
        eventually(lambda: callers.errors >= 200)
        server.start()
        assert within(1, lambda: callers.served)


def test_existing_connections_serve_everyone_while_new_ones_are_refused(
    protocol, server, proxy_to, pool_to
):
    proxy = proxy_to(server)
    pool = pool_to(proxy.uri)
    existing = protocol.crowd(pool, 2)
    proxy.refuse()
    assert protocol.crowd(pool, 200) <= existing
    assert pool.stats().connect_failures > 0


@pytest.fixture
def twin(protocol, server, cleanup):
    """A second server on the same port, at another loopback address."""
    cleanup.callback((echo := Echo(protocol, host="127.0.0.2", port=server.port)).stop)
    return echo


def test_traffic_follows_a_name_that_moves(protocol, server, twin, resolver, pool_to):
    resolver.names["moving.test"] = [server.host]
    pool = pool_to(f"{server.scheme}://moving.test:{server.port}", max_lifetime=0.2)
    with Callers(protocol, pool, 10):
        eventually(lambda: len(server.words) > 20)
        resolver.names["moving.test"] = [twin.host]
        assert within(0.2 + 1, lambda: twin.words and not server.sockets)


@pytest.mark.parametrize("fault", ["refuses", "is silent"])
def test_the_next_address_is_tried_in_time(
    protocol, server, twin, resolver, pool_to, cleanup, fault
):
    server.stop()
    if fault == "is silent":  # a listener whose backlog is full ignores new connections
        listener = cleanup.enter_context(socket.socket())
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((server.host, server.port))
        listener.listen(0)
        cleanup.enter_context(socket.socket()).connect((server.host, server.port))
    baseline = open_descriptors()
    resolver.names["pair.test"] = [server.host, twin.host]
    with pool_to(f"{server.scheme}://pair.test:{server.port}") as pool:
        protocol.call(pool)
        assert twin.words == ["hello"]
        assert pool.stats().connect_failures == 0
    eventually(lambda: open_descriptors() <= baseline)


def test_a_stuck_lookup_delays_no_other_origin(protocol, server, resolver, cleanup):
    resolver.names["fine.test"] = [server.host]
    router = cleanup.enter_context(
        ConnectionPool(protocol.maker(), max_size=30, connect_timeout=60)
    )
    stuck = router.pool_for(f"{server.scheme}://stuck.test:{server.port}")
    waiters = [gevent.spawn(stuck.borrow) for _ in range(30)]
    cleanup.callback(gevent.killall, waiters)
    eventually(lambda: stuck.stats().connecting == 30)
    protocol.call(router.pool_for(f"{server.scheme}://fine.test:{server.port}"))
    assert resolver.stuck == 1
