import pytest

from tests.support import run_python

SCRIPT = """
    import sys
    if sys.argv[1] == "patched":
        from gevent import monkey; monkey.patch_all()
    import os, subprocess, traceback
    import gevent
    from gevent import socket
    from greenpool import ConnectError, ConnectionPool, Stats
    from greenpool.testing import MockConnection, MockMaker

    class Wired(MockConnection):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.sock, self.server = socket.socketpair()
            self.resets = 0

        def fileno(self):
            return self.sock.fileno()

        def reset(self, raw, error):
            self.resets += 1
            return True

    def attempt():
        try:
            return router.borrow("mock://a", timeout=10)
        except ConnectError as error:
            return error

    maker = MockMaker(Wired)
    router = ConnectionPool(maker, max_size=2, ping_interval=0.01)
    held = [router.borrow("mock://a"), router.borrow("mock://b")]
    router.warm("mock://c")
    inherited = list(maker.connections)
    for connection in inherited:
        connection.server.sendall(b"for the parent")
    maker.connect_time = 0.05
    waiter = gevent.spawn(attempt)
    while maker.attempts < 4:
        gevent.sleep(0)

    if not (pid := os.fork()):
        try:
            assert router.stats() == Stats()
            before = [(c.pings, c.resets, c.closes) for c in inherited]
            maker.error, maker.connect_time = OSError, 0
            router.restore(held[0])
            assert isinstance(waiter.get(), ConnectError) and maker.attempts == 5
            maker.error = None
            with router.connection("mock://c") as raw:
                assert raw not in inherited
            held.clear()
            gevent.sleep(0.08)
            assert [c.sock.recv(99) for c in inherited] == [b""] * 3
            assert router.stats().reclaimed == 0
            router.close()
            assert [(c.pings, c.resets, c.closes) for c in inherited] == before
            assert len(maker.connections) == 4
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    assert os.waitpid(pid, 0)[1] == 0
    subprocess.run(["true"], check=True)
    assert [c.sock.recv(99) for c in inherited] == [b"for the parent"] * 3
    for token in (*held, waiter.get()):
        router.restore(token)
    assert (router.stats().idle, router.stats().closed) == (4, 0)
"""


@pytest.mark.parametrize("mode", ["patched", "unpatched"])
def test_a_child_starts_empty_and_leaves_the_parents_connections_alone(mode):
    run_python(SCRIPT, mode, timeout=30)


DROPPED = """
    import os
    import gevent
    from greenpool import URIPool
    from greenpool.testing import MockMaker

    maker = MockMaker()
    URIPool("mock://a", maker).warm()
    assert maker.open  # the pool is gone, but its hub has not run since
    if not (pid := os.fork()):
        gevent.sleep(0.05)
        os._exit(maker.connections[0].closes)
    assert os.waitpid(pid, 0)[1] == 0
    while maker.open:
        gevent.sleep(0.01)
"""


def test_a_child_does_not_close_what_a_collected_pool_left_for_its_parent_to_close():
    run_python(DROPPED, timeout=30)


RESOLVING = """
    import sys
    if sys.argv[1] == "subprocess":
        from gevent import monkey; monkey.patch_all()
    import os, signal, subprocess
    # Registered first, so that it also ends a child that hangs in a later hook.
    os.register_at_fork(after_in_child=lambda: signal.alarm(10))
    import gevent
    from gevent import socket
    from greenpool import URIPool
    from greenpool.testing import MockMaker

    class Resolving(MockMaker):
        def make_connection(self, uri):
            socket.getaddrinfo("localhost", 80)
            return super().make_connection(uri)

    pool = URIPool("mock://a", Resolving())
    pool.warm()
    if sys.argv[1] == "subprocess":
        # The worker gets a hub and a thread pool of its own, which gevent.reinit() would wait for.
        gevent.get_hub().threadpool.apply(socket.getaddrinfo, ("localhost", 80))
        with gevent.Timeout(10):
            subprocess.run(["true"], check=True)
    elif pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        pool.warm()
        os._exit(0)
"""


@pytest.mark.parametrize("child", ["subprocess", "unpatched fork"])
def test_the_resolvers_threads_do_not_hang_a_child(child):
    run_python(RESOLVING, child, timeout=30)
