"""A connection that carries many callers' commands at once.

Redis answers in order, so a queue of exchanges says whose each reply is. The event loop does all
the reading, and any writing that has to wait. A caller that leaves only marks its exchange, which
keeps its place in the queue, so no kill or timeout can shift a reply to someone else.
"""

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
from greenpool.hubs import for_timer, has_ended
from greenpool.integrations.redis.exchange import Exchange, Transaction
from greenpool.wire import tcp
from greenpool.wire.channel import Channel
from greenpool.wire.pump import Pump
from greenpool.wire.threads import discard, is_current, leave_behind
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
_PING = hiredis.pack_command(("PING",))
_INCOMPLETE: Any = object()


class SharedConnection(Connection[None]):
    """Only :meth:`wait` and :meth:`ping` yield.

    While no reply is owed it is at rest: no watcher or timer runs, and any thread may take it.
    """

    raw = None
    multiplexed = True

    def __init__(
        self, channel: Channel, login: AbstractConnection, place: str, timeout: float
    ) -> None:
        self.local_address = tcp.local_address(channel.sock)
        self.max_borrowers = MAX_LOANS
        #: True exactly while it is at rest.
        self.movable = True
        #: The server refused RESP3, and redis-py settled for RESP2.
        self.fell_back: bool = login._resp2_fallback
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
        #: What has left the outbox but is too long for the pump to take at once.
        self._rest: deque[memoryview] = deque()
        #: The bytes in the outbox, and in the rest.
        self._queued = self._rest_size = 0
        #: One caller had it last, so the next is unlikely to have anyone to share a write with.
        self._alone = False
        #: Bytes that wait for a later turn, and the count since an exchange was last completed.
        self._unparsed = _NOTHING
        self._received = 0
        self._progress_at = self._checked_at = self._excused_until = 0.0
        self._retired = self._ended = False
        self._attach()

    def is_open(self) -> bool:
        return not self._retired and (not self.movable or self._channel.is_quiet())

    def reset(self, raw: None, error: BaseException | None) -> bool:
        """Whatever went wrong went wrong in one exchange."""
        return True

    def retire(self) -> None:
        """Have the pool lend it no more. Safe from any thread."""
        self._retired = True

    def send(self, exchange: Exchange) -> None:
        """Send it in this turn of the loop, in one write with other callers' commands."""
        exchange.since = now = monotonic()
        if self.movable:
            self.movable = False
            self._checked_at = now
            self._timer.start(self._check_times, update=False)
            self._pump.resume()
            if self._alone and exchange.size <= _SLICE:
                self._send_now(exchange)
                return
        if not self._outbox:
            self._pump.send_soon()
        self._outbox.append(exchange)
        self._queued += exchange.size
        if self._queued > LARGE:
            self.max_borrowers = 0

    def wait(self, exchange: Exchange) -> None:
        """Yield until ``exchange`` is over."""
        if exchange.waiter is not None:
            raise ConcurrentObjectUseError("another greenlet is using this dedicated client")
        exchange.waiter = getcurrent()
        try:
            while not exchange.over:
                self.hub.switch()
        finally:
            exchange.waiter = None

    def abandon(self, exchange: Exchange) -> None:
        """Drop the replies that are still to come, and send nothing that has not been begun."""
        if exchange.waiter is not None and not exchange.over:  # some other greenlet
            self._end([exchange], redis.ConnectionError, "The connection was closed")
        exchange.over = True
        exchange.pieces = None

    def ping(self) -> bool:
        if not self.is_open():
            return False
        exchange = Exchange([_PING], len(_PING), 1)
        self.send(exchange)
        try:
            self.wait(exchange)
        finally:
            self.abandon(exchange)
        return exchange.error is None

    def fileno(self) -> int | None:
        return None if self._ended else int(self._channel.sock.fileno())

    def move(self) -> None:
        self._pump.detach()
        self._drop_timer()
        self._channel.move()
        self._attach()

    def close(self) -> None:
        self._retired = self._ended = True
        self._pump.stop()
        self._drop_timer()

    def _attach(self) -> None:
        self.hub: Any = get_hub()
        self._pump = Pump(self._channel, self._consume, self._produce, self._fail, self._wake)
        self._pump.pause()
        #: It runs unless the connection is at rest, and so keeps the hub running for the callers.
        self._timer: Any = self.hub.loop.timer(self._tick, self._tick)

    def _drop_timer(self) -> None:
        if (timer := self._timer) is None:
            return
        if is_current(self.hub) or has_ended(self.hub):
            self._timer = None
            discard(timer.loop, timer)
        elif self.movable:  # or else it is running, and will stop itself
            self._timer = None
            leave_behind(self.hub, [timer])

    def _send_now(self, exchange: Exchange) -> None:
        """Write from the caller's greenlet, on a connection that has nothing else to send."""
        data = b"".join(exchange.pieces or ())
        try:
            exchange.pieces = None
            self._owed.append(exchange)
            try:
                count = self._channel.send_nowait(data)
            except OSError:  # the pump will meet the same error, and read the server's last words
                count = 0
            if count < len(data):
                self._keep([data[count:]])
                self._pump.send_soon()
        except BaseException:  # from a signal handler, so nobody knows whether a reply is owed
            self._fail(ConnectionError("a write was interrupted"))
            raise

    def _produce(self) -> bytes:
        if self._pump.backlog or not (self._outbox or self._rest):
            return b""
        now = monotonic()
        if not self._rest:
            is_small = self._queued <= _PIECE and self.max_borrowers
            pieces = self._empty_outbox(now)
            if is_small:
                return b"".join(pieces)
            self._keep(pieces)
        data = self._next_piece()
        self._progress_at = now
        self._review_room()
        return data

    def _empty_outbox(self, now: float) -> list[bytes]:
        outbox, self._outbox, self._queued = self._outbox, [], 0
        pieces = []
        for exchange in outbox:
            if exchange.pieces is not None:
                pieces += exchange.pieces
                exchange.pieces = None
                exchange.since = now
                self._owed.append(exchange)
        if not pieces:
            self._wake_soon(outbox)  # which puts the connection to rest
        return pieces

    def _keep(self, pieces: list[bytes]) -> None:
        self._rest = deque(memoryview(piece) for piece in pieces)
        self._rest_size = sum(map(len, pieces))

    def _next_piece(self) -> bytes:
        parts, room = [], _PIECE
        while self._rest and room:
            part, left = _cut(self._rest.popleft(), room)
            if left:
                self._rest.appendleft(left)
            parts.append(part)
            room -= len(part)
        self._rest_size -= _PIECE - room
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
        complete = self._to_wake  # the pump calls ``_wake`` next
        failure: Exception | None = None
        progress_at = monotonic()
        received = self._received + len(data)
        self._reader.feed(data)
        while owed:
            exchange = owed[0]
            if exchange.decode is None:
                exchange.decode = False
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
                complete.append(exchange)
                exchange.over = True
                owed.popleft()
                received = 0
            if type(exchange) is Transaction and exchange.is_left_open_by(reply):
                failure = redis.InvalidResponse("the server refused to end a transaction")
                break
        else:
            if self._reader.has_data() or self._unparsed or self._rest or self._pump.backlog:
                failure = redis.InvalidResponse("the server sent a reply that nobody asked for")
        self._received = received
        self._progress_at = progress_at
        if failure is not None:
            self._fail(failure)
        elif received > LARGE or not self.max_borrowers:
            self._review_room()

    def _wake_soon(self, exchanges: list[Exchange]) -> None:
        if not self._to_wake:
            self.hub.loop.run_callback(self._wake)
        self._to_wake += exchanges

    def _wake(self) -> None:
        if not (exchanges := self._to_wake):
            return
        self._to_wake = []
        hub = self.hub
        if not (self._owed or self._outbox or self._ended):
            self._pump.pause()
            self._timer.stop()
            self._alone = len(exchanges) == 1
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
            self._queued + self._rest_size > LARGE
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
            self._drop_timer()
            return
        now = monotonic()
        # If the loop was held up, replies may be waiting unread. They get one tick to be read.
        if now - self._checked_at > 2 * self._tick and not self._excused_until:
            self._excused_until = now + self._tick
        self._checked_at = now
        if now < self._excused_until:
            return
        self._excused_until = 0.0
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
        self._rest.clear()
        self._unparsed = _NOTHING
        self._end(waiting, redis.ConnectionError, f"Connection to {self._place} lost: {error}")
        self.changed()

    def _end(self, exchanges: list[Exchange], kind: type[Exception], message: str) -> None:
        for exchange in exchanges:
            exchange.error = kind(message)
            exchange.over = True
            exchange.pieces = None
        if exchanges:
            self._wake_soon(exchanges)


def _cut(data: memoryview, size: int) -> tuple[memoryview, memoryview]:
    """An empty slice of ``data`` would keep all of it alive."""
    return data[:size], data[size:] or _NOTHING
