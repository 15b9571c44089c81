"""Starts the connects that are called for, and sees each one to its end."""

import logging
import math
from functools import partial
from time import monotonic
from typing import Any, Protocol

from gevent import get_hub

from greenpool.balancing.routing import Routing, current_route
from greenpool.core import hooks
from greenpool.core.connect_policy import Attempt, ConnectPolicy
from greenpool.core.connection import Connection, ConnectionMaker
from greenpool.core.connects import Connect
from greenpool.core.dispatcher import Dispatcher
from greenpool.core.errors import ConnectError, ConnectTimeout
from greenpool.core.options import Options
from greenpool.core.reporter import connect_log
from greenpool.core.state import ConnectionState, Reason
from greenpool.core.waiters import Waiter
from greenpool.hubs import log_soon, spawn
from greenpool.locking import lock
from greenpool.threads import ThreadEnded

#: Dead connections are skipped in silence, unless this many connects in a row gave nothing.
DEAD_ARRIVALS = 5


class Requester(Protocol):
    """Whoever asks for connects. Only a connect that is running holds it."""

    def adopt(self, state: ConnectionState[Any], seconds: float, now: float) -> None: ...

    def settle(self, now: float) -> None: ...

    def summary(self) -> str: ...


class Connector[RawT]:
    """A method that takes ``now`` needs the lock."""

    def __init__(
        self,
        uri: str,
        maker: ConnectionMaker[RawT],
        options: Options,
        dispatcher: Dispatcher[RawT],
        routing: Routing[ConnectionState[RawT]],
    ) -> None:
        multiplexed = getattr(maker, "multiplexed", False)
        self.policy = ConnectPolicy(options.connect_timeout, multiplexed, options.load_test)
        self.running: dict[Attempt, Connect] = {}
        #: Those that have timed out, oldest first. They hold no slots, and what they still make
        #: is closed and never lent.
        self.leak_set: dict[Attempt, None] = {}
        self._uri = uri
        self._maker = maker
        self._options = options
        self._dispatcher = dispatcher
        self._routing = routing
        self._inherited = False

    def start(self, requester: Requester, spares: int, now: float) -> float:
        """Start connects for the waiters and for ``spares``. Return when another will be due."""
        dispatcher, policy = self._dispatcher, self.policy
        queue, slots = dispatcher.queue, dispatcher.slots
        while slots.free > 0:
            policy.pause_after(dispatcher.inventory.wasted_at)
            to_balance = self._routing.next_connect(queue.count, now)
            if (due := policy.next_connect(now, queue, spares, to_balance)) > now:
                return due
            # A waiter's hub is running, and no other is sure to be.
            waiter = queue.next_to_connect or (queue.oldest if queue.count else None)
            hub = waiter.hub if waiter else get_hub()
            limit = waiter.connect_timeout if waiter else self._options.connect_timeout
            route = self._routing.begin_connect(waiter.avoid if waiter else None, now)
            attempt = Attempt(hub, now, limit, waiter, queue.last_ticket, route)
            slots.take(attempt)
            policy.begin(attempt)
            if getattr(self._maker, "deferred", False):
                self._connect(requester, attempt)
                now, spares = monotonic(), max(spares - (waiter is None), 0)
                continue
            if waiter is not None:
                queue.connect_began(waiter, now)
            run, time_out = partial(self._run, requester), partial(self.time_out, requester)
            self.running[attempt] = Connect(attempt, self._options.connect_grace, run, time_out)
        dispatcher.serve(now)  # with no slot left, a waiter may need one made free
        return math.inf

    def time_out(self, requester: Requester, attempt: Attempt) -> None:
        """Count a connect as failed, and let it run on as late."""
        with lock:
            if attempt in self.policy.attempts:
                self._make_late(attempt, now := monotonic())
                self._fail(requester, attempt, None, now)
                requester.settle(now)

    def set_aside_stalled(self, now: float) -> None:
        """Free the slots of connects on hubs that stopped running when their callers left."""
        waiting_on = self._dispatcher.queue.hubs
        for attempt, connect in list(self.running.items()) if waiting_on else ():
            deserted = attempt.hub not in waiting_on and attempt.hub is not get_hub()
            if deserted and attempt in self.policy.attempts and connect.is_stalled(now):
                self._end(attempt)
                self._make_late(attempt, now)

    def abandon(self, attempt: Attempt, now: float) -> None:
        """Give a connect up, for a reason that says nothing about the server."""
        self.leak_set.pop(attempt, None)
        if connect := self.running.pop(attempt, None):
            connect.kill()
        if attempt in self.policy.attempts:
            self._end(attempt)
            self.policy.pause_after(now)

    def retire_all(self, reason: Reason) -> None:
        """Have whatever is connecting now retired when it arrives."""
        for attempt in self.policy.attempts:
            attempt.unwanted = reason

    def inherit(self, now: float) -> None:
        self._inherited = True
        for attempt in list(self.running):
            self.abandon(attempt, now)

    def _run(self, requester: Requester, attempt: Attempt) -> None:
        """The body of a connect's greenlet. Yields."""
        try:
            with lock:  # another thread may still be starting it
                if attempt not in self.running:
                    return
                attempt.ticket = self._dispatcher.queue.last_ticket
            current_route.set(attempt.route)
            self._connect(requester, attempt)
        finally:
            with lock:
                self.running.pop(attempt, None)
                self.leak_set.pop(attempt, None)
                requester.settle(monotonic())

    def _connect(self, requester: Requester, attempt: Attempt) -> None:
        connection = None
        try:
            connection = hooks.make_connection(self._maker, self._uri)
            capacity = hooks.first_capacity(connection)
        except KeyboardInterrupt, SystemExit, ThreadEnded:
            with lock:  # these land in whichever greenlet is running
                self.running.pop(attempt, None)
                self.abandon(attempt, monotonic())
            raise
        except BaseException as error:
            if connection is not None:
                self._close(connection, "unusable on arrival")
            with lock:
                self._fail(requester, attempt, error, monotonic())
        else:
            with lock:
                if attempt in self.policy.attempts:
                    self._succeed(requester, attempt, connection, capacity)
                else:
                    reporter = self._dispatcher.reporter
                    spawn(hooks.unattended, reporter, self._close_late, connection, attempt)

    def _succeed(
        self, requester: Requester, attempt: Attempt, connection: Connection[RawT], capacity: int
    ) -> None:
        dispatcher, now = self._dispatcher, monotonic()
        state = ConnectionState(connection, attempt.hub, now, self._options.max_lifetime)
        dispatcher.slots.transfer(attempt, state)
        self._end(attempt)
        self.policy.note_success(capacity)
        self._routing.note_connection(attempt.route, state, state.peer, now)
        requester.adopt(state, now - attempt.started, now)
        if attempt.unwanted is not None:
            dispatcher.inventory.retire(state, attempt.unwanted, now)
        dispatcher.serve(now)

    def _fail(
        self, requester: Requester, attempt: Attempt, error: BaseException | None, now: float
    ) -> None:
        """Count a connect as failed. Without an ``error``, it timed out."""
        policy, reporter = self.policy, self._dispatcher.reporter
        if attempt not in policy.attempts:
            return
        self._end(attempt)
        text = f"timed out after {attempt.limit:g} s" if error is None else reporter.in_words(error)
        peer = attempt.route.address
        text += f" (at {peer})" if peer else ""
        reporter.connect_failed(text, now - attempt.started, error is None, peer)
        if self._routing.note_failure(attempt.route, now):
            return  # another endpoint is tried at once
        level = logging.DEBUG if policy.failures else logging.WARNING
        log_soon(connect_log, level, "%s: could not connect: %s", reporter.label, text)
        policy.note_failure(attempt, now, timed_out=error is None)
        unreported = isinstance(error, hooks.DeadOnArrival) and policy.failures < DEAD_ARRIVALS
        if not policy.load_test and (unreported or not policy.is_last_of_its_wave(attempt)):
            return
        kind, summary = ConnectTimeout if error is None else ConnectError, requester.summary()

        def error_for(waiter: Waiter, quiet_for: float) -> ConnectError | None:
            if error is None and waiter.connect_timeout > attempt.limit:
                return None
            if not policy.load_test and policy.can_wait_on(quiet_for):
                # Its impatience must not cut short the connects of those behind it.
                waiter.connect_timeout = max(waiter.connect_timeout, self._options.connect_timeout)
                return None
            waited = now - waiter.since
            failure = kind(f"{reporter.label}: could not connect after {waited:.3f} s {summary}")
            failure.__cause__ = error
            return failure

        last, queue = attempt.ticket, self._dispatcher.queue
        if policy.load_test and queue.count:
            last = min(last, queue.oldest.ticket)
        self._dispatcher.fail(last, error_for, now)

    def _make_late(self, attempt: Attempt, now: float) -> None:
        self.leak_set[attempt] = None
        while len(self.leak_set) > self._dispatcher.slots.size:
            self.abandon(next(iter(self.leak_set)), now)

    def _end(self, attempt: Attempt) -> None:
        self.policy.end(attempt)
        self._routing.end_connect(attempt.route)
        self._dispatcher.slots.release(attempt)
        if attempt.waiter is not None:
            self._dispatcher.queue.connect_ended(attempt.waiter)

    def _close_late(self, connection: Connection[RawT], attempt: Attempt) -> None:
        try:
            self._close(connection, "late")
        finally:
            self._dispatcher.reporter.emit("late_closed", monotonic() - attempt.started)

    def _close(self, connection: Connection[RawT], reason: str) -> None:
        if not self._inherited:
            limit = self._options.connect_timeout
            hooks.close(connection, reason, limit, self._dispatcher.reporter)
