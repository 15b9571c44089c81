"""A socket as a driver written in Python expects it, over a ``Channel``.

It makes up for what the read timeout would add to each small query on gevent's own socket.
"""

import io
import math
from time import monotonic
from typing import Any

from greenpool.makers.dbapi.waits import READ, WRITE, Waits
from greenpool.wire.channel import Channel
from greenpool.wire.waiting import TURN


class _ChannelWaits(Waits):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def wait_for(self, events: int, seconds: float) -> bool:
        channel = self._channel
        channel.timeout = seconds
        try:
            if events == READ:
                channel.wait()
            else:
                channel.wait_to_send(or_read=False)
        except TimeoutError:
            return False
        return True


class Stream(io.RawIOBase):
    """Stands in for a connected gevent socket, and for the raw file that is made from one."""

    closed = False  # not the inherited property: a buffered reader asks at every read

    def __init__(self, sock: Any) -> None:
        self.channel = Channel(sock, math.inf)
        self.waits = _ChannelWaits(self.channel)
        #: Goes out behind whatever is sent next, in the same write.
        self.trailer = b""
        self._unread = b""
        self._may_wait = True
        self._turn_ends = 0.0

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self.channel.sock.fileno())

    def settimeout(self, seconds: float | None) -> None:
        """Do nothing, since ``waits`` has the timeout."""

    def read_nowait(self, file: io.BufferedIOBase) -> bytes:
        """Return what has arrived, if anything, through the ``file`` that reads from this."""
        self._may_wait = False
        try:
            return file.read1()
        finally:
            self._may_wait = True

    def readinto(self, view: Any) -> int | None:
        """May yield."""
        channel = self.channel
        data: bytes | None
        if self._unread:
            data, self._unread = self._unread, b""
        elif self._may_wait:
            # A server that always has its reply ready must not keep other greenlets waiting.
            has_come = monotonic() < self._turn_ends and channel.has_input()
            while not has_come or (data := channel.recv_nowait()) is None:
                self.waits.await_server(READ)
                has_come, self._turn_ends = True, monotonic() + TURN
        elif not channel.has_input() or (data := channel.recv_nowait()) is None:
            return None
        elif not data:
            raise ConnectionError("the server hung up")
        if (count := len(data)) > len(view):
            count = len(view)
            data, self._unread = data[:count], data[count:]
        view[:count] = data
        return count

    def sendall(self, data: bytes | memoryview) -> None:
        """May yield."""
        if self.trailer:
            data, self.trailer = bytes(data) + self.trailer, b""
        while (sent := self.channel.send_nowait(data)) < len(data):
            data = memoryview(data)[sent:]
            if not sent:
                self.waits.await_server(WRITE)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.channel.close()
