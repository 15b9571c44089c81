"""What an unused pool costs on a real event loop."""

import gevent
from gevent import socket

from greenpool.testing import MockMaker
from tests.core.support import connection_with
from tests.support import eventually, run_python


def test_dormant_origins_cost_nothing_until_a_descriptor_stirs(new_router, monkeypatch):
    monkeypatch.setattr("greenpool.core.schedule.POLL_INTERVAL", 0.01)
    ours, theirs = socket.socketpair()
    looks = []

    def is_open(self):
        looks.append(self)
        return self.alive

    def is_quiet():
        looks.clear()
        gevent.sleep(0.15)  # many rounds' worth
        return not looks

    kind = connection_with(is_open=is_open, reports_death=False, fileno=lambda _: ours.fileno())
    maker = MockMaker(kind)
    router = new_router(maker, hold_warning=0.04)
    with ours, theirs:
        router.warm(*(f"mock://{number}" for number in range(50)))
        if "libuv" not in type(gevent.get_hub().loop).__module__:  # there, the pool polls
            eventually(is_quiet)
        assert router.stats().idle == 50
        for connection in maker.open:
            connection.alive = False
        theirs.close()
        eventually(lambda: not maker.open)


def test_importing_does_nothing_and_an_idle_pool_holds_nothing_up():
    run_python(
        """
        import sys, threading
        import greenpool
        from gevent import _hub_local, monkey

        assert not {"ssl", "urllib3"} & set(sys.modules)
        assert not monkey.is_anything_patched()
        assert _hub_local.get_hub_if_exists() is None and threading.active_count() == 1

        import gevent.socket
        from greenpool.testing import MockConnection, MockMaker

        ours, theirs = gevent.socket.socketpair()

        class Watched(MockConnection):
            reports_death = False

            def fileno(self):
                return ours.fileno()

        router = greenpool.ConnectionPool(MockMaker(), ping_interval=0.01)
        for _ in range(2):  # the first borrow comes before the hub has ever run
            router.restore(router.borrow("mock://a"))
        pool = greenpool.URIPool("mock://b", MockMaker(Watched), min_idle=2, hold_warning=0.04)
        pool.warm()
        gevent.sleep(0.1)  # it goes dormant, and watches its descriptors
        gevent.wait()
        assert (router.stats().created, router.stats().idle, pool.stats().idle) == (1, 1, 2)
    """,
        timeout=20,
    )
