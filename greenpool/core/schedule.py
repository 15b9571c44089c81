"""When a pool does its background work, and on which hubs."""

import math
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from gevent import get_hub

from greenpool.core.connection import Connection, descriptor_of
from greenpool.core.options import Options
from greenpool.hubs import Alarm, post, weakly
from greenpool.locking import lock

#: How often a dormant pool asks after connections that it cannot watch.
POLL_INTERVAL = 2.0


class Schedule:
    """Calls for regular rounds while the pool is in use, so that loans need no timers.

    After a round with no borrow the pool goes dormant: it watches its idle descriptors and
    sleeps until something is due. An unused pool therefore costs nothing.

    Any hub may stop running at any time, so each hub that has used the pool has an alarm, and
    whichever rings first makes the round.
    """

    def __init__(self, options: Options, tick: Callable[[], None]) -> None:
        times = (options.max_lifetime, options.idle_timeout, options.ping_interval)
        shortest = min(*times, options.connect_timeout, options.hold_warning)
        self.period = min(max(shortest / 4, 0.01), 1.0)
        self.next_round = math.inf
        #: The hub that borrowed last, or ``None`` while the pool is dormant. One comparison
        #: therefore tells ``borrow`` that the schedule needs no attention.
        self.awake_on: Any = None
        self.last_round_on: Any = None
        self.alarms: dict[Any, Alarm] = {}
        self.watchers: list[Any] = []
        self._watching_on: Any = None
        self._tick = tick

    def pass_to(self, hub: Any, now: float) -> bool:
        """Note a borrow on ``hub``, if that is making rounds already. False: it needs ``wake``."""
        alarm = self.alarms.get(hub)
        if self.awake_on is None or alarm is None or alarm.due > now + self.period:
            return False
        self.awake_on = hub
        return True

    def wake(self, hub: Any, now: float) -> None:
        """Resume the rounds, with ``hub`` among those that make them."""
        if hub not in self.alarms:
            self.alarms[hub] = Alarm(hub, self._tick)
        self.awake_on = hub
        self.stay_awake(now)

    def require_wake(self) -> None:
        """Have the next borrow, on any hub, go through ``wake``."""
        self.awake_on = None

    def stay_awake(self, now: float) -> None:
        self.stop_watching()
        self.next_round = min(self.next_round, now + self.period)
        self.tick_by(get_hub(), self.next_round, now)

    def begin_round(self) -> None:
        self.next_round = math.inf
        self.last_round_on = get_hub()
        self.stop_watching()
        if alarm := self.alarms.get(get_hub()):
            alarm.cancel()

    def go_dormant(self, idle: Iterable[Connection[Any]], due: float, now: float) -> None:
        hub: Any = get_hub()
        self.awake_on = None
        alone = self.alarms.keys() == {hub}  # or another thread could take what is watched
        for connection in idle:
            if not (connection.reports_death or (alone and self._watch(hub, connection))):
                due = min(due, now + POLL_INTERVAL)
        if self.watchers:
            last_step = hub.loop.prepare(ref=False, priority=hub.loop.MINPRI)
            self.watchers.append(last_step)
            last_step.start(weakly(self._start_watching), self.watchers)
        self.next_round = due
        self.tick_by(hub, due, now)

    def tick_by(self, hub: Any, moment: float, now: float) -> None:
        """Have ``hub`` tick by ``moment``. Another thread's ticks now, and sets its alarm."""
        if hub is not get_hub():
            post(hub, self._tick)
        elif hub in self.alarms:
            self.alarms[hub].ring_within(moment - now)

    def tick_soon(self, hubs: Iterable[Any]) -> None:
        for hub in list(hubs):
            post(hub, self._tick)

    def leave(self, hub: Any) -> None:
        alarm = self.alarms.pop(hub, None)
        if alarm is not None and hub is get_hub():
            alarm.cancel()
        if self._watching_on is hub:
            self.stop_watching()
        if self.awake_on is hub:
            self.awake_on = None

    def stop_watching(self) -> None:
        """A connection is never lent or closed while its own thread watches its descriptor."""
        if self.watchers:
            watchers, self.watchers = self.watchers, []
            if self._watching_on is get_hub():
                _close_all(watchers)
            else:
                post(self._watching_on, _close_all, watchers)

    def _on_readable(self) -> None:
        with lock:
            self.stay_awake(monotonic())

    def _watch(self, hub: Any, connection: Connection[Any]) -> bool:
        descriptor = descriptor_of(connection)
        if descriptor is None:
            return False
        watcher = hub.loop.io(descriptor, 1, ref=False)
        if watcher.ref:  # libuv's loop ignores the request, and would never finish
            watcher.close()
            return False
        self._watching_on = hub
        self.watchers.append(watcher)
        return True

    def _start_watching(self, watchers: list[Any]) -> None:
        """Runs as the loop's last step before it polls.

        Until then the hub may come to rest, and another thread may close a connection. libev would
        abort the process when it came to poll that descriptor.
        """
        with lock:
            watchers.pop().close()
            if watchers is self.watchers:
                for watcher in watchers:
                    watcher.start(weakly(self._on_readable))


def _close_all(watchers: list[Any]) -> None:
    for watcher in watchers:
        watcher.close()
