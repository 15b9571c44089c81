"""Reads and writes on a socket, under a deadline.

This module reaches inside gevent's sockets. Going straight to the non-blocking socket and its
watchers saves a third of a small exchange, and lets one wait cover reading and writing.
"""

import _socket
import errno
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from gevent import get_hub, getcurrent
from gevent.exceptions import ConcurrentObjectUseError

from greenpool.wire import tcp
from greenpool.wire.private.gevent import SOCKETS, TLS
from greenpool.wire.records import TLS_ENDED, WOULD_BLOCK, InnerTLS, WholeRecords
from greenpool.wire.threads import hang_up, move_here, outermost
from greenpool.wire.waiting import Deadlines, Turn

#: Enough for a 64 KiB body with its head, and small enough for ``malloc`` to serve cheaply.
READ_SIZE = 96 * 1024

#: TLS sends each 16 KiB record as a packet of its own. From this size, gathering them pays.
_CORK_SIZE = 48 * 1024
#: The most that is sent in one turn of the event loop.
_SEND_TURN = 2 * 1024 * 1024
#: Seconds for which a large body is read without a pause. Bodies that are read side by side each
#: need fresh memory, which doubles their cost.
_LONG_TURN = 0.02


class Channel:
    """One connected socket. Every wait ends at ``deadline`` or after ``timeout``, if sooner.

    Any thread may use it or close it, one at a time.
    """

    __slots__ = (
        "_base_timeout",
        "_deadlines",
        "_hub",
        "_recv",
        "_recv_into",
        "_send",
        "_turn",
        "closed",
        "deadline",
        "has_input",
        "sock",
        "timeout",
        "tls",
    )

    #: Says whether a read may give something. This is cheaper than a read that fails.
    has_input: Callable[[], object]
    _recv: Callable[[int], bytes]
    _recv_into: Callable[[memoryview], int]
    _send: Callable[[bytes | memoryview], int]

    def __init__(self, sock: Any, timeout: float) -> None:
        SOCKETS.require()
        TLS.require()
        #: The gevent socket: the outer one, if TLS runs inside a proxy's TLS.
        self.sock: Any = outermost(sock)
        outer = self.sock
        self.timeout = self._base_timeout = timeout
        self.deadline = math.inf
        self.closed = False
        self._hub: Any = None
        self._turn = Turn()
        self.has_input = readable = tcp.readable_probe(outer.fileno())
        tls = getattr(outer, "_sslobj", None)
        if outer is not sock:
            tls = InnerTLS(sock, tls, self._peeker())
        #: What encrypts the traffic, or ``None`` for clear text.
        self.tls: Any = tls
        if tls is None:
            plain = outer._sock
            self._recv, self._recv_into, self._send = plain.recv, plain.recv_into, plain.send
        else:
            self._recv, self._recv_into, self._send = tls.read, partial(tls.read, 0), tls.write
            self.has_input = lambda: readable() or tls.pending()

    def set_timeout(self, seconds: float) -> None:
        """Bound each wait. The kernel's patience with unacknowledged data follows it upwards."""
        if max(seconds, self.timeout) > self._base_timeout and seconds != self.timeout:
            tcp.set_user_timeout(self.sock, max(seconds, self._base_timeout))
        self.timeout = seconds

    def move(self) -> None:
        """Wait on the current thread's hub from now on. Never yields."""
        move_here(self.sock)
        self._hub = get_hub()
        self._deadlines = Deadlines.of(self._hub)

    def is_quiet(self) -> bool:
        """Say whether it is open with nothing to read. TLS session tickets count as nothing."""
        if not (self.closed or self.has_input()):
            return True
        try:
            return self.recv_nowait() is None
        except OSError:
            return False

    def expect_end(self) -> None:
        """From now on the end of the connection means something, so a cut must raise."""
        if (tls := self.tls) is not None and not self.closed:
            self._recv = WholeRecords(tls, getattr(tls, "peek", None) or self._peeker()).read

    def recv_nowait(self) -> bytes | None:
        """Return what has arrived: ``None`` for nothing, and ``b""`` at the end."""
        try:
            return self._recv(READ_SIZE)
        except WOULD_BLOCK:
            return None
        except TLS_ENDED:
            return b""

    def recv(self) -> bytes:
        """Return the next bytes, or ``b""`` at the end. May yield."""
        self._turn.share(self.deadline)  # a fast sender never makes us wait
        while (data := self.recv_nowait()) is None:
            self.wait()
        return data

    def recv_into(self, view: memoryview) -> int:
        """Fill some of ``view``, and return how much: 0 at the end. May yield."""
        self._turn.share(self.deadline, _LONG_TURN)
        while True:
            try:
                return self._recv_into(view)
            except WOULD_BLOCK:
                pass
            except TLS_ENDED:
                return 0
            self.wait()

    def send_nowait(self, data: bytes | memoryview) -> int:
        """Send what the socket takes now. After a 0, the same data must be offered again."""
        try:
            if self.tls is None or len(data) < _CORK_SIZE:
                return self._send(data)
            with tcp.corked(self.sock):
                return self._send(data)
        except WOULD_BLOCK:
            return 0

    def room(self) -> int:
        """Return how much to send now that there is room: under TLS, what will be taken whole.

        Linux reports room when a third of the buffer is free.
        """
        if self.tls is None:
            return _SEND_TURN
        size: int = self.sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF)
        return min(size // 4, _SEND_TURN)

    def wait(self) -> None:
        """Yield until there is something to read."""
        sock = self.sock
        if not get_hub() is sock.hub is self._hub:
            self.move()
        self._wait(sock._read_event)

    def wait_to_send(self, *, or_read: bool) -> bool:
        """Yield until there is room to send (True) or, if asked, something to read (False)."""
        self.move()
        writing, reading = self.sock._write_event, self.sock._read_event
        if not or_read:
            return self._wait(writing)
        if self.closed or reading is None or reading.active:
            self._refuse(reading)
        try:
            reading.start(getcurrent().switch, False)
            return self._wait(writing)
        finally:
            reading.stop()

    def has_room_within(self, seconds: float) -> bool:
        """Yield until there is room to send, and say whether that came in time."""
        deadline, self.deadline = self.deadline, min(self.deadline, monotonic() + seconds)
        try:
            return self.wait_to_send(or_read=False)
        except TimeoutError:
            return False
        finally:
            self.deadline = deadline

    def close(self) -> None:
        """Close it, and fail whoever is waiting on it."""
        self.closed = True
        # OpenSSL keeps the descriptor's number, which will soon be some other socket's.
        self._recv = self._recv_into = self._send = _closed
        hang_up(self.sock)

    def _peeker(self) -> Callable[[], bytes]:
        return partial(self.sock._sock.recv, 1, _socket.MSG_PEEK)

    def _wait(self, event: Any) -> bool:
        if self.closed or event is None or event.active:
            self._refuse(event)
        now = monotonic()
        end = now + self.timeout
        if self.deadline < end:
            end = self.deadline
        if now < end:
            resume = getcurrent().switch
            try:
                event.start(resume, True)
                outcome: bool | None = self._deadlines.wait(self._hub.switch, resume, end)
            finally:
                event.stop()
            if outcome is not None:
                self._turn.ends = 0.0
                return outcome
        raise TimeoutError("timed out")

    def _refuse(self, event: Any) -> NoReturn:
        if self.closed or event is None:
            _closed()
        raise ConcurrentObjectUseError("another greenlet is using this connection")


def _closed(*args: object) -> NoReturn:
    raise OSError(errno.EBADF, "the connection was closed")
