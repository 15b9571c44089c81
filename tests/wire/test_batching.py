"""Small requests that are held until the end of the loop's turn."""

import math

import gevent
import pytest
from gevent import socket

from greenpool.wire import batching
from greenpool.wire.channel import Channel
from greenpool.wire.errors import Unprocessed
from greenpool.wire.http1 import Http1
from tests.recorder import reply
from tests.support import run_python


@pytest.fixture
def burst(monkeypatch, cleanup):
    """Start calls that all run in one turn, and return each with the server's socket."""

    def call(exchange, number):
        exchange.send("POST", f"/{number}", "", b"", None, math.inf)
        try:
            return exchange.receive().read_all()
        except Unprocessed as error:
            return error

    def burst(count):
        calls = []
        for number in range(count):
            near, far = map(cleanup.enter_context, socket.socketpair())
            job = gevent.spawn(call, Http1(Channel(near, 20.0), 1000), number)
            cleanup.callback(job.kill)
            calls.append((job, far))
        return calls

    monkeypatch.setattr(batching, "_GAP", math.inf)
    return burst


def has_arrived(sock):
    return bool(Channel(sock, 1.0).has_input())


def test_each_request_of_a_burst_goes_out_on_its_own_connection(burst):
    calls = burst(batching._SIZE + 3)
    arrived = gevent.spawn(lambda: [has_arrived(far) for _, far in calls]).get()
    assert arrived == [True] * (batching._SIZE + 1) + [False] * 2
    for _, far in calls:
        far.sendall(reply(far.recv(100).split()[1]))
    assert [job.get() for job, _ in calls] == [b"/%d" % number for number in range(len(calls))]


def test_a_request_after_a_pause_is_not_held(burst, monkeypatch):
    monkeypatch.setattr(batching, "_GAP", -1)
    calls = burst(3)
    assert gevent.spawn(lambda: all(has_arrived(far) for _, far in calls)).get()


def test_a_request_held_for_long_is_kept_from_a_connection_that_has_closed(burst, monkeypatch):
    monkeypatch.setattr(batching, "_LATE", -1)
    _, (job, far) = burst(2)
    gevent.spawn(far.shutdown, socket.SHUT_WR)
    assert isinstance(job.get(), Unprocessed)
    assert far.recv(100) == b""


def test_a_forked_child_does_not_send_the_requests_that_its_parent_holds():
    script = """
        import math, os, gevent
        from greenpool.http import Client, RequestError
        from greenpool.wire import batching
        from tests.recorder import OK, Recorder

        def fork():
            print(len(gevent.get_hub().greenpool_batch.held))
            if not (child := os.fork()):
                gevent.joinall(calls)
                print(sum(call.value == "failed" for call in calls))
                os._exit(0)
            os.waitpid(child, 0)

        def post():
            try:
                return client.post("/", b"once").status_code
            except RequestError:
                return "failed"

        batching._GAP = math.inf
        with Recorder(OK) as server:
            client = Client(f"http://127.0.0.1:{server.port}", min_idle=4, trust_env=False)
            client.pool.warm(client.base_url)
            calls = [gevent.spawn(post) for _ in range(4)]
            gevent.spawn(fork).get()
            print(*(call.get() for call in calls))
    """
    assert run_python(script).split() == ["3", "4", "200", "200", "200", "200"]
