"""The pool alone, beside SQLAlchemy's QueuePool and urllib3's pool."""

import gc
import itertools
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import gevent
import urllib3
from sqlalchemy.pool import QueuePool

from benchmarks.harness import compare, concurrently, measure, scaled, settings
from greenpool import ConnectionPool, URIPool
from greenpool.makers import SocketMaker
from greenpool.testing import MockConnection, MockMaker
from tests.servers import Certificates, Nginx

URI = "mock://origin"
LOANS = 200_000
ORIGINS = 1000
SOCKETS = 500


def expect(condition):
    if not condition:
        raise AssertionError("a pool did not do the work that was being timed")


def queue_pool(size=10):
    return QueuePool(MockConnection, pool_size=size, max_overflow=0, reset_on_return=None)


def borrow_and_restore(pool):
    def batch():
        before = pool.stats().borrows
        for _ in range(scaled(LOANS)):
            pool.restore(pool.borrow())
        expect(pool.stats().size == pool.stats().idle == 1)
        return pool.stats().borrows - before

    return batch


def connect_and_close(pool):
    def batch():
        for _ in range(total := scaled(LOANS // 4)):
            pool.connect().close()
        expect(pool.checkedin() == 1)
        return total

    return batch


def on_mocks():
    peers = {"SQLAlchemy QueuePool": connect_and_close(queue_pool())}
    with URIPool(URI, MockMaker()) as pool:
        yield compare(
            "Borrow and restore, mock", borrow_and_restore(pool), peers, target=3.5, headline=True
        )

        def with_block():
            for _ in range(total := scaled(LOANS)):
                with pool.connection():
                    pass
            expect(pool.stats().size == pool.stats().idle == 1)
            return total

        yield compare("`with pool.connection()`, mock", with_block, peers)


def on_a_socket(host, port):
    stock = urllib3.HTTPConnectionPool(host, port, maxsize=10, block=True)
    expect(stock.request("GET", "/").status == 200)

    def get_and_put():
        # urllib3 has no public way to borrow. These two are what each of its requests calls.
        for _ in range(total := scaled(LOANS // 10)):
            stock._put_conn(connection := stock._get_conn())
        expect(connection.sock is not None and stock.num_connections == 1)
        return total

    with stock, URIPool(f"tcp://{host}:{port}", SocketMaker()) as pool:
        work = "Borrow and restore, live socket"
        yield compare(work, borrow_and_restore(pool), {"urllib3": get_and_put}, target=5)


class Line:
    """Greenlets that queue for one connection, and queue again as soon as they have had it."""

    def __init__(self, waiters):
        self.waiters = waiters
        self.pool = URIPool(URI, MockMaker(), max_size=1, borrow_timeout=600)
        self.token = self.pool.borrow()
        self.greenlets = [gevent.spawn(self._circle) for _ in range(waiters)]
        gevent.idle()

    def _circle(self):
        while True:
            self.pool.restore(self.pool.borrow())

    def __call__(self):
        before = self.pool.stats().borrows
        for _ in range(max(scaled(LOANS // 4) // self.waiters, 1)):
            self.pool.restore(self.token)
            self.token = self.pool.borrow()
        expect(self.pool.stats().waiting == self.waiters)
        return self.pool.stats().borrows - before

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        gevent.killall(self.greenlets)
        self.pool.restore(self.token)
        self.pool.close()


def hand_offs():
    with Line(10_000) as long, Line(100) as short:
        yield compare("Hand-off, 10,000 waiters", long, {"100 waiters": short}, target=0.5)


def contended(greenlets, size):
    """Each greenlet yields while it holds a connection, so the rest must queue."""
    theirs = queue_pool(size)

    def ours(_):
        token = pool.borrow()
        gevent.sleep(0)
        pool.restore(token)

    def sqlalchemy(_):
        connection = theirs.connect()
        gevent.sleep(0)
        connection.close()

    total = max(scaled(LOANS // 5), greenlets * 10)
    with URIPool(URI, MockMaker(), max_size=size) as pool:
        yield compare(
            f"{greenlets:,} greenlets on {size} connections, yielding in each loan",
            lambda: concurrently(greenlets, total, ours),
            {"SQLAlchemy QueuePool": lambda: concurrently(greenlets, total, sqlalchemy)},
        )


def routed(origins):
    """Finding the origin's pool is timed too. The peer is a dict of pools."""
    uris = [f"mock://host-{number}" for number in range(origins)]
    visits = random.Random(origins).choices(uris, k=scaled(LOANS // 2))
    theirs = {uri: queue_pool() for uri in uris}

    def ours():
        for uri in visits:
            router.restore(router.borrow(uri))
        return len(visits)

    def sqlalchemy():
        for uri in visits:
            theirs[uri].connect().close()
        return len(visits)

    with ConnectionPool(MockMaker()) as router:
        router.warm(*uris)
        work = f"Borrow and restore through the router, {origins:,} origin{'s' * (origins > 1)}"
        yield compare(work, ours, {"SQLAlchemy QueuePool": sqlalchemy})
        expect(router.stats().created == router.stats().idle == origins)


class AnyLabel(SocketMaker):
    """Lets many origins lead to one server."""

    def origin(self, uri):
        return uri

    def make_connection(self, uri):
        return super().make_connection(uri.partition("#")[0])


def background_cpu(uri):
    with ConnectionPool(AnyLabel()) as router:
        router.warm(*(f"{uri}#{number}" for number in range(ORIGINS)))
        gevent.sleep(2.5)  # long enough for each to notice that it is unused
        seconds = 2 if settings.quick else 10
        start = time.process_time()
        gevent.sleep(seconds)
        used = time.process_time() - start
        expect(router.stats().idle == ORIGINS)
    return used / seconds * 1e3


def kib_each(build):
    """Python's memory per idle connection. The kernel's socket buffers are not counted."""
    gc.collect()
    tracemalloc.start()
    with build() as pool:
        gevent.sleep(2.5)  # so that the watchers of a dormant pool are counted
        gc.collect()
        used, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        expect(pool.stats().idle == SOCKETS)
    return used / SOCKETS / 1024


def at_rest(uri):
    def one_origin():
        pool = URIPool(uri, SocketMaker(), max_size=SOCKETS, min_idle=SOCKETS)
        pool.warm()
        return pool

    def many_origins():
        router = ConnectionPool(AnyLabel())
        router.warm(*(f"{uri}#{number}" for number in range(SOCKETS)))
        return router

    work = f"CPU each second for {ORIGINS:,} idle origins"
    yield measure(work, lambda: background_cpu(uri), "ms")
    yield measure("Memory per idle connection", lambda: kib_each(one_origin), "KiB", limit=20)
    work = "Memory per idle origin, with its connection"
    yield measure(work, lambda: kib_each(many_origins), "KiB", limit=20)


def import_time():
    script = (
        "import gevent, time; start = time.process_time(); import greenpool;"
        " print(time.process_time() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:  # the first run compiles, as installing would
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", script]
        runs = [float(subprocess.check_output(command)) for _ in range(6)]
    return statistics.median(runs[1:]) * 1e3


def run():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * ORIGINS), most))
    yield from itertools.chain(
        on_mocks(), routed(1), routed(ORIGINS), hand_offs(), contended(50, 10), contended(1000, 10)
    )
    with Certificates() as certs, Nginx(certs) as nginx:
        yield from on_a_socket(nginx.host, nginx.port)
        yield from at_rest(f"tcp://{nginx.host}:{nginx.port}")
    yield measure("`import greenpool`, after gevent", import_time, "ms")
