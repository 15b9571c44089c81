"""Moving the bytes of a connection that many borrowers share, from the event loop.

No borrower ever touches the socket, so no kill can leave half a message on the wire.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from greenpool.wire.channel import Channel

#: How much is read in one turn of the loop, so that other connections get theirs.
_READ_BUDGET = 256 * 1024
#: Unsent bytes at which the server must be provoking replies that it does not read.
_FLOOD = 16 * 1024 * 1024


class Pump:
    """Its watchers are unreferenced: an idle connection keeps no hub running.

    ``consume`` takes what was read, ``produce`` gives what to send next, and ``fail`` hears of
    the end. None of them may yield.
    """

    def __init__(
        self,
        channel: Channel,
        consume: Callable[[bytes], None],
        produce: Callable[[], bytes],
        fail: Callable[[Exception], None],
    ) -> None:
        self._channel = channel
        self._consume = consume
        self._produce = produce
        self._fail = fail
        self._loop: Any = channel.sock.hub.loop
        self._reader = self._loop.io(channel.sock.fileno(), 1, ref=False)
        self._writer = self._loop.io(channel.sock.fileno(), 2, ref=False)
        self._unsent: deque[bytes | memoryview] = deque()
        self._scheduled = self._stopped = False
        #: Bytes that the socket has yet to take.
        self.backlog = 0
        self._reader.start(self.read)
        # libuv ignores ``ref`` above, and keeps one setting for all of a descriptor's watchers.
        getattr(self._reader, "_watcher_ref", self._reader).ref = False

    def read(self) -> None:
        """Take in whatever has arrived."""
        if self._stopped:
            return
        parts = []
        budget = _READ_BUDGET
        failure: Exception | None = None
        try:
            while budget > 0 and (data := self._channel.recv_nowait()) is not None:
                if not data:
                    raise ConnectionError("the server closed the connection")
                parts.append(data)
                budget -= len(data)
        except OSError as error:
            failure = error.with_traceback(None)
        if parts:
            self._consume(b"".join(parts))
        if failure is not None:
            self._fail(failure)
        elif budget <= 0:  # TLS may hold bytes that the socket no longer shows
            self._loop.run_callback(self.read)

    def send_soon(self) -> None:
        """Send in this turn of the loop, together with whatever else is ready by then."""
        if not self._scheduled:
            self._scheduled = True
            self._loop.run_callback(self.send)

    def send(self) -> None:
        self._scheduled = False
        unsent = self._unsent
        while not self._stopped:
            if data := self._produce():
                unsent.append(data)
                self.backlog += len(data)
            if not unsent:
                self._writer.stop()
                return
            try:
                if self.backlog > _FLOOD:
                    raise ConnectionError("the server has stopped reading")
                drained = self._drain()
            except OSError as error:
                self.read()  # its last words may say which streams it never saw
                self._fail(error.with_traceback(None))
                return
            if not drained:
                self._writer.start(self.send)
                return

    def stop(self) -> None:
        """Stop, and close the socket."""
        if self._stopped:
            return
        self._stopped = True
        self._unsent.clear()
        if self._loop.ptr:
            self._reader.close()
            self._writer.close()
            self._channel.close()
        else:  # the loop was destroyed, and touching any of its watchers can abort the process
            self._channel.sock._sock.close()

    def _drain(self) -> bool:
        unsent = self._unsent
        while unsent and (count := self._channel.send_nowait(unsent[0])):
            self.backlog -= count
            if count == len(unsent[0]):
                unsent.popleft()
            else:
                unsent[0] = memoryview(unsent[0])[count:]
        return not unsent
