"""The longest that a flooding server holds the event loop, in CPU time, for each kind of flood."""

import gc
import gzip
import os
import signal
import struct
import time
from contextlib import contextmanager, suppress

import gevent
from gevent import socket

from benchmarks.harness import measure
from greenpool import URIPool
from greenpool.http import Client, RequestError
from greenpool.makers import Urllib3Maker

SECONDS = 0.5


def frame(kind, flags, stream, payload=b""):
    return struct.pack("!IBI", len(payload) << 8 | kind, flags, stream) + payload


OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
GZIP = OK + b"Content-Encoding: gzip\r\n\r\n"
#: What the server sends first, and then for ever.
HTTP1 = {
    "one-byte chunks": (CHUNKED, b"1\r\nx\r\n"),
    "interim replies": (b"", b"HTTP/1.1 100\n\n"),
    "sloppy header lines": (OK + b"a:\n" * 9000 + b"\n", b"x"),
    "an endless body": (OK + b"\r\n", b"x"),
    "a gzip bomb": (GZIP, gzip.compress(bytes(50_000_000))),
    "empty gzip members": (GZIP, gzip.compress(b"")),
}
HEAD = frame(1, 4, 1, b"\x88")
HTTP2 = {
    "PING": (b"", frame(6, 0, 0, bytes(8))),
    "SETTINGS": (b"", frame(4, 0, 0)),
    "WINDOW_UPDATE": (b"", frame(8, 0, 0, b"\0\0\0\1")),
    "empty DATA": (HEAD, frame(0, 0, 1)),
    "padded one-byte DATA": (HEAD, frame(0, 8, 1, b"\0x")),
    "interim replies": (b"", frame(1, 4, 1, b"\x08\x03103")),
    "header blocks that expand": (b"", frame(1, 4, 1, b"\x08\x03103" + b"\x8f" * 20_000)),
}


@contextmanager
def flooding(first, endless, greeting=b""):
    """Serve one connection from another process, which is always faster than its client."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (child := os.fork()):
            try:
                sock, _ = listener.accept()
                sock.sendall(greeting)
                gevent.spawn(discard_input, sock)
                gevent.sleep(0.05)  # the request arrives
                sock.sendall(first)
                block = endless * max(1, 1_000_000 // len(endless))
                while True:
                    sock.sendall(block)
            except OSError:
                gevent.sleep(60)  # until it is killed
            finally:
                os._exit(0)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def discard_input(sock):
    with suppress(OSError):
        while sock.recv(1 << 20):
            pass


def longest_hold(call, *flood):
    """Milliseconds of CPU between two turns of a greenlet that wants to run all the time."""

    def tick():
        while True:
            gevent.sleep(0.001)
            ticks.append(time.process_time())

    with flooding(*flood) as url:
        gc.collect()  # a full collection is not the flood's doing
        ticks = [time.process_time()]
        ticker = gevent.spawn(tick)
        with gevent.Timeout(SECONDS, False):
            call(url)
        gevent.sleep(0.01)
        ticker.kill()
    return max(map(float.__sub__, ticks[1:], ticks, strict=False)) * 1000


def through_client(http2):
    def call(url):
        with Client(http2=http2, trust_env=False) as client, suppress(RequestError):
            for _ in client.get(url, stream=True, timeout=2 * SECONDS).iter_content():
                pass

    return call


def through_urllib3(url):
    with URIPool(url, Urllib3Maker()) as pool, pool.connection() as connection:
        connection.request("GET", "/", preload_content=False)
        for _ in connection.getresponse().stream():
            pass


def run():
    def row(work, call, *flood):
        return measure(f"loop held by {work}", lambda: longest_hold(call, *flood), "ms", limit=50)

    for name, flood in HTTP1.items():
        yield row(f"{name}, HTTP/1.1", through_client(False), *flood)
    yield row("one-byte chunks, Urllib3Maker", through_urllib3, *HTTP1["one-byte chunks"])
    for name, flood in HTTP2.items():
        yield row(f"{name}, HTTP/2", through_client("prior-knowledge"), *flood, frame(4, 0, 0))
