"""When to connect, and who hears about it when a connect fails."""

from __future__ import annotations

import logging
import math
from collections import OrderedDict
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic

import gevent

from greenpool.core.connection import Connection, RawT
from greenpool.core.describe import outlook
from greenpool.core.errors import ConnectError, ConnectTimeout
from greenpool.core.hubs import Alarm, for_timer, log_soon, time_limit
from greenpool.core.redact import describe_error
from greenpool.core.state import ConnectionState, jitter
from greenpool.core.waiters import Waiter

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool

log = logging.getLogger("greenpool.connect")

#: How long a connect is relied on by callers who came after it. Then it may be stuck.
PATIENCE = 0.25
MIN_BACKOFF = 0.02
MAX_BACKOFF = 0.5
#: Connects started per turn of the loop, so that a refusal can be seen before a whole burst is.
BURST = 16
#: Dead connections are skipped in silence, unless this many connects in a row gave nothing.
DEAD_ARRIVALS = 5


class DeadOnArrival(ConnectionError):
    def __init__(self) -> None:
        super().__init__("the new connection was closed already, or held unread data")


class _ConnectGreenlet(gevent.Greenlet):  # type: ignore[type-arg]
    spawning_stack_limit = 0  # whoever happened to start it has nothing to do with it


class Attempt:
    """One call of the maker, in a greenlet of its own."""

    __slots__ = ("greenlet", "hub", "limit", "stale", "started", "ticket", "timer", "wave")

    greenlet: gevent.Greenlet[Any, None]
    timer: Any

    def __init__(self, hub: Any, now: float, limit: float) -> None:
        self.hub = hub
        self.started = now
        self.limit = limit
        #: Connects started together share a wave, and only the last of them to fail is reported:
        #: until then, one of the others may yet serve everybody.
        self.wave = now
        #: The last caller who was waiting when it began.
        self.ticket = math.inf
        #: Why its connection is no longer wanted.
        self.stale: str | None = None

    def kill(self) -> None:
        self.greenlet.kill(block=False)


class Connector(Generic[RawT]):
    """Starts connects for one hub, and sees each one to its end."""

    def __init__(self, local: LocalPool[RawT]) -> None:
        self._local = local
        self._commons = local.commons
        #: Connects that hold a slot.
        self.attempts: dict[Attempt, None] = {}
        #: Those that waiters are relying on, oldest first.
        self._promising: OrderedDict[Attempt, None] = OrderedDict()
        #: How many connects of each wave are running.
        self._waves: dict[float, int] = {}
        self._wave = -math.inf
        #: Borrowers per connection, as last seen. Unknown until a multiplexed maker succeeds.
        self._capacity: float = (
            math.inf if getattr(local.commons.maker, "multiplexed", False) else 1
        )
        #: Failures since the last success. While there are any, connects start one at a time.
        self.failures = 0
        #: Callers of ``warm`` who are waiting. What each is granted will be a spare after all.
        self.warmers = 0
        self._retry_at = self._paused_until = -math.inf
        self._burst = 0
        self._alarm: Alarm | None = None

    def grow(self, newcomer: Waiter | None = None) -> None:
        """Start the connects that waiters and ``min_idle`` call for, as far as slots allow."""
        local, commons = self._local, self._commons
        if commons.slots.free <= 0 and len(commons.parts) == 1:
            return
        waiters = local.queue.waiters
        while not (commons.closed or commons.inherited):
            now = monotonic()
            delay = self._next_connect(now)
            if delay > 0:
                if delay < math.inf:
                    self._alarm = self._alarm or Alarm(local.hub, self._resume)
                    self._alarm.ring_within(delay)
                break
            limit = commons.options.connect_timeout
            if waiters:
                limit = (newcomer or local.queue.oldest).connect_timeout
            attempt = Attempt(local.hub, now, limit)
            if not local.neighbours.take_slot(attempt, now + limit):
                return
            self._start(attempt)
            newcomer = None
        local.neighbours.stop_asking()

    def pause(self) -> None:
        """Hold connects back briefly, lest a server that drops each new one be flooded."""
        self._paused_until = monotonic() + MIN_BACKOFF * jitter(0.5, 1.0)

    def prospects(self) -> float:
        """Return how many waiters can be served without any loan ending."""
        local = self._local
        spare = (
            max(self._commons.slots.free, 0) + len(self.attempts) + len(local.housekeeper.pinging)
        )
        for part in self._commons.parts:
            spare += len(part.idle) + len(part.doomed) + len(part.closing)
        return spare and spare * self._capacity

    def kill_attempts(self) -> None:
        for attempt in (*self.attempts, *self._commons.leak_set.attempts):
            if attempt.hub is self._local.hub:
                attempt.kill()

    def _next_connect(self, now: float) -> float:
        """Return how long it is until another connect is called for: 0 if one is now."""
        queue, promising = self._local.queue, self._promising
        waiting = len(queue.waiters)
        spare = self._spares_wanted()
        if not waiting and spare <= len(self.attempts):
            return math.inf
        if now < self._paused_until:
            return self._paused_until - now
        if self.failures:
            return self._retry_at - now
        if self._capacity == math.inf and self.attempts:
            return next(reversed(self.attempts)).started + PATIENCE - now
        wanted = spare + (waiting and max(math.ceil(waiting / self._capacity), 1))
        while waiting and len(promising) >= wanted:
            oldest = next(iter(promising))
            if oldest.ticket >= queue.oldest.ticket:
                return math.inf
            if oldest.started + PATIENCE > now:
                return oldest.started + PATIENCE - now
            del promising[oldest]
        return 0.001 if self._burst >= BURST else 0

    def _spares_wanted(self) -> int:
        commons = self._commons
        if not commons.options.min_idle or commons.hungry:
            return 0
        ready = sum(len(part.idle) + len(part.housekeeper.pinging) for part in commons.parts)
        return max(commons.options.min_idle - ready - self.warmers, 0)

    def _resume(self) -> None:
        self._burst = 0
        self.grow()

    def _start(self, attempt: Attempt) -> None:
        now = attempt.started
        self._burst += 1
        if self.failures:
            self._back_off(now)
        elif attempt.limit == self._commons.options.connect_timeout:
            if now >= self._wave + PATIENCE:
                self._wave = now
            attempt.wave = self._wave
        self._waves[attempt.wave] = self._waves.get(attempt.wave, 0) + 1
        self.attempts[attempt] = self._promising[attempt] = None
        # The timeout is watched from outside: a maker may swallow one raised inside it.
        attempt.timer = attempt.hub.loop.timer(for_timer(attempt.limit), ref=False)
        attempt.timer.start(self._time_out, attempt, update=True)
        attempt.greenlet = _ConnectGreenlet.spawn(self._run, attempt)

    def _back_off(self, now: float) -> None:
        ceiling = min(MIN_BACKOFF * 2.0 ** min(self.failures, 16), MAX_BACKOFF)
        self._retry_at = now + ceiling * jitter(0.5, 1.0)

    def _run(self, attempt: Attempt) -> None:
        """The body of a connect's greenlet. Yields."""
        commons = self._commons
        if commons.inherited:
            return
        attempt.ticket = self._local.queue.last_ticket
        try:
            with time_limit(attempt.limit + commons.options.connect_grace + 0.002):
                connection = commons.maker.make_connection(commons.uri)
                capacity = self._vet(connection)
        except (KeyboardInterrupt, SystemExit):
            # A signal lands in whichever greenlet is running, and says nothing about the server.
            if not commons.inherited and self._end(attempt):
                commons.slots.release(attempt)
                self.pause()
                self._local.neighbours.announce_free_slot()
            raise
        except BaseException as error:
            self._fail(attempt, error)
        else:
            self._succeed(attempt, connection, capacity)
        finally:
            commons.leak_set.forget(attempt)

    def _vet(self, connection: Connection[RawT]) -> int:
        """Return the new connection's capacity. May yield, to close a useless one."""
        if not isinstance(connection, Connection):
            kind = type(connection).__name__
            raise TypeError(f"make_connection() returned a {kind}, not a greenpool.Connection")
        if connection._on_change is not None:
            raise ValueError("make_connection() returned a connection that is pooled already")
        try:
            capacity = connection.max_borrowers
            if not isinstance(capacity, (int, float)):
                raise TypeError(f"max_borrowers must be a number, not {capacity!r}")
            if not (capacity >= 1 and connection.is_open()):
                raise DeadOnArrival
        except BaseException:
            self._commons.close_connection(connection, "unusable on arrival")
            raise
        return min(capacity, 2**31)

    def _succeed(self, attempt: Attempt, connection: Connection[RawT], capacity: int) -> None:
        commons = self._commons
        if commons.inherited:
            return
        state = ConnectionState(connection, commons.options.max_lifetime)
        # A maker that blocks the loop can finish before the timer has had its turn.
        if state.created_at > attempt.started + attempt.limit and attempt in self.attempts:
            self._time_out(attempt)
        if not (self._end(attempt) and commons.slots.transfer(attempt, state)):
            commons.leak_set.register(connection, attempt)
            self.grow()
            return
        self.failures = 0
        self._capacity = capacity
        if not connection.deferred:
            commons.counters.add("created")
            commons.emit("connected", state.created_at - attempt.started)
            log_soon(log, logging.DEBUG, "%s: connected: %r", commons.label, state)
        if attempt.stale is not None:
            state.expire(attempt.stale)
        self._local.adopt(state)

    def _time_out(self, attempt: Attempt) -> None:
        if not self._commons.inherited:
            self._commons.counters.add("connect_timeouts")
            self._commons.leak_set.follow(attempt)
            self._fail(attempt, None)

    def _fail(self, attempt: Attempt, error: BaseException | None) -> None:
        """Count a connect as failed. Without an ``error``, it timed out."""
        commons = self._commons
        if commons.inherited or not self._end(attempt):
            return
        now = monotonic()
        if error is None:
            text = f"timed out after {attempt.limit:g} s"
        else:
            text = describe_error(error, commons.uri)
        commons.slots.release(attempt)
        commons.last_connect_error = text
        commons.counters.add("connect_failures")
        commons.emit("connect_failed", now - attempt.started, text)
        level = logging.DEBUG if self.failures else logging.WARNING
        log_soon(log, level, "%s: could not connect: %s", commons.label, text)
        # One caller's impatience says nothing about the server.
        if error is not None or attempt.limit >= commons.options.connect_timeout:
            self.failures += 1
            if self.failures == 1:
                self._back_off(now)
        hushed = isinstance(error, DeadOnArrival) and self.failures < DEAD_ARRIVALS
        if not (hushed or attempt.wave in self._waves):
            self._report(attempt, error, now)
        self._local.neighbours.announce_free_slot()

    def _report(self, attempt: Attempt, error: BaseException | None, now: float) -> None:
        """Fail those who were waiting for this connect, and whom nothing else can serve."""
        commons = self._commons
        label, details = commons.label, outlook(commons)
        live = [state for state in list(self._local.states) if now < state.expires_at]

        def error_for(waiter: Waiter) -> ConnectError | None:
            if error is None and waiter.connect_timeout > attempt.limit:
                return None
            if any(map(waiter.accepts, live)):
                # It waits on, and its impatience must not cut short the connects of those behind.
                usual = commons.options.connect_timeout
                waiter.connect_timeout = max(waiter.connect_timeout, usual)
                return None
            kind = ConnectTimeout if error is None else ConnectError
            failure = kind(f"{label}: could not connect after {now - waiter.since:.3f} s {details}")
            failure.__cause__ = error
            return failure

        self._local.queue.dismiss(error_for, attempt.ticket)

    def _end(self, attempt: Attempt) -> bool:
        """Stop waiting for a connect. False: that happened already, so it is late."""
        if attempt not in self.attempts:
            return False
        del self.attempts[attempt]
        self._promising.pop(attempt, None)
        self._waves[attempt.wave] -= 1
        if not self._waves[attempt.wave]:
            del self._waves[attempt.wave]
        self._burst = 0
        attempt.timer.close()
        return True
