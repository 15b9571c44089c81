"""A connection that carries many callers' commands at once.

Redis answers in order, so a queue of exchanges says whose each reply is. The event loop does all
the reading and writing. A caller that leaves only marks its exchange, which keeps its place in the
queue, so no kill or timeout can shift a reply to someone else.
"""

from __future__ import annotations

import sys
from collections import deque
from itertools import chain
from time import monotonic
from typing import Any

import hiredis
import redis
from gevent import get_hub, getcurrent
from gevent.exceptions import ConcurrentObjectUseError
from redis.connection import AbstractConnection

from greenpool.core.connection import Connection
from greenpool.core.hubs import for_timer
from greenpool.wire import tcp
from greenpool.wire.channel import Channel
from greenpool.wire.pump import Pump
from greenpool.wire.threads import discard, has_ended, is_current
from greenpool.wire.waiting import TURN

MAX_LOANS = 10_000
#: A connection takes no new callers while it has this many bytes to send, while it is this far
#: into one caller's reply, or while a reply is this many seconds late. They go to another.
LARGE = 1024 * 1024
LATE = 1.0

#: A long message goes to the pump in pieces, and to hiredis in slices, of these sizes.
_PIECE = 256 * 1024
_SLICE = 32 * 1024
_NOTHING = memoryview(b"")
_INCOMPLETE: Any = object()


class Exchange:
    """One caller's commands, which are sent as one piece, and their replies."""

    __slots__ = ("data", "decode", "error", "missing", "over", "replies", "since", "waiter")

    def __init__(self, data: bytes, count: int) -> None:
        #: What is to be sent. It is ``None`` once that has begun, or if the caller left first.
        self.data: bytes | None = data
        #: How many replies have yet to come.
        self.missing = count
        #: When it was sent or, until then, queued.
        self.since = monotonic()
        self.replies: list[Any] = []
        #: Whether hiredis turns its replies into text. It may be set only while ``data`` is.
        self.decode = False
        #: It has all its replies, or it has an ``error``, or its caller has left.
        self.over = False
        self.error: Exception | None = None
        self.waiter: Any = None


class SharedConnection(Connection[None]):
    """Only :meth:`wait` and :meth:`ping` yield.

    While no reply is owed it is at rest: it has no watcher or timer, and any thread may take it.
    """

    raw = None
    multiplexed = True

    def __init__(
        self, channel: Channel, login: AbstractConnection, place: str, timeout: float
    ) -> None:
        self.local_address = tcp.local_address(channel.sock)
        self.max_borrowers = MAX_LOANS
        self.movable = True
        #: The server refused RESP3, and redis-py settled for RESP2.
        self.fell_back: bool = getattr(login, "_resp2_fallback", False)
        self._channel = channel
        self._place = place
        self._timeout = timeout
        self._tick = for_timer(min(timeout, LATE) / 10)
        self._reader = hiredis.Reader(
            protocolError=redis.InvalidResponse,
            replyError=login._parser.parse_error,  # a cluster client may have changed the parser
            encoding=login.encoder.encoding,
            errors=login.encoder.encoding_errors,
            notEnoughData=_INCOMPLETE,
        )
        # An exchange goes through these three in order.
        self._outbox: list[Exchange] = []
        self._owed: deque[Exchange] = deque()
        self._to_wake: list[Exchange] = []
        #: Bytes in the outbox, and the rest of a long message that has left it.
        self._queued = 0
        self._rest = _NOTHING
        #: Bytes that wait for a later turn, and the count since an exchange was last completed.
        self._unparsed = _NOTHING
        self._received = 0
        self._progress_at = self._checked_at = 0.0
        self._stalled = self._retired = self._ended = False
        #: It runs unless the connection is at rest, and so keeps the hub running for the callers.
        self._timer: Any = None
        self._attach()

    def is_open(self) -> bool:
        return not self._retired and (self._timer is not None or self._channel.is_quiet())

    def reset(self, raw: None, error: BaseException | None) -> bool:
        """Whatever went wrong went wrong in one exchange."""
        return True

    def retire(self) -> None:
        """Have the pool lend it no more. Safe from any thread."""
        self._retired = True

    def send(self, data: bytes, count: int) -> Exchange:
        """Send ``count`` commands in this turn of the loop, in one write with other callers'."""
        exchange = Exchange(data, count)
        if not self._outbox:
            if self._timer is None:
                self._start(exchange.since)
            self._pump.send_soon()
        self._outbox.append(exchange)
        self._queued += len(data)
        if self._queued > LARGE:
            self.max_borrowers = 0
        return exchange

    def wait(self, exchange: Exchange) -> None:
        """Yield until ``exchange`` is over."""
        if exchange.waiter is not None:
            raise ConcurrentObjectUseError("another greenlet is using this dedicated client")
        exchange.waiter = getcurrent()
        try:
            while not exchange.over:
                self._hub.switch()
        finally:
            exchange.waiter = None

    def abandon(self, exchange: Exchange) -> None:
        """Drop the replies that are still to come, and send nothing that has not been begun."""
        if exchange.waiter is not None and not exchange.over:  # some other greenlet
            self._end([exchange], redis.ConnectionError, "The connection was closed")
        exchange.over = True
        exchange.data = None

    def ping(self) -> bool:
        if not self.is_open():
            return False
        exchange = self.send(hiredis.pack_command(("PING",)), 1)
        try:
            self.wait(exchange)
        finally:
            self.abandon(exchange)
        return exchange.error is None

    def fileno(self) -> int | None:
        return None if self._ended else int(self._channel.sock.fileno())

    def move(self) -> None:
        self._pump.detach()
        self._channel.move()
        self._attach()

    def close(self) -> None:
        self._retired = self._ended = True
        self._pump.stop()
        if is_current(self._hub) or has_ended(self._hub):  # or else the timer will stop itself
            self._stop_timer()

    def _attach(self) -> None:
        self._hub: Any = get_hub()
        self._pump = Pump(self._channel, self._consume, self._produce, self._fail)
        self._pump.pause()

    def _start(self, now: float) -> None:
        self.movable = False
        self._checked_at = now
        self._timer = self._hub.loop.timer(self._tick, self._tick)
        self._timer.start(self._check_times, update=False)
        self._pump.resume()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            discard(self._timer.loop, self._timer)
            self._timer = None

    def _produce(self) -> bytes:
        if self._pump.backlog or not (self._outbox or self._rest):
            return b""
        now = monotonic()
        if not self._rest:
            data = self._empty_outbox(now)
            if len(data) <= _PIECE and self.max_borrowers:
                return data
            self._rest = memoryview(data)
        piece, self._rest = _cut(self._rest, _PIECE)
        self._progress_at = now
        self._review_room()
        return bytes(piece)

    def _empty_outbox(self, now: float) -> bytes:
        outbox, self._outbox, self._queued = self._outbox, [], 0
        parts = []
        for exchange in outbox:
            if (data := exchange.data) is not None:
                parts.append(data)
                exchange.data = None
                exchange.since = now
                self._owed.append(exchange)
        if not parts:
            self._wake_soon(outbox)  # which puts the connection to rest
        return b"".join(parts)

    def _consume(self, data: bytes) -> bool:
        """Parse as much as one turn of the loop allows, and say whether any is left."""
        if len(data) <= _SLICE and not self._unparsed:
            self._parse(data)
            return False
        self._unparsed = self._unparsed or memoryview(data)
        end = monotonic() + TURN
        while self._unparsed and monotonic() < end:
            part, self._unparsed = _cut(self._unparsed, _SLICE)
            self._parse(part)
        return bool(self._unparsed)

    def _parse(self, data: Any) -> None:
        owed, parse = self._owed, self._reader.gets
        complete = []
        failure: Exception | None = None
        progress_at = monotonic()
        self._reader.feed(data)
        while owed:
            exchange = owed[0]
            try:
                reply = parse(exchange.decode)
            except UnicodeError as error:  # hiredis has read past the whole reply
                reply = error.with_traceback(None)
            except Exception as error:
                failure = error.with_traceback(None)
                break
            if reply is _INCOMPLETE:
                break
            if type(reply) is hiredis.PushNotification:
                progress_at = self._progress_at  # a stream of these must not put a timeout off
                continue
            if not exchange.over:
                exchange.replies.append(reply)
            exchange.missing -= 1
            if not exchange.missing:
                exchange.over = True
                complete.append(owed.popleft())
        else:
            if self._reader.has_data() or self._unparsed or self._rest or self._pump.backlog:
                failure = redis.InvalidResponse("the server sent a reply that nobody asked for")
        self._received = 0 if complete else self._received + len(data)
        self._progress_at = progress_at
        if complete:
            self._wake_soon(complete)
        if failure is not None:
            self._fail(failure)
        elif self._received > LARGE or not self.max_borrowers:
            self._review_room()

    def _wake_soon(self, exchanges: list[Exchange]) -> None:
        if not self._to_wake:
            self._hub.loop.run_callback(self._wake)
        self._to_wake += exchanges

    def _wake(self) -> None:
        exchanges, self._to_wake = self._to_wake, []
        hub = self._hub
        if not (self._owed or self._outbox or self._ended):
            self._pump.pause()
            self._stop_timer()
            self.movable = True
        # The connection may be another thread's from here on, so nothing below touches it.
        for exchange in exchanges:
            if (waiter := exchange.waiter) is not None:
                try:
                    waiter.switch(None)
                except BaseException:  # a raw greenlet has died, and the others must still wake
                    hub.handle_error(waiter, *sys.exc_info())

    def _review_room(self) -> None:
        crowded = (
            self._queued + len(self._rest) > LARGE
            or self._received > LARGE
            or (self._owed and monotonic() - self._owed[0].since > LATE)
        )
        if crowded:
            self.max_borrowers = 0
        elif not self.max_borrowers:
            self.max_borrowers = MAX_LOANS
            self.changed()

    def _check_times(self) -> None:
        """Time out the callers whose replies are overdue."""
        if self._ended:
            self._stop_timer()
            return
        now = monotonic()
        # If the loop was held up, replies may be waiting unread. They get one tick to be read.
        self._stalled = not self._stalled and now - self._checked_at > 2 * self._tick
        self._checked_at = now
        if self._stalled:
            return
        cutoff = now - self._timeout
        waiting = [each for each in chain(self._owed, self._outbox) if not each.over]
        # A long message is never cut off while it is moving.
        moving = self._owed[0] if self._owed and self._progress_at > cutoff else None
        if overdue := [each for each in waiting if each.since < cutoff and each is not moving]:
            self._end(overdue, redis.TimeoutError, f"Timeout reading from {self._place}")
        self._review_room()
        if self._owed and not (waiting or self.max_borrowers):
            self._fail(TimeoutError("every caller has left"))

    def _fail(self, error: Exception) -> None:
        if self._ended:
            return
        self.close()
        waiting = [each for each in chain(self._owed, self._outbox) if not each.over]
        self._owed.clear()
        self._outbox.clear()
        self._rest = self._unparsed = _NOTHING
        self._end(waiting, redis.ConnectionError, f"Connection to {self._place} lost: {error}")
        self.changed()

    def _end(self, exchanges: list[Exchange], kind: type[Exception], message: str) -> None:
        for exchange in exchanges:
            exchange.error = kind(message)
            exchange.over = True
            exchange.data = None
        if exchanges:
            self._wake_soon(exchanges)


def _cut(data: memoryview, size: int) -> tuple[memoryview, memoryview]:
    """An empty slice of ``data`` would keep all of it alive."""
    return data[:size], data[size:] or _NOTHING
