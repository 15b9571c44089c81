"""Many callers, descriptors, origins and pools."""

import gc
import os
import resource
import shutil
import weakref
from collections import Counter

import gevent
import gevent.ssl

from greenpool import ConnectionPool
from tests.support import eventually, open_descriptors


def test_a_slow_greeting_and_waves_of_callers_never_pass_the_cap(protocol, tls_server, pool_to):
    tls_server.greeting = lambda: gevent.sleep(0.3)
    pool = pool_to(tls_server.uri, max_size=4)
    for callers in 50, 200, 200:
        protocol.crowd(pool, callers)
    assert tls_server.accepted == 4


def test_greedy_callers_are_served_in_the_order_that_they_came(protocol, server, pool_to):
    pool = pool_to(server.uri, max_size=2, min_idle=2)
    pool.warm()
    asked, served = [], []

    def loop(name):
        while len(asked) < 1000:
            asked.append(name)
            with pool.connection() as raw:
                served.append(name)
                protocol.exchange(raw, name)

    gevent.joinall([gevent.spawn(loop, f"caller{n}") for n in range(50)], raise_error=True)
    assert served == asked
    counts = Counter(served).values()
    assert len(counts) == 50
    assert max(counts) - min(counts) <= 2


def test_descriptors_beyond_the_reach_of_select_work(protocol, tls_server, pool_to, cleanup):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limits[0] < 2048:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
        cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    for _ in range(1100):
        cleanup.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    pool = pool_to(tls_server.uri)
    first = protocol.call(pool)
    with pool.borrow() as token:
        assert token.connection.local_address == first
        assert token.connection.fileno() > 1100
    tls_server.hang_up()
    eventually(lambda: not token.connection.is_open())
    assert protocol.call(pool) != first


def test_ten_thousand_waiters_are_all_served_in_turn(protocol, server, pool_to):
    pool = pool_to(server.uri, max_size=1)
    served = []

    def wait(number):
        with pool.connection() as raw:
            served.append(number)
            if number % 100 == 0:
                protocol.exchange(raw, f"word{number}")

    with pool.borrow():
        jobs = [gevent.spawn(wait, number) for number in range(10_000)]
        eventually(lambda: pool.stats().waiting == 10_000)
    gevent.joinall(jobs, raise_error=True)
    assert served == list(range(10_000))
    assert server.accepted == 1


def test_origins_that_were_visited_once_leave_nothing_behind(protocol, server, resolver):
    baseline = open_descriptors()
    router = ConnectionPool(protocol.maker(), idle_timeout=0.02)
    remains = weakref.WeakSet()
    for number in range(1000):
        resolver.names[f"host{number}.test"] = [server.host]
        pool = router.pool_for(f"{server.scheme}://host{number}.test:{server.port}")
        with pool.borrow() as token:
            protocol.exchange(token.raw, "once")
            remains |= {pool, token.connection}
    del pool, token
    eventually(lambda: not router.pools() and open_descriptors() <= baseline)
    gc.collect()
    assert not remains
    assert router.stats().closed == server.accepted == 1000


def test_pools_with_the_same_tls_settings_load_certificates_once(
    protocol, tls_server, pool_to, certs, tmp_path, monkeypatch
):
    loads = []
    load = gevent.ssl.SSLContext.load_default_certs
    monkeypatch.setenv("SSL_CERT_FILE", str(shutil.copy(certs.ca, tmp_path)))
    monkeypatch.setattr(
        gevent.ssl.SSLContext, "load_default_certs", lambda self: loads.append(load(self))
    )
    for _ in range(500):
        with pool_to(tls_server.uri) as pool:
            protocol.call(pool)
    assert len(loads) == 1
