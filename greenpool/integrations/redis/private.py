"""A connection that one caller has to itself, and on which redis-py's own code does the I/O."""

from collections.abc import Callable
from typing import Any

import gevent
from gevent.socket import wait_read, wait_write
from redis.connection import AbstractConnection

from greenpool.core.connection import Connection
from greenpool.hubs import for_timer
from greenpool.locking import lock
from greenpool.threads import thread_of
from greenpool.wire import tcp
from greenpool.wire.channel import Channel
from greenpool.wire.threads import shut_down
from greenpool.wire.waiting import Turn

#: How much is read, and how much is sent, before other greenlets get a turn.
_READ_SIZE = 32 * 1024
_PIECE = 256 * 1024


class PrivateConnection(Connection[Channel]):
    """The borrower must discard it unless it is as it was lent."""

    movable = True

    def __init__(self, channel: Channel, login: AbstractConnection) -> None:
        self.raw = channel
        self.local_address = tcp.local_address(channel.sock)
        #: redis-py's record of where it leads, and of how logging in went.
        self.login = login

    def is_open(self) -> bool:
        return self.raw.is_quiet()

    def reset(self, raw: Channel, error: BaseException | None) -> bool:
        """An error that a whole reply reported does the connection no harm."""
        return True

    def ping(self) -> bool:
        try:
            return self.raw.send_nowait(b"*1\r\n$4\r\nPING\r\n") > 0 and (
                self.raw.recv() == b"+PONG\r\n"
            )
        except OSError:
            return False

    def fileno(self) -> int | None:
        return None if self.raw.closed else int(self.raw.sock.fileno())

    def move(self) -> None:
        self.raw.move()

    def close(self) -> None:
        self.raw.close()


class LentSocket:
    """What redis-py takes for a socket, for the length of one loan.

    It belongs to no hub, because a subscriber may read on one thread while it subscribes or closes
    on another. ``on_close`` is called once, when it has been closed and nobody is inside it.
    """

    def __init__(
        self, channel: Channel, timeout: float | None, on_close: Callable[[], None]
    ) -> None:
        self._channel = channel
        self._timeout = timeout
        self._on_close = on_close
        #: What has been read from the channel but not by redis-py. Empty means the end.
        self._ahead: memoryview | None = None
        self._turn = Turn()
        self._users = 0
        self._closed = False

    def gettimeout(self) -> float | None:
        return self._timeout

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def fileno(self) -> int:
        return -1 if self._closed else int(self._channel.sock.fileno())

    def getpeername(self) -> Any:
        return self._channel.sock.getpeername()

    def getsockname(self) -> Any:
        return self._channel.sock.getsockname()

    def pending(self) -> int:
        return len(self._ahead or b"")

    def readable(self, timeout: float | None) -> bool:
        """Say whether input or the end arrives within ``timeout``. May yield."""
        if self._ahead is None:
            descriptor = self._enter()
            try:
                self._ahead = self._read(descriptor, timeout)
            except TimeoutError:
                pass
            finally:
                self._leave()
        return self._ahead is not None

    def recv(self, size: int, flags: int) -> bytes:
        """redis-py calls this only to peek. May yield."""
        if not self.readable(0):
            raise BlockingIOError
        return bytes((self._ahead or b"")[:size])

    def recv_into(self, buffer: bytearray) -> int:
        """Fill ``buffer``, which grows to fit: a handle's starts empty. May yield."""
        self._turn.share()
        if not self.readable(self._timeout):
            raise TimeoutError("timed out")
        data = self._ahead or memoryview(b"")
        count = min(len(data), _READ_SIZE)
        buffer[:count] = data[:count]
        self._ahead = data[count:] or None
        return count

    def sendall(self, data: bytes) -> None:
        """May yield."""
        rest = memoryview(data).cast("B")
        descriptor = self._enter()
        try:
            while rest := rest[self._channel.send_nowait(rest[:_PIECE]) :]:
                wait_write(descriptor, self._timeout and for_timer(self._timeout))
        finally:
            self._leave()

    def shutdown(self, how: int) -> None:
        """Do nothing: the pool decides whether the connection ends."""

    def close(self) -> None:
        """End the loan. Whoever is waiting in another greenlet sees the connection end."""
        with lock:
            if self._closed:
                return
            self._closed = True
            if self._users:
                shut_down(self._channel.sock)
                return
        self._on_close()

    def _read(self, descriptor: int, timeout: float | None) -> memoryview | None:
        if timeout == 0:
            if (data := self._channel.recv_nowait()) is None:
                gevent.sleep(0)  # the caller may be polling in a loop
        else:
            data = None
            while data is None:  # what wakes it may be only a TLS session ticket
                wait_read(descriptor, timeout and for_timer(timeout))
                data = self._channel.recv_nowait()
            self._turn.ends = 0
        return None if data is None else memoryview(data)

    def _enter(self) -> int:
        """Return the descriptor, which stays open until :meth:`_leave`."""
        thread_of(gevent.get_hub())  # a thread that only listens must leave no hub behind either
        with lock:
            if (descriptor := self.fileno()) < 0:
                raise OSError("the connection was closed")
            self._users += 1
        return descriptor

    def _leave(self) -> None:
        with lock:
            self._users -= 1
            last = self._closed and not self._users
        if last:
            self._on_close()
