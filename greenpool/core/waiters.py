"""The callers who are waiting for a connection, and whom to serve next. It needs no gevent."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import copy_context
from itertools import chain, takewhile
from typing import Any

from greenpool.core.errors import PoolError
from greenpool.core.options import Options
from greenpool.core.overload import Forecast
from greenpool.core.state import ConnectionState
from greenpool.core.token import Loan

#: How long a waiter prefers its own connect to another thread's connection. Its hub may stop
#: running once it is served, which would leave that connect half done.
OWN_CONNECT_TIME = 1.0


class Waiter:
    """One caller's wait.

    Its outcome is recorded here before it is woken. The wake-up is only a hint: a kill can
    overtake it, and the caller then finds the outcome and passes it on.
    """

    def __init__(
        self,
        greenlet: Any,
        hub: Any,
        since: float,
        options: Options,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        deadline: float | None = None,
        fresh: bool = False,
    ) -> None:
        self.greenlet = greenlet
        self.hub = hub
        self.context = copy_context()
        self.since = since
        #: When it abandons its whole job, and when it stops waiting.
        self.deadline = deadline = math.inf if deadline is None else deadline
        self.until = min(since + (options.borrow_timeout if timeout is None else timeout), deadline)
        self.connect_timeout = connect_timeout or options.connect_timeout
        self.fresh = fresh
        #: The peer that it wants to keep away from.
        self.avoid: str | None = None
        #: Its place in order of arrival, from 1.
        self.ticket = 0
        self.outcome: Loan | PoolError | None = None
        #: What wakes it, once it has gone to sleep.
        self.wakeup: Any = None
        #: Until when it prefers the connect that is under way for it.
        self.own_connect_until = -math.inf
        self.passed_over = False

    def could_use(self, state: ConnectionState[Any]) -> bool:
        """Say whether ``state`` would do, once it had room."""
        if state.hub is not self.hub and not state.connection.movable:
            return False
        avoided = self.avoid is not None and state.peer == self.avoid
        refused = avoided or (self.fresh and not state.multiplexed)
        return not refused or state.is_new_since(self.since)

    def accepts(self, state: ConnectionState[Any], now: float) -> bool:
        """Say whether it would take ``state`` now."""
        if state.hub is not self.hub and now < self.own_connect_until:
            return False
        return state.can_serve(self.hub) and self.could_use(state)


class WaitQueue:
    """First come, first served, among those who can still finish. Each step is O(1)."""

    def __init__(self, strict: bool) -> None:
        self.count = 0
        self.last_ticket = 0
        #: How many are waiting on each hub.
        self.hubs: dict[object, int] = {}
        self.forecast = None if strict else Forecast()
        #: Every waiter is in one of these two, in ticket order. Those who were passed over stay,
        #: because one whose deadline was only a guess may turn out to have none.
        self._in_line: OrderedDict[Waiter, None] = OrderedDict()
        self.passed_over: OrderedDict[Waiter, None] = OrderedDict()
        #: Those for whom no connect is under way.
        self._without_connect: OrderedDict[Waiter, None] = OrderedDict()

    def __iter__(self) -> Iterator[Waiter]:
        return chain(self.passed_over, self._in_line)

    @property
    def oldest(self) -> Waiter:
        return next(iter(self.passed_over or self._in_line))

    @property
    def running_hub(self) -> Any:
        """A waiter's hub, if there is one. That is running, and no other is sure to be."""
        return next(iter(self.hubs), None)

    @property
    def next_to_connect(self) -> Waiter | None:
        return next(iter(self._without_connect), None)

    def join(self, waiter: Waiter) -> None:
        line = self._in_line
        self.count += 1
        self.hubs[waiter.hub] = self.hubs.get(waiter.hub, 0) + 1
        if not waiter.ticket:
            waiter.ticket = self.last_ticket = self.last_ticket + 1
            line[waiter] = self._without_connect[waiter] = None
            return
        # The connection that it was granted was of no use. It keeps its place, near the front.
        ahead = list(takewhile(lambda other: other.ticket < waiter.ticket, line))
        line[waiter] = None
        for other in (waiter, *reversed(ahead)):
            line.move_to_end(other, last=False)
        self.connect_ended(waiter)

    def leave(self, waiter: Waiter) -> None:
        if self._in_line.pop(waiter, True) and self.passed_over.pop(waiter, True):
            return
        self._without_connect.pop(waiter, None)
        self.count -= 1
        self.hubs[waiter.hub] -= 1
        if not self.hubs[waiter.hub]:
            del self.hubs[waiter.hub]

    def connect_began(self, waiter: Waiter, now: float) -> None:
        waiter.own_connect_until = now + min(OWN_CONNECT_TIME, (waiter.until - now) / 2)
        self._without_connect.pop(waiter, None)

    def connect_ended(self, waiter: Waiter) -> None:
        waiter.own_connect_until = -math.inf
        if waiter in self._in_line or waiter in self.passed_over:
            self._without_connect[waiter] = None
            self._without_connect.move_to_end(waiter, last=False)

    def first_to_accept(self, states: list[ConnectionState[Any]], now: float) -> Waiter | None:
        """This one step is not O(1). It is needed only for threads and for ``fresh``."""
        states = [state for state in states if state.hub in self.hubs or state.connection.movable]
        takers = (waiter for waiter in self if any(waiter.accepts(s, now) for s in states))
        return next(takers, None) if states else None

    def choose(self, now: float, on_pass: Callable[[float], None]) -> Waiter:
        """Return the waiter to serve, passing over those who would give up during a loan."""
        line, passed_over, forecast = self._in_line, self.passed_over, self.forecast
        if forecast is None:
            return self.oldest
        if passed_over:
            first = next(iter(passed_over))
            if not forecast.is_at_risk(first.since, first.deadline, now):
                return first  # it has outlasted those who gave up, and its turn has come
        while line:
            first = next(iter(line))
            if not forecast.is_at_risk(first.since, first.deadline, now):
                return first
            if _are_alike(first, next(reversed(line)), now):
                return first
            del line[first]
            passed_over[first] = None
            if not first.passed_over:
                first.passed_over = True
                on_pass(now - first.since)
        # The connection would otherwise stand idle, and the newest has the best chance.
        first, last = next(iter(passed_over)), next(reversed(passed_over))
        return first if _are_alike(first, last, now) else last


def _are_alike(first: Waiter, last: Waiter, now: float) -> bool:
    """Say whether ``last`` has no better chance than ``first``, as when a batch asks at once."""
    little = (now - first.since) / 10
    return last.since <= first.since + little and last.deadline <= first.deadline + little
