"""The queue of callers who are waiting for a connection."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic

from gevent.hub import Waiter as Wakeup

from greenpool.core.connection import RawT
from greenpool.core.describe import outlook
from greenpool.core.errors import BorrowTimeout, PoolClosed, PoolError, PoolFull
from greenpool.core.hubs import for_timer
from greenpool.core.options import Options
from greenpool.core.state import ConnectionState

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool


class Waiter:
    """One caller's wait.

    Its outcome is recorded here before it is woken. The wake-up is only a hint: a kill can
    overtake it, and the caller then finds the outcome and passes it on.
    """

    __slots__ = ("connect_timeout", "deadline", "fresh", "outcome", "since", "ticket", "wakeup")

    wakeup: Any

    def __init__(
        self,
        options: Options,
        now: float,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        fresh: bool = False,
    ) -> None:
        self.since = now
        self.deadline = now + (options.borrow_timeout if timeout is None else timeout)
        self.connect_timeout = connect_timeout or options.connect_timeout
        self.fresh = fresh
        #: Its place in order of arrival, from 1.
        self.ticket = 0
        self.outcome: ConnectionState[Any] | PoolError | None = None

    def accepts(self, state: ConnectionState[Any]) -> bool:
        return not self.fresh or state.multiplexed or state.is_new_since(self.since)


class WaitQueue(Generic[RawT]):
    """First come, first served. Joining, leaving and being served are all O(1)."""

    def __init__(self, local: LocalPool[RawT]) -> None:
        self._local = local
        self._commons = local.commons
        #: In ticket order. The hub has no room on any connection that one of them would accept.
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.last_ticket = 0
        #: Waiters who have been granted a connection, and have yet to run.
        self.waking = 0

    @property
    def oldest(self) -> Waiter:
        return next(iter(self.waiters))

    def wait(self, waiter: Waiter) -> ConnectionState[RawT] | None:
        """Yield until a connection is reserved for the caller. ``None``: try again."""
        local = self._local
        if waiter.ticket and monotonic() >= waiter.deadline:
            raise self._time_out(waiter)
        self._join(waiter)
        wakeup: Any = Wakeup(local.hub)
        waiter.wakeup = wakeup
        # Even an endless wait has a timer, or the hub would see nothing to wait for.
        timer = local.hub.loop.timer(for_timer(waiter.deadline - monotonic()))
        try:
            timer.start(wakeup.switch, None, update=True)
            if waiter.fresh:
                local.serve()
            else:
                local.connector.grow(waiter)
            wakeup.get()
        except BaseException:
            self._leave(waiter)
            if isinstance(waiter.outcome, ConnectionState):
                local.release(waiter.outcome, monotonic())
            raise
        finally:
            timer.close()
            outcome, waiter.outcome = waiter.outcome, None
            self.waking -= isinstance(outcome, ConnectionState)
        if self._commons.inherited:
            waiter.ticket = 0  # it joins the child's queue as a newcomer
            return None
        if isinstance(outcome, ConnectionState):
            if outcome.reason is None:
                return outcome
            local.release(outcome, monotonic())  # it was retired while the caller was waking
            return None
        self._leave(waiter)
        try:
            raise outcome or self._time_out(waiter)
        finally:
            del outcome  # the traceback holds this frame

    def grant(self, state: ConnectionState[RawT]) -> bool:
        """Give reserved room to the oldest waiter who accepts it. False: nobody does."""
        for waiter in self.waiters:
            if not waiter.fresh or waiter.accepts(state):
                del self.waiters[waiter]
                waiter.outcome = state
                self.waking += 1
                self._local.hub.loop.run_callback(waiter.wakeup.switch, None)
                return True
        return False

    def dismiss(
        self, error_for: Callable[[Waiter], PoolError | None], last: float = math.inf
    ) -> None:
        """Fail each waiter up to ticket ``last`` for whom ``error_for`` makes an error."""
        for waiter in list(takewhile(lambda waiter: waiter.ticket <= last, self.waiters)):
            waiter.outcome = error_for(waiter)
            if waiter.outcome is not None:
                del self.waiters[waiter]
                self._local.hub.loop.run_callback(waiter.wakeup.switch, None)

    def close(self) -> None:
        self.dismiss(lambda _: PoolClosed(f"{self._commons.label}: the pool was closed"))

    def _join(self, waiter: Waiter) -> None:
        waiters = self.waiters
        if not waiter.ticket:
            if len(waiters) >= self._commons.options.max_waiters:
                self._refuse_if_full()
            waiter.ticket = self.last_ticket = self.last_ticket + 1
            waiters[waiter] = None
            return
        # The connection that it was granted was of no use. It keeps its place, near the front.
        ahead = list(takewhile(lambda other: other.ticket < waiter.ticket, waiters))
        waiters[waiter] = None
        for other in (waiter, *reversed(ahead)):
            waiters.move_to_end(other, last=False)

    def _refuse_if_full(self) -> None:
        """Callers for whom a connection can still be made do not count as queued."""
        commons = self._commons
        limit = commons.options.max_waiters
        if len(self.waiters) - self._local.connector.prospects() >= limit:
            commons.emit("rejected", 0.0)
            raise PoolFull(f"{commons.label}: full, with max_waiters={limit} {outlook(commons)}")

    def _leave(self, waiter: Waiter) -> None:
        self.waiters.pop(waiter, None)
        if not self.waiters:
            self._local.neighbours.stop_asking()

    def _time_out(self, waiter: Waiter) -> BorrowTimeout:
        commons = self._commons
        waited = monotonic() - waiter.since
        commons.counters.add("borrow_timeouts")
        commons.emit("timed_out", waited)
        return BorrowTimeout(
            f"{commons.label}: no connection after {waited:.3f} s {outlook(commons)}"
        )
