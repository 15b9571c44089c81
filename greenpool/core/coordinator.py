"""The one object that knows all the parts of a pool, and decides what happens next."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any
from weakref import ref

from gevent import get_hub, getcurrent

from greenpool.balancing.endpoint import EndpointHealth
from greenpool.balancing.routing import Routing
from greenpool.core import describe, hooks, upkeep
from greenpool.core.closer import Closer
from greenpool.core.connection import ConnectionMaker, descriptor_of
from greenpool.core.connector import Connector
from greenpool.core.descriptors import descriptors
from greenpool.core.dispatcher import Dispatcher
from greenpool.core.errors import PoolClosed
from greenpool.core.inventory import Inventory
from greenpool.core.loans import SUSPICIOUS_WAIT, Loans
from greenpool.core.options import Options
from greenpool.core.reporter import Reporter
from greenpool.core.schedule import Schedule
from greenpool.core.slots import Slots
from greenpool.core.state import ConnectionState, Reason
from greenpool.core.stats import Figures, Stats, add_up
from greenpool.core.token import Loan
from greenpool.core.waiters import WaitQueue
from greenpool.forking import sever
from greenpool.hubs import has_ended, post, spawn, weakly
from greenpool.locking import lock
from greenpool.threads import Thread, ThreadEnded, thread_of

#: A hub that is this late with a timeout of its own has stopped running.
STOPPED = 0.5
#: How often the pool looks again while callers wait on something that only time can change.
RECONSIDER = 0.05


class Coordinator[RawT]:
    """The inside of a ``URIPool``, shared by all threads. A forked child gets a new one.

    Every event changes a part or two and then calls ``settle``. A method that takes ``now`` needs
    the lock; the others take it themselves. Nothing here refers to the ``URIPool``, so background
    work never keeps that alive.
    """

    def __init__(
        self,
        uri: str,
        origin: str,
        maker: ConnectionMaker[RawT],
        options: Options,
        totals: Figures | None = None,
        on_activity: Callable[[], None] | None = None,
    ) -> None:
        self.uri = uri
        self.origin = origin
        self.maker = maker
        #: As they were given. ``max_size`` can change, and belongs to ``slots``.
        self.options = options
        self.totals = totals
        #: Tells the pool's group that it has woken, gone dormant, been resized or closed.
        self.on_activity = on_activity
        self.closed = False
        #: This is a child's copy of its parent's pool, and must do nothing more.
        self.inherited = False
        #: Someone is waiting, or the pool is over its cap, so the end of a loan is an event.
        self.contended = False
        #: A listener, ``hold_warning`` or a balancer must hear of each loan.
        self.reports_loans = bool(options.listener or options.hold_warning < math.inf)
        #: Callers of ``warm`` who are waiting. What each is granted will be a spare after all.
        self._warmers = 0
        tick = weakly(self._tick)
        self.reporter = reporter = Reporter(uri, origin, options, self, totals)
        self.routing: Routing[ConnectionState[RawT]] = Routing(reporter, options.load_test, tick)
        self.inventory: Inventory[RawT] = Inventory(
            options, self.routing, reporter.warn_of, weakly(self._note_drop)
        )
        self.loans: Loans[RawT] = Loans(self.inventory.loans)
        self.queue = WaitQueue(strict=options.load_test)
        self.slots = Slots(options.max_size)
        self.dispatcher = Dispatcher(self.queue, self.inventory, self.slots, reporter)
        self.connector = Connector(uri, maker, options, self.dispatcher, self.routing)
        self.schedule = Schedule(options, tick)
        self.closer = Closer(options, self.dispatcher, self.schedule, weakly(self.settle))

    # What it says about itself. It is the ``source`` of its events.

    @property
    def max_size(self) -> float:
        return self.slots.size

    def endpoints(self) -> list[EndpointHealth]:
        return self.routing.health()

    def figures(self) -> Figures:
        """Return the figures that are not in the counters."""
        inventory = self.inventory
        return {
            "size": len(inventory.open),
            "idle": len(inventory.idle) + len(inventory.pinging),
            "borrowed": len(inventory.loans) - len(self.dispatcher.granted),
            "waiting": self.queue.count,
            "connecting": len(self.connector.policy.attempts),
            "borrows": self.reporter.borrows,
        }

    def stats(self) -> Stats:
        with lock:
            return add_up(self.reporter.counters, self.figures())

    def summary(self) -> str:
        """Return what an error should say about the pool: its counts, and the likely causes."""
        with lock:
            causes = describe.likely_causes(self.loans.oldest(), self.reporter.last_connect_error)
            return f"({'; '.join([describe.counts(self.stats(), self.max_size), *causes])})"

    def describe(self) -> str:
        with lock:
            counts = describe.counts(self.stats(), self.max_size)
            lines = [
                f"{self.reporter.label}: {'closed, ' if self.closed else ''}{counts}",
                *map(str, self.endpoints()),
                *describe.connection_lines(self.inventory.open, self.loans),
                *describe.waiting_lines(
                    self.connector.policy.attempts, self.queue, len(self.connector.leak_set)
                ),
                *describe.likely_causes(None, self.reporter.last_connect_error),
            ]
        return "\n  ".join(lines)

    # Deciding what happens next.

    def settle(self, now: float) -> None:
        """Serve whoever can be served, start the connects that are needed, and close the rest."""
        inventory, queue, slots = self.inventory, self.queue, self.slots
        if self.inherited:
            return
        for state, reason in self.routing.take_decisions():
            inventory.retire(state, Reason(reason), now)
        self.dispatcher.serve(now)
        due = math.inf
        if slots.free > 0 and (queue.count or self.options.min_idle or self.routing.wants_connect):
            due = due if self.closed else self.connector.start(self, self._spares_wanted(), now)
        if queue.count and (inventory.idle or inventory.sharing or self._connects_may_stall()):
            due = min(due, now + RECONSIDER)
        if due < math.inf:
            self.schedule.tick_by(queue.running_hub or get_hub(), due, now)
        if inventory.retired or self.closer.loans_to_end:
            self.closer.call_tidiers()
        self.contended = queue.count > 0 or slots.free < 0
        if self.routing.balancer is not None:
            self.reports_loans = True

    def adopt(self, state: ConnectionState[RawT], seconds: float, now: float) -> None:
        """Take in a new connection, which took ``seconds`` to make."""
        self.inventory.add(state, partial(_note_change, ref(self), ref(state)))
        if not state.connection.deferred:
            self.reporter.connected(state, seconds)
            descriptors.note_connect(self.closer, descriptor_of(state.connection))

    def count_warmers(self, change: int) -> None:
        with lock:
            self._warmers += change

    def _spares_wanted(self) -> int:
        if not self.options.min_idle or get_hub() not in self.schedule.alarms:
            return 0
        ready = len(self.inventory.idle) + len(self.inventory.pinging) + self._warmers
        return max(self.options.min_idle - ready, 0)

    def _connects_may_stall(self) -> bool:
        return len(self.schedule.alarms) > 1 and bool(self.connector.policy.attempts)

    # Loans that end in a way that others may care about.

    def end_loan(
        self, loan: Loan, held: float, error: BaseException | None, reason: Reason | None
    ) -> bool:
        """Needs the lock. True: the connection is claimed, for the caller to close."""
        state: Any = loan.state
        inventory, now = self.inventory, monotonic()
        if reason is not None or now >= state.expires_at:
            inventory.retire(state, reason or Reason.MAX_LIFETIME, now)
        slow_close = state.reason is not None and state.connection.slow_close
        failed = slow_close or (error is not None and reason is not None)
        self.dispatcher.note_loan_ended(held, error, failed, loan.asked, now)
        # Only ``restore`` is sure to let go of the record.
        inventory.release(state, loan, now, reuse=loan.in_hook)
        if self.slots.free < 0:
            self.dispatcher.shrink(now)
        must_close = state.reason is not None and not slow_close and self.closer.claim(state, now)
        self.settle(now)
        return must_close

    def undo_loan(
        self, loan: Loan, reason: Reason | None, error: BaseException | None = None
    ) -> bool:
        """Undo a loan that did not begin. False: ``error`` is the caller's own, not a hook's."""
        hook_failed = isinstance(error, (Exception, hooks.HookTimeout))
        with lock:
            now = monotonic()
            if (state := loan.state) is not None:
                if error is not None and reason is not None and hook_failed:
                    self.inventory.fail(state, reason, error, now)
                elif reason is not None:
                    self.inventory.retire(state, Reason.INTERRUPTED if error else reason, now)
                self.inventory.release(state, loan, now)
            self.settle(now)
        return hook_failed

    def discard(self, state: ConnectionState[RawT]) -> None:
        with lock:
            if state in self.inventory.open:
                self.inventory.retire(state, Reason.DISCARDED, monotonic())

    def _note_drop(self, watch: ref[Loan]) -> None:
        if watch in self.inventory.loans:
            self.closer.put_off(watch, None)

    # Background care.

    def wake(self, hub: Any, now: float) -> None:
        """Get ready for a borrow on ``hub``, or raise."""
        schedule = self.schedule
        if schedule.pass_to(hub, now):
            return
        was_dormant = schedule.awake_on is None
        if hub not in schedule.alarms:
            if (thread := self.join_thread()) and thread.last_turns:
                raise ThreadEnded
            for other in list(filter(has_ended, schedule.alarms)):
                self.leave_hub(other, for_good=True)
        if self.closed:
            raise PoolClosed(f"{self.reporter.label}: the pool is closed")
        schedule.wake(hub, now)
        if was_dormant:
            self._tell_group()

    def join_thread(self) -> Thread | None:
        """Have this thread's hub, which the pool may just have caused to exist, wound up too."""
        if thread := thread_of(get_hub()):
            thread.users.add(self)
        return thread

    def _tick(self) -> None:
        schedule, queue, hub = self.schedule, self.queue, get_hub()
        with lock:
            now = monotonic()
            if self._connects_may_stall():
                self.connector.set_aside_stalled(now)
            if now < schedule.next_round:
                due = self._tend(hub, now) if self._was_left_out(hub) else math.inf
                self.settle(now)
                schedule.tick_by(hub, min(due, schedule.next_round), now)
                return
            # Only a timer can look, because then this thread is not halfway through anything.
            self.inventory.repair(now)
            ended = self._make_round(now)
            if not queue.count or now - queue.oldest.since < SUSPICIOUS_WAIT:
                return
            about_to_fail = queue.oldest.until - now < 2 * schedule.period
            waiting = {id(waiter.greenlet) for waiter in queue}
            for watch in self.loans.of_failed_holders():
                self.closer.reclaim(watch, now)
        del ended
        self.loans.search(now, waiting, about_to_fail)

    def _make_round(self, now: float) -> list[object]:
        """Return what the caller must keep until it has let go of the lock."""
        inventory, hub = self.inventory, get_hub()
        if self.inherited:
            return []
        # If this hub is late too, then the whole process may have stalled.
        if now < self.schedule.next_round + STOPPED:
            self._take_back_slots(hub, now)
        self.schedule.begin_round()
        borrows = self.reporter.count_borrows()
        ended = self.loans.review(now, self.options, self.reporter)
        if borrows and not self.closed:
            self.routing.review(self.slots.free <= 0, now)
        due = self._tend(hub, now) if hub in self.schedule.alarms else math.inf
        self.settle(now)
        unsettled = len(inventory.open) > len(inventory.idle) or self.slots.due
        if borrows or self.queue.count or self.connector.running or unsettled:
            self.schedule.stay_awake(now)
        elif hub in self.schedule.alarms:
            self.schedule.go_dormant([state.connection for state in inventory.idle], due, now)
            self._tell_group()
        else:
            self.schedule.stay_awake(now - self.schedule.period)  # one of its own hubs must look
        return ended

    def _tend(self, hub: object, now: float) -> float:
        """Inspect and ping the connections that ``hub`` can reach. Return when more is due."""
        inventory = self.inventory
        for state in list(inventory.open):
            upkeep.inspect(inventory, state, hub, now)
        to_ping, due = upkeep.tend_idle(inventory, self.options, hub, now)
        for state in to_ping:
            inventory.begin_ping(state)
            self.slots.expect_by(state, now + self.options.connect_timeout)
            spawn(self._ping, state)
        return min(due, now + self.schedule.period) if to_ping else due

    def _was_left_out(self, hub: object) -> bool:
        """Say whether another hub made the last round, and could not reach some of this one's."""
        if self.schedule.last_round_on in (hub, None) or hub not in self.schedule.alarms:
            return False
        return any(each.hub is hub and not each.connection.movable for each in self.inventory.idle)

    def _take_back_slots(self, hub: object, now: float) -> None:
        """Enforce the timeouts of other hubs that have stopped running."""
        self.slots.release_overdue(now - STOPPED, hub)
        for attempt, connect in list(self.connector.running.items()):
            if attempt.hub is not hub and now > connect.due + STOPPED:
                self.connector.time_out(self, attempt)

    def _ping(self, state: ConnectionState[RawT]) -> None:
        """Yields."""
        alive = False
        try:
            if not self.inherited:
                alive = hooks.ping(state.connection, self.options.connect_timeout, self.reporter)
        finally:
            with lock:
                self._end_ping(state, alive, monotonic())

    def _end_ping(self, state: ConnectionState[RawT], alive: bool, now: float) -> None:
        if state in self.inventory.pinging:
            if not (self.slots.keep(state) and alive):
                self.inventory.retire(state, Reason.PING_FAILED, now)
            self.inventory.end_ping(state, now)
            self.settle(now)

    def inspect(self, reference: ref[ConnectionState[RawT]]) -> None:
        with lock:
            if (state := reference()) is not None and state in self.inventory.open:
                upkeep.inspect(self.inventory, state, get_hub(), now := monotonic())
                self.settle(now)

    def _tell_group(self) -> None:
        if self.on_activity is not None:
            self.on_activity()

    # Changes to the whole pool.

    def retire_all(self, reason: Reason) -> None:
        """Stop lending all that is open or connecting."""
        with lock:
            self.connector.retire_all(reason)
            self.inventory.retire_all(reason, monotonic())
            for waiter in list(self.queue) if self.closed else ():
                error = PoolClosed(f"{self.reporter.label}: the pool was closed")
                self.dispatcher.answer(waiter, error)
        self._follow_change()

    def resize(self, max_size: float) -> None:
        with lock:
            self.slots.resize(max_size)
        self._follow_change()

    def close(self, reason: Reason) -> None:
        with lock:
            self.closed = True
            self.schedule.require_wake()
        self.retire_all(reason)

    def abandon(self) -> bool:
        """Note that the ``URIPool`` is being finalized. True: ``close`` must follow."""
        self.reporter.count_borrows()
        was_open, self.closed = not self.closed, True
        return was_open and bool(self.inventory.open or self.connector.policy.attempts)

    def _follow_change(self) -> None:
        with lock:
            self.join_thread()
            ended = [] if self.closed else self._make_round(monotonic())
            self.settle(monotonic())
            self.schedule.tick_soon(self.schedule.alarms.keys() - {get_hub()})
            self._tell_group()
        del ended

    def leave_hub(self, hub: Any, *, for_good: bool) -> None:
        """Wind up what needs the hub of a thread that is ending, or has ended."""
        inventory = self.inventory
        with lock:
            now = monotonic()
            self.schedule.leave(hub)
            waiters = [waiter for waiter in self.queue if waiter.hub is hub]
            if hub is get_hub() and (thread := thread_of(hub)):
                for greenlet in {*(w.greenlet for w in waiters), *self.loans.holders_on(hub)}:
                    if greenlet is not getcurrent():
                        thread.stop(greenlet)
            for waiter in waiters:
                self.queue.leave(waiter)
            for state in list(inventory.open):
                if state.hub is hub and not (state.connection.movable and state.borrowers <= 1):
                    inventory.retire(state, Reason.THREAD_ENDED, now)
            if for_good:
                self._forget_hub(hub, now)
            if self.queue.count or not for_good:
                self.settle(now)
            self._tell_group()

    def _forget_hub(self, hub: object, now: float) -> None:
        self.loans.disown(hub)
        for attempt in [attempt for attempt in self.connector.running if attempt.hub is hub]:
            self.connector.abandon(attempt, now)
        for state in [state for state in self.inventory.pinging if state.hub is hub]:
            self._end_ping(state, False, now)
        self.closer.forget_hub(hub)
        self.reporter.forget_hub(hub)

    def for_child(self) -> Coordinator[RawT]:
        """Return an empty one with the same settings, for a forked child."""
        options = self.options._replace(max_size=self.max_size)
        new = Coordinator(self.uri, self.origin, self.maker, options, self.totals, self.on_activity)
        new.closed = self.closed
        return new

    def inherit(self) -> None:
        """In a forked child: let go of everything, without a word to any server."""
        self.inherited = self.closed = True
        self.reporter.mute()
        for holder in (*self.inventory.open, *self.slots.due):
            if isinstance(holder, ConnectionState):
                sever(descriptor_of(holder.connection))
        states = self.inventory.clear(now := monotonic())
        self.closer.inherit()
        self.connector.inherit(now)
        self.dispatcher.inherit()
        # Until gevent has reset it, the event loop is still the parent's.
        hub = get_hub()
        hub.loop.run_callback(self.schedule.leave, hub)
        hub.loop.run_callback(len, states)  # which keeps them alive until then


def _note_change(pool: ref[Coordinator[Any]], reference: ref[ConnectionState[Any]]) -> None:
    """What ``Connection.changed`` calls, from any thread. It keeps nothing of the pool alive."""
    if (coordinator := pool()) and (state := reference()):
        post(state.hub, weakly(coordinator.inspect), reference)
