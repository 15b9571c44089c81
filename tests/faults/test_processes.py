"""Forks, patch order and native threads."""

import gc
import threading

import gevent
import pytest
from gevent.threadpool import ThreadPool

from greenpool import BorrowTimeout
from tests.support import eventually, open_descriptors, run_python

FORK = """
    import sys

    name, uri, patch = sys.argv[1:]
    if patch == "patched":
        from gevent import monkey
        monkey.patch_all()

    import os, subprocess
    import gevent
    from greenpool import URIPool
    from tests.faults.protocols import PROTOCOLS

    protocol = PROTOCOLS[name]
    pool = URIPool(uri, protocol.maker(), max_size=3)
    idle, borrowed = pool.borrow(), pool.borrow()
    ours = {token.connection.local_address for token in (idle, borrowed)}
    protocol.send(borrowed.raw, "for-the-parent")
    connecting = gevent.spawn(protocol.call, pool, "connecting")
    while not pool.stats().connecting:
        gevent.sleep(0)
    gevent.sleep(0.02)  # into the handshake, which the server holds up until it is told

    def fork():
        if not (pid := os.fork()):
            assert pool.stats().size == 0
            pool.restore(borrowed)
            for _ in range(20):
                assert protocol.crowd(pool, 3).isdisjoint(ours)
            pool.close()
            sys.exit()
        return pid

    connecting.kill()
    pool.restore(idle)
    assert (pool.stats().idle, pool.stats().borrowed, pool.stats().connecting) == (1, 1, 1)
    child = fork()
    subprocess.run(["true"], check=True)
    protocol.call(pool, "go-on")
    for _ in range(20):
        protocol.crowd(pool, 3)
    assert os.waitpid(child, 0)[1] == 0
    assert protocol.receive(borrowed.raw) == "for-the-parent"
    pool.restore(borrowed)
    while pool.stats().connecting:
        gevent.sleep(0.005)
    tokens = [pool.borrow() for _ in range(3)]
    for token in tokens:
        protocol.exchange(token.raw, "unharmed")
    assert {token.connection.local_address for token in tokens} > ours
    stats = pool.stats()
    print(stats.created, stats.closed, stats.connect_failures)
"""


@pytest.mark.parametrize("patch", ["patched", "unpatched"])
def test_a_child_leaves_its_parents_connections_alone(protocol_name, tls_server, patch):
    """Under TLS, one byte read or written by the child would break the parent's connection."""

    def hold_the_third():
        if tls_server.accepted == 3:
            eventually(lambda: "go-on" in tls_server.words)

    tls_server.greeting = hold_the_third
    assert run_python(FORK, protocol_name, tls_server.uri, patch).split() == ["3", "0", "0"]


PATCH_ORDER = """
    import sys, warnings
    from gevent import monkey

    name, uri, order = sys.argv[1:]
    if order == "first":
        monkey.patch_all()

    from greenpool import URIPool
    from tests.faults.protocols import PROTOCOLS
    import gevent

    protocol = PROTOCOLS[name]
    pool = URIPool(uri, protocol.maker())
    if order == "after use":
        protocol.call(pool)
    if order.startswith("after"):
        warnings.simplefilter("ignore", monkey.MonkeyPatchWarning)
        monkey.patch_all()
    gevent.joinall([gevent.spawn(protocol.call, pool, "held") for _ in "ab"], raise_error=True)
"""


@pytest.mark.parametrize("order", ["first", "after building", "after use", "never"])
def test_slow_tls_calls_overlap_in_any_patch_order(protocol_name, tls_server, order):
    def answer_once_both_have_asked():
        eventually(lambda: tls_server.words.count("held") == 2, timeout=20)
        tls_server.release.set()

    referee = gevent.spawn(answer_once_both_have_asked)
    run_python(PATCH_ORDER, protocol_name, tls_server.uri, order, timeout=25)
    referee.get()


def test_threads_share_the_cap_and_leave_nothing_when_they_end(protocol, server, pool_to):
    baseline = open_descriptors()
    pool = pool_to(server.uri, max_size=3)
    out, peaks, finished = set(), [], []

    def work(name):
        for number in range(20):
            with pool.borrow() as token:
                out.add(token)
                peaks.append(len(out))
                protocol.exchange(token.raw, f"{name}-{number}")
                out.remove(token)
        finished.append(name)

    def work_and_end(name):
        work(name)
        gevent.get_hub().destroy(destroy_loop=True)

    threads = [threading.Thread(target=work_and_end, args=[f"thread{n}"]) for n in range(3)]
    for thread in threads:
        thread.start()
    work("main")
    eventually(lambda: not any(thread.is_alive() for thread in threads))
    assert len(finished) == 4
    assert max(peaks) <= 3
    assert len(protocol.crowd(pool, 30)) <= 3
    pool.close()
    eventually(lambda: not server.sockets)
    eventually(lambda: gc.collect() >= 0 and open_descriptors() <= baseline)


def test_the_threadpool_and_the_hub_take_turns_at_one_connection(
    protocol, server, pool_to, cleanup
):
    pool = pool_to(server.uri, max_size=1)
    cleanup.callback((workers := ThreadPool(3)).kill)
    jobs = [workers.spawn(protocol.call, pool, f"job{number}") for number in range(9)]
    protocol.crowd(pool, 9)
    assert all(job.get() for job in jobs)
    assert len(server.words) == 18


def test_a_lone_greenlet_that_borrows_twice_times_out(protocol, server, pool_to):
    pool = pool_to(server.uri, max_size=1)
    errors = []

    def alone_on_its_hub():
        with pool.connection():
            try:
                pool.borrow(timeout=0.05)
            except BaseException as error:
                errors.append(type(error))

    (thread := threading.Thread(target=alone_on_its_hub)).start()
    eventually(lambda: not thread.is_alive())
    assert errors == [BorrowTimeout]
    protocol.call(pool)
