"""The one object that knows all the parts of a pool, and decides what happens next."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from time import monotonic
from typing import Any, Generic
from weakref import ref

import gevent
from gevent import get_hub

from greenpool.balancing.endpoint import EndpointHealth
from greenpool.balancing.routing import Routing, current_route
from greenpool.core import describe, hooks, upkeep
from greenpool.core.connect_policy import Attempt, ConnectPolicy
from greenpool.core.connection import Connection, ConnectionMaker, RawT, descriptor_of
from greenpool.core.connects import Connect, Connects
from greenpool.core.descriptors import descriptors
from greenpool.core.errors import ConnectError, ConnectTimeout, PoolClosed, PoolError
from greenpool.core.hubs import call_soon, has_ended, lock, log_soon, post, spawn, weakly
from greenpool.core.inventory import Inventory
from greenpool.core.loans import SUSPICIOUS_WAIT, Loans, Stray
from greenpool.core.options import Options
from greenpool.core.reporter import Reporter, connect_log
from greenpool.core.schedule import Schedule
from greenpool.core.slots import Slots
from greenpool.core.state import ConnectionState, Reason
from greenpool.core.stats import Figures, Stats, add_up
from greenpool.core.threads import ThreadEnded, thread_of
from greenpool.core.token import Loan
from greenpool.core.waiters import Waiter, WaitQueue
from greenpool.forking import sever

#: Dead connections are skipped in silence, unless this many connects in a row gave nothing.
DEAD_ARRIVALS = 5
#: How far a waiter may be overtaken, before a connection that cannot move is reopened for it.
MAX_OVERTAKING = 0.1
#: A hub that is this late with a timeout of its own has stopped running.
STOPPED = 0.5


class Coordinator(Generic[RawT]):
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
        self.options = options
        self.totals = totals
        #: Tells the pool's group that it has woken, gone dormant, been resized or closed.
        self.on_activity = on_activity
        self.closed = False
        #: This is a child's copy of its parent's pool, and must do nothing more.
        self.inherited = False
        #: Someone is waiting, or the pool is over its cap, so the end of a loan is an event.
        self.pressed = False
        #: Callers of ``warm`` who are waiting. What each is granted will be a spare after all.
        self.warmers = 0
        self.reporter = Reporter(uri, origin, options, self, totals)
        self.routing: Routing[ConnectionState[RawT]] = Routing(
            self.reporter, options.load_test, weakly(self._tick)
        )
        self.inventory: Inventory[RawT] = Inventory(options, self.routing, self.reporter.warn_of)
        self.loans: Loans[RawT] = Loans(weakly(self._note_drop))
        self.queue = WaitQueue(strict=options.load_test)
        self.slots = Slots(options.max_size)
        self.policy = ConnectPolicy(options.connect_timeout, getattr(maker, "multiplexed", False))
        self.connects = Connects()
        self.schedule = Schedule(options, weakly(self._tick), weakly(self._stir))
        self._loan_ended_at = -math.inf
        #: For each hub, how many greenlets have been asked to ``_tidy`` there and have yet to run.
        self._tidiers: dict[object, int] = {}

    # What it says about itself.

    @property
    def max_size(self) -> float:
        return self.slots.size

    def figures(self) -> Figures:
        """Return the figures that are not in the counters."""
        inventory = self.inventory
        return {
            "size": len(inventory.open),
            "idle": len(inventory.idle) + len(inventory.pinging),
            "borrowed": len(self.loans.out) - len(self.loans.granted),
            "waiting": self.queue.count,
            "connecting": len(self.policy.attempts),
            "borrows": self.loans.count,
        }

    def stats(self) -> Stats:
        with lock:
            return add_up(self.reporter.counters, self.figures())

    def endpoints(self) -> list[EndpointHealth]:
        return self.routing.health()

    def outlook(self) -> str:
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
                    self.policy.attempts, self.queue, len(self.connects.leak_set)
                ),
                *describe.likely_causes(None, self.reporter.last_connect_error),
            ]
        return "\n  ".join(lines)

    # Deciding what happens next.

    def settle(self, now: float) -> None:
        """Serve whoever can be served, start the connects that are needed, and close the rest."""
        inventory, slots = self.inventory, self.slots
        if self.inherited:
            return
        for state, reason in self.routing.take_decisions():
            inventory.retire(state, Reason(reason), now)
        if slots.free < 0:
            self.shrink(now)
        self._serve(now)
        may_need_more = self.queue.count or self.options.min_idle or self.routing.wants_connect
        if slots.free > 0 and not self.closed and may_need_more:
            self._start_connects(now)
        if inventory.retired or self.loans.strays:
            self._call_tidiers()
        self.pressed = self.queue.count > 0 or slots.free < 0

    def shrink(self, now: float) -> None:
        if self.slots.free < 0:
            upkeep.shrink(self.inventory, self.slots.size - len(self.policy.attempts), now)

    def note_loan_ended(self, held: float, cut_short: bool, now: float) -> None:
        self._loan_ended_at = now
        if self.queue.forecast is not None:
            self.queue.forecast.note_loan(held, cut_short)

    def note_departure(self, since: float, deadline: float, now: float) -> None:
        """Learn from a caller who gave up, unless that was at the deadline that it gave."""
        if self.queue.forecast is not None and now < deadline - 0.002:
            self.queue.forecast.note_departure(now - since, now)

    def prospects(self) -> float:
        """Return how many waiters can be served without any loan ending."""
        spare = max(self.slots.free, 0) + len(self.policy.attempts) + len(self.slots.due)
        spare += len(self.inventory.idle) + len(self.inventory.retired)
        return spare and spare * self.policy.capacity

    def _serve(self, now: float) -> None:
        queue, inventory = self.queue, self.inventory
        while queue.count and (inventory.idle or inventory.sharing):
            if self._grant(queue.choose(now, self._report_passed_over), now):
                continue
            # It wants a new connection, or is on a thread that these cannot move to.
            other = queue.first_to_accept(list(inventory.available()), now)
            if not self._make_room(other, now):
                if other is None:
                    return
                self._grant(other, now)

    def _grant(self, waiter: Waiter, now: float) -> bool:
        wanted = partial(waiter.accepts, now=now) if waiter.is_particular else None
        state = self.inventory.take(waiter.hub, now, wanted)
        if state is not None:
            loan = self.loans.begin(state, waiter.greenlet, now)
            self.loans.granted.add(loan.watch)
            self._answer(waiter, loan)
        return state is not None

    def _answer(self, waiter: Waiter, outcome: Loan | PoolError | None) -> None:
        self.queue.leave(waiter)
        waiter.outcome = outcome
        if waiter.wakeup is not None:
            call_soon(waiter.hub, waiter.wakeup.switch, None)

    def _make_room(self, rival: Waiter | None, now: float) -> bool:
        """Retire a connection for a waiter who needs its slot, unless ``rival`` should have it."""
        needy, inventory = self.queue.next_to_connect, self.inventory
        if needy is None or self.slots.free > 0 or self.slots.due or inventory.retired:
            return False
        for state in (*inventory.idle, *inventory.sharing):
            if not needy.accepts(state, now):
                at_once = not state.borrowers and (rival is None or needy.fresh)
                if (rival.since if rival else now) - needy.since < MAX_OVERTAKING * (not at_once):
                    return False
                reason = Reason.FRESH_WANTED if state.can_serve(needy.hub) else Reason.OTHER_THREAD
                inventory.retire(state, reason, now)
                return True
        return False

    def _report_passed_over(self, waiter: Waiter) -> None:
        self.reporter.emit("passed_over", monotonic() - waiter.since)

    # Connecting.

    def _start_connects(self, now: float) -> None:
        queue, policy = self.queue, self.policy
        while self.slots.free > 0:
            policy.pause_after(self.inventory.wasted_at)
            to_balance = self.routing.next_connect(queue.count, now)
            when = policy.next_connect(now, queue, self._spares_wanted(), to_balance)
            # A waiter's hub is running, and no other is sure to be.
            waiter = queue.next_to_connect or (queue.oldest if queue.count else None)
            hub = waiter.hub if waiter else get_hub()
            if when > now:
                if when < math.inf:
                    self.schedule.tick_by(hub, when, now)
                return
            limit = waiter.connect_timeout if waiter else self.options.connect_timeout
            route = self.routing.begin_connect(waiter.avoid if waiter else None, now)
            attempt = Attempt(hub, now, limit, waiter, queue.last_ticket, route)
            self.slots.take(attempt)
            policy.begin(attempt)
            if getattr(self.maker, "deferred", False):
                self._try_to_connect(attempt)
                now = monotonic()
                continue
            if waiter is not None:
                queue.connect_began(waiter, now)
            connect = Connect(attempt, self.options.connect_grace, self._connect, self._time_out)
            self.connects.start(connect)
        self._serve(now)  # with no slot left, a waiter may need one made free

    def _spares_wanted(self) -> int:
        if not self.options.min_idle or get_hub() not in self.schedule.alarms:
            return 0
        ready = len(self.inventory.idle) + len(self.inventory.pinging) + self.warmers
        return max(self.options.min_idle - ready, 0)

    def _connect(self, attempt: Attempt) -> None:
        """The body of a connect's greenlet. Yields."""
        try:
            if not self.inherited:
                attempt.ticket = self.queue.last_ticket
                current_route.set(attempt.route)
                self._try_to_connect(attempt)
        finally:
            with lock:
                self.connects.forget(attempt)
                self.settle(monotonic())

    def _try_to_connect(self, attempt: Attempt) -> None:
        connection = None
        try:
            connection = hooks.make_connection(self.maker, self.uri)
            capacity = hooks.first_capacity(connection)
        except (KeyboardInterrupt, SystemExit, ThreadEnded):
            with lock:  # these say nothing about the server
                self._cancel(attempt, monotonic())
            raise
        except BaseException as error:
            if connection is not None:
                self._close_unpooled(connection, "unusable on arrival")
            with lock:
                self._fail(attempt, error, monotonic())
        else:
            with lock:
                if attempt in self.policy.attempts:
                    self._adopt(attempt, connection, capacity, monotonic())
                elif not self.inherited:
                    spawn(self._do, self._close_late, connection, attempt)

    def _adopt(
        self, attempt: Attempt, connection: Connection[RawT], capacity: int, now: float
    ) -> None:
        state = ConnectionState(connection, attempt.hub, now, self.options.max_lifetime)
        connection._on_change = partial(weakly(self._note_change), ref(state))
        self.slots.transfer(attempt, state)
        self._end_attempt(attempt)
        self.policy.note_success(capacity)
        self.inventory.add(state)
        self.routing.note_connection(attempt.route, state, state.peer, now)
        if not connection.deferred:
            self.note_connected(state, now - attempt.started, descriptor_of(connection))
        if attempt.unwanted is not None:
            self.inventory.retire(state, attempt.unwanted, now)
        self.shrink(now)
        self._serve(now)

    def note_connected(self, state: Any, seconds: float, descriptor: int | None) -> None:
        self.reporter.emit("connected", seconds, peer=state.peer)
        log_soon(connect_log, logging.DEBUG, "%s: connected: %r", self.reporter.label, state)
        descriptors.note_connect(self, descriptor)

    def _time_out(self, attempt: Attempt) -> None:
        with lock:
            if attempt in self.policy.attempts:
                self.connects.mark_late(attempt, self.slots.size)
                self._fail(attempt, None, monotonic())
                self.settle(monotonic())

    def _fail(self, attempt: Attempt, error: BaseException | None, now: float) -> None:
        """Count a connect as failed. Without an ``error``, it timed out."""
        policy, reporter = self.policy, self.reporter
        if attempt not in policy.attempts:
            return
        self._end_attempt(attempt)
        timed_out = error is None
        text = f"timed out after {attempt.limit:g} s" if error is None else reporter.in_words(error)
        peer = attempt.route.address
        text += f" (at {peer})" if peer else ""
        reporter.connect_failed(text, now - attempt.started, timed_out, peer)
        if self.routing.note_failure(attempt.route, now):
            return  # another endpoint is tried at once
        level = logging.DEBUG if policy.failures else logging.WARNING
        log_soon(connect_log, level, "%s: could not connect: %s", reporter.label, text)
        policy.note_failure(attempt, now, timed_out)
        hushed = isinstance(error, hooks.DeadOnArrival) and policy.failures < DEAD_ARRIVALS
        if policy.is_last_of_its_wave(attempt) and not hushed:
            self._report_failure(attempt, error, now)

    def _report_failure(self, attempt: Attempt, error: BaseException | None, now: float) -> None:
        """Fail those who were waiting for this connect, and whom no loan's end will serve soon."""
        live = [s for s in self.inventory.open if not s.expired and hooks.has_room(s, 0)]
        kind, outlook = ConnectTimeout if error is None else ConnectError, self.outlook()
        for waiter in list(takewhile(lambda waiter: waiter.ticket <= attempt.ticket, self.queue)):
            if error is None and waiter.connect_timeout > attempt.limit:
                continue
            quiet_for = now - max(waiter.since, self._loan_ended_at)
            if self.policy.can_wait_on(quiet_for) and any(map(waiter.could_use, live)):
                # Its impatience must not cut short the connects of those behind it.
                waiter.connect_timeout = max(waiter.connect_timeout, self.options.connect_timeout)
                continue
            waited = f"{now - waiter.since:.3f} s"
            failure = kind(f"{self.reporter.label}: could not connect after {waited} {outlook}")
            failure.__cause__ = error
            self._answer(waiter, failure)

    def _cancel(self, attempt: Attempt, now: float) -> None:
        if attempt in self.policy.attempts:
            self._end_attempt(attempt)
            self.policy.pause_after(now)

    def _end_attempt(self, attempt: Attempt) -> None:
        self.policy.end(attempt)
        self.routing.end_connect(attempt.route)
        self.slots.release(attempt)
        if attempt.waiter is not None:
            self.queue.connect_ended(attempt.waiter)

    def _close_late(self, connection: Connection[RawT], attempt: Attempt) -> None:
        try:
            self._close_unpooled(connection, "late")
        finally:
            self.reporter.emit("late_closed", monotonic() - attempt.started)

    # Closing connections, and ending the loans that their holders could not end.

    def claim(self, state: ConnectionState[RawT], now: float, to_close: bool = True) -> bool:
        """Take a retired connection, to pass to ``close_claimed``. False: it is not to be had."""
        if not self.inventory.remove(state):
            return False
        state.connection._on_change = None
        if self.schedule.watchers:
            self.schedule.stay_awake(now)
        self.inventory.assign(state, get_hub())
        self.slots.expect_by(state, now + self.options.connect_timeout)
        if not state.connection.deferred:
            self.reporter.emit("retired", now - state.created_at, state.reason, state.peer)
            self.reporter.count("closed", to_close)
        return True

    def close_claimed(self, state: ConnectionState[RawT]) -> None:
        """Close it, and only then free its slot. May yield."""
        try:
            self._close_unpooled(state.connection, state.reason)
        finally:
            with lock:
                self.slots.release(state)
                self.settle(monotonic())

    def tidy_one(self) -> bool:
        """End one stray loan, or close one retired connection. False: there is none. May yield."""
        with lock:
            now = monotonic()
            stray = self.loans.strays.pop(0) if self.loans.strays else None
            state = None if stray else next(reversed(self.inventory.retired), None)
            if state is not None:
                self.claim(state, now)
            elif stray is not None and stray.end is None:
                self._reclaim(stray.watch, now)
        if state is not None:
            self.close_claimed(state)
        elif stray is not None and stray.end is not None:
            stray.end()
        return bool(state or stray)

    def put_off(self, stray: Stray) -> None:
        """Take a loan that cannot be ended here. A finalizer may call it, so it only takes note."""
        self.loans.strays.append(stray)
        with lock:
            for hub in list(self.queue.hubs)[:1] or list(self.schedule.alarms):
                post(hub, weakly(self._tick))

    def _note_drop(self, watch: ref[Loan]) -> None:
        if watch in self.loans.out:
            self.put_off(Stray(watch))

    def _reclaim(self, watch: ref[Loan], now: float) -> None:
        """Free a dropped token's slot, but close nothing: its raw object may still be in use."""
        if (state := self.loans.write_off(watch)) is None:
            return
        self.reporter.emit("reclaimed", 0.0)
        self.reporter.warn("a token was dropped without being restored; its slot was reclaimed")
        if not state.multiplexed:
            self.inventory.retire(state, Reason.TOKEN_DROPPED, now)
        self.inventory.release(state, now)
        if not state.multiplexed and self.claim(state, now, to_close=False):
            self.slots.release(state)
        self.settle(now)

    def _call_tidiers(self) -> None:
        """Each piece of work gets a greenlet, but goes to whichever runs first on any thread."""
        hub = self.queue.oldest.hub if self.queue.count else get_hub()
        work = len(self.inventory.retired) + len(self.loans.strays)
        for _ in range(work - self._tidiers.get(hub, 0)):
            self._tidiers[hub] = self._tidiers.get(hub, 0) + 1
            spawn(self._tidy) if hub is get_hub() else post(hub, spawn, self._tidy)

    def _tidy(self) -> None:
        with lock:
            if (left := self._tidiers.pop(get_hub(), 0) - 1) > 0:
                self._tidiers[get_hub()] = left
        self._do(self.tidy_one)

    def _do(self, chore: Callable[..., object], *args: object) -> None:
        try:
            chore(*args)
        except gevent.Timeout as error:  # with no caller here, it can only be a hook's own
            self.reporter.warn_of("a hook timed out", error)

    def _close_unpooled(self, connection: Connection[RawT], reason: str | None) -> None:
        if not self.inherited:
            hooks.close(connection, reason, self.options.connect_timeout, self.reporter)

    def idle_to_spare(self, urgent: bool) -> Iterable[ConnectionState[RawT]]:
        idle = self.inventory.idle
        if self.options.load_test and not urgent:
            return ()
        return idle[: max(len(idle) - self.options.min_idle, 0)]

    def give_up(self, state: ConnectionState[RawT]) -> None:
        self.inventory.retire(state, Reason.DESCRIPTORS_SHORT, monotonic())
        self._call_tidiers()

    # Background care.

    def wake(self, hub: Any, now: float) -> None:
        """Get ready for a borrow on ``hub``, or raise."""
        if self.closed:
            raise PoolClosed(f"{self.reporter.label}: the pool is closed")
        schedule = self.schedule
        was_dormant = schedule.awake_on is None
        if hub not in schedule.alarms:
            for other in list(filter(has_ended, schedule.alarms)):
                self.leave_hub(other, for_good=True)
            if thread := thread_of(hub):
                thread.users.add(self)
        schedule.wake(hub, now)
        if was_dormant:
            self._tell_group()

    def review(self) -> None:
        """Make a round now."""
        with lock:
            ended = self._make_round(monotonic())
            self.schedule.tick_elsewhere()
            self._tell_group()
        del ended

    def search_for_dropped_tokens(self, about_to_fail: bool) -> None:
        with lock:
            waiting = {id(waiter.greenlet) for waiter in self.queue}
        self.loans.search(monotonic(), waiting, about_to_fail)

    def _tick(self) -> None:
        schedule, queue = self.schedule, self.queue
        with lock:
            now = monotonic()
            if now < schedule.next_round:
                self.settle(now)
                schedule.tick_by(get_hub(), schedule.next_round, now)
                return
            # Only a timer can look, because then this thread is not halfway through anything.
            self.inventory.repair(self.loans.out.values(), now)
            ended = self._make_round(now)
            waited = queue.count and now - queue.oldest.since >= SUSPICIOUS_WAIT
            about_to_fail = bool(waited) and queue.oldest.until - now < 2 * schedule.period
        del ended
        if waited:
            self.search_for_dropped_tokens(about_to_fail)

    def _stir(self) -> None:
        with lock:
            self.schedule.stay_awake(monotonic())

    def _make_round(self, now: float) -> list[object]:
        """Return what the caller must keep until it has let go of the lock."""
        inventory, hub = self.inventory, get_hub()
        if self.inherited:
            return []
        self.schedule.begin_round()
        self.reporter.count("borrows", borrows := self.loans.take_count())
        ended = self.loans.review(now, self.options, self.reporter)
        if self.queue.count and now - self.queue.oldest.since >= SUSPICIOUS_WAIT:
            self.loans.drop_those_of_failed_holders()
        self._take_back_slots(hub, now)
        if borrows and not self.closed:
            self.routing.review(self.slots.free <= 0, now)
        due = math.inf
        if hub in self.schedule.alarms:
            for state in list(inventory.open):
                upkeep.inspect(inventory, state, hub, now)
            to_ping, due = upkeep.tend_idle(inventory, self.options, hub, now)
            for state in to_ping:
                inventory.begin_ping(state)
                self.slots.expect_by(state, now + self.options.connect_timeout)
                spawn(self._ping, state)
        self.settle(now)
        unsettled = len(inventory.open) > len(inventory.idle) or self.slots.due
        if borrows or self.queue.count or self.connects.running or unsettled:
            self.schedule.stay_awake(now)
        elif hub in self.schedule.alarms:
            self.schedule.go_dormant([state.connection for state in inventory.idle], due, now)
            self._tell_group()
        else:
            self.schedule.stay_awake(now - self.schedule.period)  # one of its own hubs must look
        return ended

    def _take_back_slots(self, hub: object, now: float) -> None:
        """Enforce the timeouts of other hubs that have stopped running."""
        self.slots.release_overdue(now - STOPPED, hub)
        for attempt in list(self.policy.attempts):
            if attempt.hub is not hub and now > attempt.started + attempt.limit + STOPPED:
                self._time_out(attempt)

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

    def _note_change(self, reference: ref[ConnectionState[RawT]]) -> None:
        """What ``Connection.changed`` calls, from any thread."""
        if (state := reference()) is not None:
            post(state.hub, weakly(self._inspect), reference)

    def _inspect(self, reference: ref[ConnectionState[RawT]]) -> None:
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
            for attempt in self.policy.attempts:
                attempt.unwanted = reason
            self.inventory.retire_all(reason, monotonic())
            for waiter in list(self.queue) if self.closed else ():
                self._answer(waiter, PoolClosed(f"{self.reporter.label}: the pool was closed"))
        self.review()

    def resize(self, options: Options) -> None:
        with lock:
            self.options = options
            self.slots.resize(options.max_size)
        self.review()

    def close(self, reason: Reason) -> None:
        with lock:
            self.closed = True
            self.schedule.awake_on = None
        self.retire_all(reason)

    def leave_hub(self, hub: Any, *, for_good: bool) -> None:
        """Wind up what needs the hub of a thread that is ending, or has ended."""
        inventory = self.inventory
        with lock:
            now = monotonic()
            self.schedule.leave(hub)
            waiters = [waiter for waiter in self.queue if waiter.hub is hub]
            if not for_good and hub is get_hub() and (thread := thread_of(hub)):
                for greenlet in {*(w.greenlet for w in waiters), *self.loans.holders_on(hub)}:
                    if greenlet is not gevent.getcurrent():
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
        for attempt in [attempt for attempt in self.connects.running if attempt.hub is hub]:
            self.connects.forget(attempt)
            self._cancel(attempt, now)
        for state in [state for state in self.inventory.pinging if state.hub is hub]:
            self._end_ping(state, False, now)
        self._tidiers.pop(hub, None)
        self.reporter.forget_hub(hub)

    def inherit(self) -> None:
        """In a forked child: let go of everything, without a word to any server."""
        self.inherited = self.closed = True
        self.reporter.mute()
        for holder in (*self.inventory.open, *self.slots.due):
            if isinstance(holder, ConnectionState):
                sever(descriptor_of(holder.connection))
        self.inventory.retire_all(Reason.INHERITED, monotonic())
        self.loans.disown()
        for waiter in list(self.queue):
            self._answer(waiter, None)  # it starts again, in the child's own pool
        for attempt in list(self.connects.running):
            self.connects.kill(attempt)
            self._cancel(attempt, 0.0)
        # Until gevent has reset it, the event loop is still the parent's.
        hub = get_hub()
        hub.loop.run_callback(self.schedule.leave, hub)
        hub.loop.run_callback(list, self.inventory.open)  # which keeps them alive until then
        self.inventory = Inventory(self.options, self.routing, self.reporter.warn_of)
        self.loans = Loans(weakly(self._note_drop))
        self.slots = Slots(self.slots.size)
