"""Background care for one hub's connections."""

from __future__ import annotations

import math
from collections import Counter
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic

import gevent

from greenpool.core.collector import Searcher, collecting
from greenpool.core.connection import RawT
from greenpool.core.hubs import Alarm, post, time_limit, weakly
from greenpool.core.state import ConnectionState

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool

#: How often a dormant pool asks after connections that it cannot watch.
POLL_INTERVAL = 2.0

_collector = Searcher()


class Housekeeper(Generic[RawT]):
    """Makes regular rounds while the pool is in use, so that loans need no timers.

    After a round with no borrow it goes dormant: it watches the idle descriptors and sleeps
    until something is due. An unused pool therefore costs nothing.
    """

    def __init__(self, local: LocalPool[RawT]) -> None:
        self._local = local
        self._commons = local.commons
        self._options = options = local.commons.options
        times = (options.max_lifetime, options.idle_timeout, options.ping_interval)
        shortest = min(*times, options.connect_timeout, options.hold_warning)
        self._period = min(max(shortest / 4, 0.01), 1.0)
        self._alarm = Alarm(local.hub, self._ring)
        self._watchers: dict[ConnectionState[RawT], Any] = {}
        self.pinging: dict[ConnectionState[RawT], None] = {}

    def wake(self) -> None:
        """Resume the rounds. A connection is never lent while its descriptor is watched."""
        local, commons = self._local, self._commons
        if local.awake_on is None and not (commons.closed or commons.inherited):
            local.awake_on = local.hub
            self._stop_watching()
            self._alarm.ring_within(self._period)
            commons.tell_router()

    def stop(self) -> None:
        self._stop_watching()
        self._alarm.cancel()

    def make_round(self) -> None:
        local, commons = self._local, self._commons
        if commons.inherited:
            return
        self.stop()
        now = monotonic()
        borrows = commons.counters.collect_borrows(local)
        local.loans.review(now)
        local.neighbours.bury_the_dead()
        for state in list(local.sharing):
            if state.closed:  # by another thread, which may not touch ``sharing``
                del local.sharing[state]
        for state in list(local.states):
            self.inspect(state)
        due = self._tend_idle(now)
        if commons.closed:
            local.awake_on = None
            local.queue.close()
        local.serve()
        waiters = local.queue.waiters
        if waiters and local.loans.out and not borrows and now - local.queue.oldest.since > 1:
            _collector.look_for_dropped_tokens()
        if borrows or waiters or local.loans.out or self._is_unsettled():
            self.wake()
            self._alarm.ring_within(self._period)
        else:
            self._go_dormant(due - now)

    def inspect(self, state: ConnectionState[RawT]) -> None:
        """Retire a connection that has died or expired, and offer any new room on one."""
        local = self._local
        if state.borrowers:
            if state.expired:
                local.retire(state, "max_lifetime")
            elif state not in self.pinging and _has_room(state):
                local.share(state)
            return
        connection = state.connection
        try:
            if state.expired:
                reason = "max_lifetime"
            elif connection.max_borrowers < 1:
                reason = "draining"
            elif not connection.is_open():
                reason = "dead"
            else:
                return
        except Exception as error:
            reason = local.blame("is_open()", error)
        if local.claim_idle(state):
            local.retire(state, reason)

    def unwatch(self, state: ConnectionState[RawT]) -> None:
        """Stop watching a descriptor that is about to be closed. Safe from any thread."""
        if self._local.hub is not gevent.get_hub():
            post(self._local.hub, weakly(self.make_round))
        elif state in self._watchers:
            self._watchers.pop(state).close()
            self.wake()

    def _ring(self) -> None:
        self._retire_the_mislaid()
        self.make_round()

    def _retire_the_mislaid(self) -> None:
        """Find connections that are neither idle nor lent.

        What a signal handler raises, as for Ctrl-C, can land between any two statements of a
        borrow or restore. Only a timer can look, because then nothing is halfway through one.
        """
        local, commons = self._local, self._commons
        if len(local.states) == len(local.idle) or local.queue.waking or collecting:
            return
        if commons.closed or len(commons.parts) > 1:  # another thread may be halfway
            return
        holders = Counter([*local.loans.out.values(), *self.pinging])
        for state in local.states.keys() - local.idle - local.doomed.keys():
            if not 0 < state.borrowers <= holders[state]:
                state.borrowers = holders[state]
                local.retire(state, "interrupted")

    def _tend_idle(self, now: float) -> float:
        """Close or ping what has been idle long enough. Return when the next thing is due."""
        local, options = self._local, self._options
        spare = sum(len(part.idle) for part in self._commons.parts) - options.min_idle
        due = math.inf
        for state in list(local.idle):
            close_at = state.idle_since + options.idle_timeout if spare > 0 else math.inf
            ping_at = max(state.idle_since, state.pinged_at) + options.ping_interval
            surplus = self._commons.slots.surplus > 0
            spare -= 1
            if now < min(close_at, ping_at) and not surplus:
                due = min(due, close_at, ping_at, state.expires_at)
            elif not local.claim_idle(state):
                continue
            elif surplus or now >= close_at:
                local.retire(state, "resize" if surplus else "idle_timeout")
            else:
                state.borrowers += 1
                self.pinging[state] = None
                self._commons.slots.transfer(state, state, now + options.connect_timeout)
                gevent.spawn_raw(self._ping, state)
        return due

    def _ping(self, state: ConnectionState[RawT]) -> None:
        """Yields."""
        if self._commons.inherited:
            return
        alive = False
        try:
            with time_limit(self._options.connect_timeout):
                alive = state.connection.ping()
        except (Exception, gevent.Timeout) as error:
            self._local.blame("ping()", error)
        finally:
            del self.pinging[state]
            state.borrowers -= 1
            state.pinged_at = monotonic()
            if not (alive and self._commons.slots.transfer(state, state)):
                state.expire("ping() failed")
            self._local.adopt(state)

    def _is_unsettled(self) -> bool:
        local = self._local
        late = self._commons.leak_set
        return bool(
            len(local.states) > len(local.idle)
            or local.closing
            or local.connector.attempts
            or late.attempts
            or late.connections
        )

    def _go_dormant(self, next_due: float) -> None:
        local, commons = self._local, self._commons
        local.awake_on = None
        for state in list(local.idle):
            if not (state.connection.reports_death or self._watch(state)):
                next_due = min(next_due, POLL_INTERVAL)
        if len(commons.parts) > 1:
            next_due = min(next_due, POLL_INTERVAL)  # another thread may end, and leave a mess
        self._alarm.ring_within(next_due)
        commons.tell_router()

    def _watch(self, state: ConnectionState[RawT]) -> bool:
        try:
            descriptor = state.connection.fileno()
            if descriptor is None:
                return False
            watcher = self._local.hub.loop.io(descriptor, 1, ref=False)
        except Exception:  # polling will have to do
            return False
        if watcher.ref:  # libuv's loop ignores the request, and would never finish
            watcher.close()
            return False
        self._watchers[state] = watcher
        watcher.start(weakly(self.wake))
        return True

    def _stop_watching(self) -> None:
        while self._watchers:
            self._watchers.popitem()[1].close()


def _has_room(state: ConnectionState[Any]) -> bool:
    try:
        return state.borrowable
    except Exception:  # ``take`` will meet the same error, and retire it
        return True
