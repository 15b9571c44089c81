"""Reads and writes on a socket, under a deadline.

This module reaches inside gevent's sockets. Going straight to the non-blocking socket and its
watchers saves a third of a small exchange, and lets one wait cover reading and writing.
"""

from __future__ import annotations

import errno
import math
import ssl
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from gevent import get_hub, getcurrent
from gevent.exceptions import ConcurrentObjectUseError
from urllib3.util.ssltransport import SSLTransport

from greenpool.wire import tcp
from greenpool.wire.private.gevent import SOCKETS, TLS
from greenpool.wire.threads import hang_up, move_here, outermost

#: Enough for a 64 KiB body with its head, and small enough for ``malloc`` to serve cheaply.
READ_SIZE = 96 * 1024

#: libuv has no shorter timer.
_TICK = 0.001
#: TLS sends each 16 KiB record as a packet of its own. From this size, gathering them pays.
_CORK_SIZE = 48 * 1024

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TLS_ENDED = (ssl.SSLEOFError, ssl.SSLZeroReturnError)


class Channel:
    """One connected socket. Every wait ends at ``deadline`` or after ``timeout``, if sooner.

    Any thread may use it or close it, one at a time.
    """

    __slots__ = (
        "_base_timeout",
        "_hub",
        "_pending",
        "_readable",
        "_recv",
        "_recv_into",
        "_send",
        "closed",
        "deadline",
        "sock",
        "timeout",
    )

    _recv: Callable[[int], bytes]
    _recv_into: Callable[[memoryview], int]
    _send: Callable[[bytes | memoryview], int]
    _pending: Callable[[], int] | None

    def __init__(self, sock: Any, timeout: float) -> None:
        SOCKETS.require()
        TLS.require()
        #: The gevent socket: the outer one, if TLS runs inside a proxy's TLS.
        self.sock: Any = outermost(sock)
        outer = self.sock
        self.timeout = self._base_timeout = timeout
        self.deadline = math.inf
        self.closed = False
        self._hub = outer.hub
        self._readable = tcp.readable_probe(outer.fileno())
        tls = getattr(outer, "_sslobj", None)
        if outer is not sock:
            tls = _InnerTLS(sock, tls)
        if tls is None:
            plain = outer._sock
            self._recv, self._recv_into, self._send = plain.recv, plain.recv_into, plain.send
            self._pending = None
        else:
            self._recv, self._recv_into, self._send = tls.read, partial(tls.read, 0), tls.write
            self._pending = tls.pending

    def set_timeout(self, seconds: float) -> None:
        """Bound each wait. The kernel's patience with unacknowledged data follows it upwards."""
        if max(seconds, self.timeout) > self._base_timeout and seconds != self.timeout:
            tcp.set_user_timeout(self.sock, max(seconds, self._base_timeout))
        self.timeout = seconds

    def move(self) -> None:
        """Wait on the current thread's hub from now on. Never yields."""
        move_here(self.sock)
        self._hub = get_hub()

    def is_quiet(self) -> bool:
        """Say whether it is open with nothing to read. TLS session tickets count as nothing."""
        if not (self.closed or self._readable() or (self._pending and self._pending())):
            return True
        try:
            return self.recv_nowait() is None
        except OSError:
            return False

    def recv_nowait(self) -> bytes | None:
        """Return what has arrived: ``None`` for nothing, and ``b""`` at the end."""
        try:
            return self._recv(READ_SIZE)
        except _WOULD_BLOCK:
            return None
        except _TLS_ENDED:
            return b""

    def recv(self) -> bytes:
        """Return the next bytes, or ``b""`` at the end. May yield."""
        if monotonic() > self.deadline:  # a fast sender never makes us wait
            raise TimeoutError("timed out")
        while (data := self.recv_nowait()) is None:
            self.wait()
        return data

    def recv_into(self, view: memoryview) -> int:
        """Fill some of ``view``, and return how much: 0 at the end. May yield."""
        while monotonic() <= self.deadline:
            try:
                return self._recv_into(view)
            except _WOULD_BLOCK:
                pass
            except _TLS_ENDED:
                return 0
            self.wait()
        raise TimeoutError("timed out")

    def send_nowait(self, data: bytes | memoryview) -> int:
        """Send what the socket takes now. After a 0, the same data must be offered again."""
        try:
            if self._pending is None or len(data) < _CORK_SIZE:
                return self._send(data)
            with tcp.corked(self.sock):
                return self._send(data)
        except _WOULD_BLOCK:
            return 0

    def wait(self) -> None:
        """Yield until there is something to read."""
        sock = self.sock
        if not get_hub() is sock.hub is self._hub:
            self.move()
        self._wait(sock._read_event, None)

    def wait_to_send(self, *, or_read: bool) -> bool:
        """Yield until there is room to send (True) or, if asked, something to read (False)."""
        self.move()
        sock = self.sock
        return self._wait(sock._write_event, sock._read_event if or_read else None)

    def close(self) -> None:
        """Close it, and fail whoever is waiting on it."""
        self.closed = True
        # OpenSSL keeps the descriptor's number, which will soon be some other socket's.
        self._recv = self._recv_into = self._send = _closed
        hang_up(self.sock)

    def _wait(self, event: Any, other: Any) -> bool:
        if self.closed or event is None:
            _closed()
        if event.active or (other is not None and other.active):
            raise ConcurrentObjectUseError("another greenlet is using this connection")
        hub = self._hub
        resume = getcurrent().switch
        now = monotonic()
        end = now + self.timeout
        if self.deadline < end:
            end = self.deadline
        # The loop's clock lags, so a timer can ring early. Updating it each time would cost more.
        while now < end:
            # After a stall of the hub, data that has come meanwhile beats the timer.
            left = end - now + _TICK
            timer = hub.loop.timer(left if left < 1e8 else 1e8, 0.0, True, -1)
            try:
                timer.start(resume, None)
                event.start(resume, True)
                if other is not None:
                    other.start(resume, False)
                outcome: bool | None = hub.switch()
            finally:
                timer.close()
                event.stop()
                if other is not None:
                    other.stop()
            if outcome is not None:
                return outcome
            now = monotonic()
        raise TimeoutError("timed out")


def _closed(*args: object) -> NoReturn:
    raise OSError(errno.EBADF, "the connection was closed")


class _InnerTLS:
    """Non-blocking TLS inside TLS, over the memory buffers that urllib3 did the handshake on."""

    def __init__(self, transport: SSLTransport, outer: Any) -> None:
        self._transport = transport
        self._outer = outer
        self._unsent = b""
        self._accepted = 0

    def pending(self) -> int:
        transport = self._transport
        return int(transport.sslobj.pending() + transport.incoming.pending + self._outer.pending())

    def read(self, size: int, *buffer: Any) -> Any:
        while True:
            try:
                return self._transport.sslobj.read(size, *buffer)
            except ssl.SSLWantReadError:
                pass
            if data := self._outer.read(READ_SIZE):
                self._transport.incoming.write(data)
            else:
                self._transport.incoming.write_eof()

    def write(self, data: bytes | memoryview) -> int:
        if not self._unsent:
            self._accepted = self._transport.sslobj.write(data[:READ_SIZE])
            self._unsent = self._transport.outgoing.read()
        while self._unsent:
            self._unsent = self._unsent[self._outer.write(self._unsent) :]
        return self._accepted
