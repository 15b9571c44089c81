"""Deadlines that share a timer, and peers that never make a reader wait."""

import gzip
import itertools
import math
import time
from types import SimpleNamespace

import gevent
import pytest
from gevent import socket

from greenpool.wire.channel import Channel
from greenpool.wire.decoding import decoded
from greenpool.wire.errors import TooLarge
from greenpool.wire.http1 import Http1
from greenpool.wire.reply_files import PiecemealFile
from greenpool.wire.waiting import Deadlines
from tests.support import run_python

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def wait_out(deadlines, end):
    deadlines.wait(gevent.get_hub().switch, gevent.getcurrent().switch, end)


def test_each_deadline_is_met_in_order_and_none_early():
    def wait(seconds):
        wait_out(deadlines, start + seconds)
        met.append((seconds, time.monotonic() >= start + seconds))

    deadlines, met, start = Deadlines(gevent.get_hub().loop), [], time.monotonic()
    endless = gevent.spawn(wait, math.inf)
    gevent.spawn(deadlines.wait, lambda: None, met.append, start + 0.01)
    gevent.joinall([gevent.spawn(wait, seconds) for seconds in (0.02, 0.04, 0.06)], timeout=20)
    endless.kill()
    assert met == [(0.02, True), (0.04, True), (0.06, True)]


def test_a_wait_keeps_the_hub_running_on_a_timer_that_was_at_rest():
    script = """
        import time, gevent
        from greenpool.wire.waiting import Deadlines
        hub = gevent.get_hub()
        deadlines, resume = Deadlines(hub.loop), gevent.getcurrent().switch
        for pause in (0, 0.05):
            deadlines.wait(lambda: None, resume, time.monotonic() + 0.01)
            gevent.sleep(pause)
            end = time.monotonic() + 0.03
            print(deadlines.wait(hub.switch, resume, end), time.monotonic() >= end)
    """
    assert run_python(script).split() == ["None", "True"] * 2


def test_no_timer_is_left_to_hold_up_exit():
    script = """
        import gevent
        from gevent import socket
        from greenpool.wire.channel import Channel
        near, far = socket.socketpair()
        gevent.spawn(far.sendall, b"x")
        print(Channel(near, 1000).recv(), gevent.wait(timeout=20))
    """
    assert run_python(script).split() == ["b'x'", "True"]


@pytest.fixture
def flooded():
    """Make an exchange whose peer takes anything at once, and always has more to read."""
    near, far = socket.socketpair()

    def flooded(first, endless):
        far.sendall(b"x")
        channel = Channel(near, 30.0)
        reads = itertools.chain([first], itertools.repeat(endless))
        channel._recv, channel._recv_into, channel._send = lambda _: next(reads), bool, len
        return Http1(channel, math.inf)

    with near, far:
        yield flooded


def assert_lets_the_loop_run(work):
    """``work`` is endless. It is given a deadline, which it meets first only if it never yields."""
    with pytest.raises(InterruptedError), gevent.Timeout(0.03, InterruptedError):
        work(time.monotonic() + 10)


@pytest.mark.parametrize(
    ("first", "endless"),
    [
        (CHUNKED, b"1\r\nx\r\n" * 100),
        (b"HTTP/1.1 200 OK\r\n\r\n", b"x"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 900000000\r\n\r\n", b"x"),
        (b"HTTP/1.1 200 OK\r\nEndless: ", b"x"),
    ],
    ids=["tiny chunks", "until close", "counted", "a head"],
)
def test_an_endless_reply_lets_the_loop_run(flooded, first, endless):
    def work(deadline):
        exchange = flooded(first, endless)
        exchange.send("GET", "/", "", None, None, deadline)
        exchange.receive().read_all(deadline=deadline)

    assert_lets_the_loop_run(work)


def test_interim_replies_are_few_however_large_a_head_may_be(flooded):
    exchange = flooded(b"HTTP/1.1 100\n\n" * 256 + CHUNKED, b"")
    exchange.send("GET", "/", "", None, None, math.inf)
    with pytest.raises(TooLarge, match="too many interim replies"):
        exchange.receive()


def test_an_endless_upload_lets_the_loop_run(flooded):
    def work(deadline):
        exchange = flooded(b"", b"")
        exchange.channel._recv = lambda _: None
        exchange.send("PUT", "/", "", itertools.repeat(b"x"), None, deadline)

    assert_lets_the_loop_run(work)


def test_chunks_that_have_all_arrived_are_given_out_with_pauses():
    def work(deadline):
        reply = SimpleNamespace(pieces=[b"x", b""] * 500_000, complete=True)
        file = PiecemealFile(reply, lambda: None, None)
        while file.read_chunk(None):
            pass

    assert_lets_the_loop_run(work)


@pytest.mark.parametrize("content", [b"", bytes(1_000_000)], ids=["empty members", "a bomb"])
def test_endless_decompression_lets_the_loop_run(content):
    def work(deadline):
        pieces = itertools.repeat(gzip.compress(content))
        for _ in decoded(pieces, ["gzip"], SimpleNamespace(deadline=deadline)):
            pass

    assert_lets_the_loop_run(work)
