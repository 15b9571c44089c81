"""Moving the bytes of a connection that many borrowers share, from the event loop.

No borrower ever touches the socket, so no kill can leave half a message on the wire.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from greenpool.hubs import has_ended, post
from greenpool.wire.channel import READ_SIZE, Channel
from greenpool.wire.threads import discard, is_current, leave_behind, shut_down
from greenpool.wire.waiting import next_turn

#: How much is read and sent in one turn of the loop, so that other connections get theirs.
_READ_BUDGET = 256 * 1024
_SEND_BUDGET = 2 * 1024 * 1024
#: Unsent bytes at which the server must be provoking replies that it does not read.
_FLOOD = 16 * 1024 * 1024
#: What a signal handler raises can land anywhere, and bytes may then be lost or be sent again.
_INTERRUPTED = "an exception cut into a read or a write"


class Pump:
    """Its watchers are unreferenced: an idle connection keeps no hub running.

    ``consume`` takes what was read, ``produce`` gives what to send next, and ``fail`` hears of
    the end. None of them may yield. If ``consume`` returns true, it has put work off: nothing more
    is read, and it is called with no bytes in each turn of the loop until it has caught up.
    ``after_read`` ends each read, in the hub, and so may switch to the borrowers.
    """

    def __init__(
        self,
        channel: Channel,
        consume: Callable[[bytes], bool | None],
        produce: Callable[[], bytes],
        fail: Callable[[Exception], None],
        after_read: Callable[[], None] | None = None,
    ) -> None:
        self._channel = channel
        self._consume = consume
        self._produce = produce
        self._fail = fail
        self._after_read = after_read
        self._hub: Any = channel.sock.hub
        self._loop = self._hub.loop
        self._reader = self._loop.io(channel.sock.fileno(), 1, ref=False)
        self._writer = self._loop.io(channel.sock.fileno(), 2, ref=False)
        self._timer: Any = None
        self._unsent: deque[bytes | memoryview] = deque()
        self._running = self._ended = self._scheduled = self._behind = False
        self._failure: Exception | None = None
        #: Bytes that the socket has yet to take.
        self.backlog = 0
        # libuv ignores ``ref`` above, and keeps one setting for all of a descriptor's watchers.
        # It can outlast the socket, so it is changed only while the pump runs.
        self._shared_watcher = getattr(self._reader, "_watcher_ref", None)
        self.resume()

    def pause(self) -> None:
        """Stop watching the socket, so that it can go to another thread. Nothing may be unsent."""
        self._running = False
        self._reader.stop()
        self._writer.stop()
        if self._shared_watcher is not None:
            self._shared_watcher.ref = True

    def resume(self) -> None:
        if not self._ended:
            self._running = True
            self._reader.start(self.read)
            if self._shared_watcher is not None:
                self._shared_watcher.ref = False

    def detach(self) -> None:
        """End a paused pump from any thread, and leave the socket open."""
        if self._ended:
            return
        if self._running and is_current(self._hub) and self._loop.ptr:
            self.pause()
        self._ended, self._running = True, False
        self._unsent.clear()
        # The watchers of a destroyed loop live on, and must not keep the owner alive with them.
        self._consume = self._produce = self._fail = _ignore
        self._after_read = None
        if is_current(self._hub) or has_ended(self._hub):
            for watcher in (self._reader, self._writer, self._timer):
                discard(self._loop, watcher)
        else:
            leave_behind(self._hub, [self._reader, self._writer])

    def stop(self) -> None:
        """End it from any thread, and close the socket."""
        if self._running and not is_current(self._hub):
            shut_down(self._channel.sock)
            if post(self._hub, self.stop):
                return
        self.detach()
        self._channel.close()

    def read(self) -> None:
        """Take in what has arrived, or as much of it as one turn of the loop allows."""
        if not self._running or self._timer is not None:  # it has had this turn
            return
        after_read = self._after_read
        try:
            parts = []
            budget = _READ_BUDGET
            try:
                while budget > 0 and not self._behind:
                    if (data := self._channel.recv_nowait()) is None:
                        break
                    if not data:
                        raise ConnectionError("the server closed the connection")
                    parts.append(data)
                    budget -= len(data)
                    emptied = len(data) < READ_SIZE and self._channel.tls is None
                    if emptied or not self._channel.has_input():
                        break
            except OSError as error:
                self._failure = self._failure or error.with_traceback(None)
            if parts or self._behind:
                self._behind = bool(self._consume(b"".join(parts)))
            if self._failure is not None and not self._behind:
                self._fail(self._failure)
            elif self._behind or budget <= 0:  # TLS may hold bytes that the socket no longer shows
                self._next_turn()
        except BaseException:
            self._fail(ConnectionError(_INTERRUPTED))
            raise
        finally:
            if after_read is not None:
                after_read()

    def send_soon(self) -> None:
        """Send in this turn of the loop, together with whatever else is ready by then."""
        if not self._scheduled:
            self._scheduled = True
            self._loop.run_callback(self.send)

    def send(self) -> None:
        self._scheduled = False
        try:
            self._send()
        except BaseException:
            self._fail(ConnectionError(_INTERRUPTED))
            raise

    def _send(self) -> None:
        unsent = self._unsent
        budget = _SEND_BUDGET
        while self._running and self._failure is None:
            if data := self._produce():
                unsent.append(data)
                self.backlog += len(data)
                budget -= len(data)
            if not unsent:
                self._writer.stop()
                return
            try:
                if self.backlog > _FLOOD:
                    raise ConnectionError("the server has stopped reading")
                drained = self._drain()
            except OSError as error:
                self._writer.stop()
                self._failure = error.with_traceback(None)
                self.read()  # its last words may say which requests it never saw
                return
            if not drained or budget <= 0:
                self._writer.start(self.send)
                return

    def _next_turn(self) -> None:
        if self._timer is None and self._running:
            self._timer = next_turn(self._loop, ref=False)
            self._timer.start(self._read_on)

    def _read_on(self) -> None:
        self._timer.close()
        self._timer = None
        self.read()

    def _drain(self) -> bool:
        unsent = self._unsent
        while unsent and (count := self._channel.send_nowait(unsent[0])):
            self.backlog -= count
            if count == len(unsent[0]):
                unsent.popleft()
            else:
                unsent[0] = memoryview(unsent[0])[count:]
        return not unsent


def _ignore(*args: object) -> Any:
    pass
