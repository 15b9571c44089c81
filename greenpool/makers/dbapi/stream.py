"""A socket as a driver written in Python expects it, over a ``Channel``.

It makes up for what the read timeout would add to each small query on gevent's own socket.
"""

from __future__ import annotations

import io
import math
from typing import Any

from greenpool.wire.channel import Channel


class Stream(io.RawIOBase):
    """Stands in for a connected gevent socket, and for the raw file that is made from one."""

    closed = False  # not the inherited property: a buffered reader asks at every read

    def __init__(self, sock: Any) -> None:
        self._channel = Channel(sock, sock.gettimeout() or math.inf)
        self.reading = False
        self.met_silence = False

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._channel.sock.fileno())

    def settimeout(self, seconds: float | None) -> None:
        self._channel.timeout = seconds or math.inf

    def readinto(self, view: Any) -> int:
        """May yield."""
        self.reading = True
        try:
            return self._channel.recv_into(view)
        except TimeoutError:
            self.met_silence = True
            raise
        finally:
            self.reading = False

    def sendall(self, data: bytes | memoryview) -> None:
        """May yield."""
        channel = self._channel
        while (sent := channel.send_nowait(data)) < len(data):
            data = memoryview(data)[sent:]
            if not sent:
                channel.wait_to_send(or_read=False)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._channel.close()
