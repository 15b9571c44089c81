"""Idle connections give way before the process runs out of descriptors."""

import errno

import pytest

from greenpool import ConnectError
from greenpool.core.descriptors import Descriptors, descriptors
from greenpool.testing import MockMaker
from tests.core.support import connection_with, fill, settle
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("simulated")


@pytest.fixture
def maker(monkeypatch):
    """Its connections count against a limit of 128, of which ``others`` are in use elsewhere."""

    def connect_time():
        if len(maker.open) + maker.others >= 128:
            raise OSError(errno.EMFILE, "Too many open files")
        return 0

    monkeypatch.setattr("greenpool.core.descriptors._limit", lambda: 128)
    monkeypatch.setattr(descriptors, "__dict__", vars(Descriptors()))
    kind = connection_with(fileno=lambda _: len(maker.open) + maker.others)
    maker = MockMaker(kind, connect_time=connect_time)
    maker.others = 0
    return maker


def crawl(routers, count):
    for number in range(count):
        fill(routers[number % len(routers)].pool_for(f"mock://{number}"), 1)
        settle()


@pytest.mark.parametrize(("others", "most"), [(0, 68), (80, 21)])
def test_the_oldest_idle_connections_of_all_pools_give_way(new_router, maker, others, most):
    maker.others = others
    crawl([new_router(), new_router()], 300)
    assert 8 < len(maker.open) <= most
    assert maker.open == maker.connections[-len(maker.open) :]
    assert maker.attempts == 300


def test_loans_and_min_idle_are_kept(new_pool, new_router, maker):
    (kept := new_pool(min_idle=2)).warm()
    with new_pool().connection():
        crawl([new_router()], 100)
        assert maker.open[:3] == maker.connections[:3] and kept.stats().idle == 2


def test_a_load_test_keeps_its_connections_until_descriptors_run_out(new_router, maker):
    router = new_router(load_test=True)
    crawl([router], 128)
    assert len(maker.open) == 128
    fill(router.pool_for("mock://one-more"), 1)
    assert maker.connections[0].closed and router.stats().connect_failures == 0


def test_with_nothing_to_free_the_error_reaches_the_caller(new_pool, maker):
    maker.others = 128
    with pytest.raises(ConnectError, match="Too many open files"):
        new_pool().borrow()


def test_asking_the_system_after_a_failed_connect_keeps_no_descriptor():
    run_python(
        """
        from gevent import monkey; monkey.patch_all()
        import os, gevent
        from greenpool.core.descriptors import descriptors

        gevent.sleep(0.001)
        before = len(os.listdir("/dev/fd"))
        assert not descriptors.relieve(ConnectionRefusedError(), 0)
        assert len(os.listdir("/dev/fd")) == before
        """
    )
