import gc
import math
import weakref

import gevent
import pytest

from greenpool import BorrowTimeout, ConnectError, ConnectTimeout, PoolClosed, Stats
from tests.core.support import fill, settle
from tests.support import eventually

A, B = "mock://a", "mock://b"


def test_uris_share_a_pool_only_if_the_maker_gives_them_one_origin(new_router, maker):
    router = new_router()
    assert router.pool_for(f"{A}/1") is not router.pool_for(f"{A}/2")
    maker.origin = lambda uri: uri.rsplit("/", 1)[0]
    router = new_router()
    with router.connection(f"{A}/1") as first:
        pass
    with router.connection(f"{A}/2") as second:
        assert second is first
    assert [pool.origin for pool in router.pools()] == [A]


def test_origins_never_wait_for_each_other(new_router, maker):
    router = new_router(max_size=1)
    with router.connection(A):
        with pytest.raises(BorrowTimeout, match=A):
            router.borrow(A, timeout=0)
        router.restore(router.borrow(B))
        assert router.stats().size == 2


def test_a_calls_arguments_reach_the_origins_pool(new_router, maker):
    router = new_router()
    router.warm(A)
    router.discard(router.borrow(A, fresh=True))
    assert [connection.closed for connection in maker.connections] == [False, True]
    maker.connect_time = math.inf
    with pytest.raises(ConnectTimeout):
        router.borrow(B, connect_timeout=0.002)
    with pytest.raises(ConnectTimeout), router.connection(B, connect_timeout=0.002):
        pass
    router.restore(None)
    router.discard(None)


def test_resize_and_retire_all_reach_every_origin(new_router, maker):
    router = new_router()
    router.warm(A, B)
    router.resize(3)
    assert {router.pool_for(uri).max_size for uri in (A, B, "mock://new")} == {3}
    router.retire_all()
    settle()
    assert not maker.open
    router.warm()
    assert router.stats().idle == 2


def test_warm_raises_an_origins_error(new_router, maker):
    maker.error = OSError
    with pytest.raises(ConnectError):
        new_router().warm(A, B)


def test_unused_origins_are_freed_and_their_counts_are_kept(new_router):
    router = new_router(idle_timeout=0.02)
    pools = []
    for number in range(1000):
        pools.append(weakref.ref(router.pool_for(f"mock://{number}")))
        router.restore(router.borrow(f"mock://{number}"))
    eventually(lambda: not router.pools())
    gc.collect()
    assert not any(pool() for pool in pools)
    assert router.stats() == Stats(borrows=1000, created=1000, closed=1000)


def test_an_origin_that_someone_holds_never_gets_a_second_pool(new_router):
    router = new_router(idle_timeout=0.02)
    pool = router.pool_for(A)
    fill(pool, 1)
    eventually(lambda: not router.stats().size)
    gevent.sleep(0.05)
    assert router.pool_for(A) is pool


def test_an_origins_own_size_is_remembered(new_router):
    router = new_router()
    router.pool_for(A).resize(2)
    gc.collect()
    assert router.pool_for(A).max_size == 2


def test_an_origin_whose_pool_was_closed_gets_a_new_one(new_router):
    router = new_router()
    with router.connection(A) as old:
        router.pool_for(A).close()
        with router.connection(A) as new:
            assert new is not old


def test_close_reaches_every_origin(new_router, maker):
    with new_router(name="api") as router:
        assert router.describe() == "no origins"
        router.warm(A)
        token = router.borrow(B)
        assert repr(router) == "<ConnectionPool 'api' origins=2>"
        assert all(f"api ({uri})" in router.describe() for uri in (A, B))
    assert (router.closed, router.name, maker.open) == (True, "api", [token.raw])
    for uri in A, B, "mock://new":
        with pytest.raises(PoolClosed):
            router.borrow(uri)
    router.restore(token)
    assert not maker.open
