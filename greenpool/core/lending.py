"""The caller's side of a pool: borrowing, waiting and restoring."""

from __future__ import annotations

import math
import sys
import traceback
from copy import copy
from functools import partial
from time import monotonic
from typing import Any, Generic

from gevent import get_hub, getcurrent
from gevent.hub import Hub
from gevent.hub import Waiter as Wakeup

from greenpool.core import hooks
from greenpool.core.collector import collecting, has_cut_in
from greenpool.core.connection import RawT, descriptor_of
from greenpool.core.coordinator import Coordinator
from greenpool.core.descriptors import descriptors
from greenpool.core.errors import BorrowTimeout, InvalidToken, PoolError, UncommittedWrites
from greenpool.core.loans import Stray, current_error
from greenpool.core.options import check_seconds
from greenpool.core.orphans import orphans
from greenpool.core.state import ConnectionState, Reason
from greenpool.core.token import Loan, Token
from greenpool.core.waiters import Waiter
from greenpool.hubs import for_timer, has_ended, lock

# Looking up a member of an enum costs a tenth of a warm loan.
_IS_OPEN_FAILED, _LEND_FAILED = Reason.IS_OPEN_FAILED, Reason.LEND_FAILED
_INTERRUPTED = Reason.INTERRUPTED
# So does ``with lock``, or calling a method of a name that was imported.
_lock, _holds_lock = lock, lock._is_owned

#: A connection that only makes room for others serves those it was granted to. If it did not, two
#: threads could take its slot from each other for ever.
_SOUND = (None, Reason.OTHER_THREAD.value, Reason.FRESH_WANTED.value)


class Lending(Generic[RawT]):
    """The half of a ``URIPool`` that runs in the borrower's own greenlet."""

    _coordinator: Coordinator[RawT]
    #: Each loan must be reported, to a listener or for ``hold_warning``.
    _observed: bool

    def borrow(
        self,
        *,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        deadline: float | None = None,
        fresh: bool = False,
        avoid: str | None = None,
    ) -> Token[RawT]:
        """Borrow a connection. Yields only if none is ready.

        ``timeout`` bounds the whole call, and ``connect_timeout`` a connect made for it.
        ``deadline`` is the ``time.monotonic()`` at which the caller will give up, even during
        the loan. ``fresh`` insists on a new connection, for retrying after a stale one.
        ``avoid`` is a peer to keep away from, if the origin has another that works.
        """
        if timeout is not None and not (type(timeout) is float and timeout >= 0):
            check_seconds("timeout", timeout, zero=True)
        if deadline is not None and not (type(deadline) is float and deadline >= 0):
            check_seconds("deadline", deadline, zero=True)
        if connect_timeout is not None:
            check_seconds("connect_timeout", connect_timeout)
        hub = get_hub()
        now = monotonic()
        waiter = asked = None
        while True:
            pool = self._coordinator
            try:
                _lock.acquire()
                if pool.schedule.awake_on is not hub:
                    pool.wake(hub, now)
                if avoid is not None and not pool.routing.can_avoid(avoid):
                    avoid = None
                inventory = pool.inventory
                loan = None if fresh or avoid else inventory.take(hub, getcurrent(), now, None)
                if inventory.retired:
                    pool.settle(now)
            finally:
                try:
                    _lock.release()
                except RuntimeError:  # a signal cut short the wait for it
                    pass
            if loan is None:
                waiter = waiter or self._new_waiter(now, timeout, deadline, connect_timeout, fresh)
                waiter.avoid, asked = avoid, (waiter.since, waiter.deadline)
                if (loan := self._wait(pool, waiter)) is None:
                    now = monotonic()
                    continue
            state: Any = loan.state
            connection = state.connection
            if (connection.ready and not state.moved) or self._prepare(pool, loan, state):
                failed = _IS_OPEN_FAILED
                try:
                    if connection.is_open():
                        failed = _LEND_FAILED
                        raw = connection.lend()
                        break
                    self._abort(pool, loan, Reason.DEAD)
                except BaseException as error:
                    if not self._abort(pool, loan, failed, error):
                        raise
                    if failed is _LEND_FAILED:
                        label = pool.reporter.label
                        raise PoolError(f"{label}: the connection's lend() failed") from error
            now = monotonic()
        loan.in_hook = False
        pool.loans.count += 1
        if pool.routing.balancer is not None:
            with lock:
                if pool.routing.begin_loan(loan.watch, state, pool.slots.free <= 0, loan.since):
                    pool.settle(loan.since)
        if self._observed:
            self._observe(loan, loan.since - waiter.since if waiter else 0.0)
        token: Token[RawT] = Token()
        token._pool = self
        token._state = state
        token._raw = raw
        token._loan = loan
        token._handling = current_error()
        token._asked = asked
        return token

    def restore(self, token: Token[RawT] | None) -> None:
        """End a loan. ``None`` and a token that was restored already are ignored. May yield.

        In a ``finally`` or ``except`` block, the exception in flight is taken to have cut the
        loan short, and the connection decides whether it can be used again.
        """
        if token is None:
            return
        if type(token) is not Token or token._pool is not self:
            raise not_ours(token)
        error = current_error()
        self._end(token, None if error is token._handling else error)

    def discard(self, token: Token[RawT] | None) -> None:
        """End a loan and retire its connection. May yield."""
        if type(token) is Token and token._pool is self and token._loan is not None:
            if has_cut_in():
                return self.discard_soon(token)
            self._retire(token, Reason.DISCARDED)
        try:
            self.restore(token)
        except UncommittedWrites:  # losing them is what the caller asked for
            pass

    def discard_soon(self, token: Token[RawT]) -> None:
        """Have ``discard`` done in the background. Never yields, so a finalizer may call it."""
        loan, token._loan = token._loan, None
        if loan is not None:
            self._put_off(token, loan, None, discard=True)

    # Beginning a loan.

    def _new_waiter(
        self,
        now: float,
        timeout: float | None = None,
        deadline: float | None = None,
        connect_timeout: float | None = None,
        fresh: bool = False,
    ) -> Waiter:
        options = self._coordinator.options
        timeout = options.borrow_timeout if timeout is None else timeout
        deadline = math.inf if deadline is None else deadline
        connect_timeout = connect_timeout or options.connect_timeout
        return Waiter(getcurrent(), get_hub(), now, timeout, deadline, connect_timeout, fresh)

    def _wait(self, pool: Coordinator[RawT], waiter: Waiter) -> Loan | None:
        """Yield until a loan is made to the caller. ``None``: try again."""
        if orphans.pools:
            orphans.close()
        if waiter.ticket and monotonic() >= waiter.until:
            raise self._time_out(pool, waiter)
        try:
            with lock:
                now = monotonic()
                if pool.schedule.awake_on is not waiter.hub:
                    pool.wake(waiter.hub, now)
                waiter.wakeup = None
                if pool.queue.count >= pool.options.max_waiters and not waiter.ticket:
                    pool.refuse_if_full()
                pool.queue.join(waiter)
                pool.settle(now)
                if waiter.outcome is None:
                    waiter.wakeup = Wakeup(waiter.hub)
            if waiter.wakeup is not None:
                _sleep(waiter, waiter.until - now)
        except BaseException:
            with lock:
                if waiter.wakeup is not None:
                    pool.dispatcher.note_departure(waiter.since, waiter.deadline, monotonic())
                self._withdraw(pool, waiter)
            raise
        with lock:
            outcome = waiter.outcome
            if isinstance(outcome, Loan) and outcome.state and outcome.state.reason in _SOUND:
                del pool.loans.granted[outcome.watch]
                waiter.outcome, outcome.since = None, monotonic()
                return outcome
            self._withdraw(pool, waiter)
        if pool.inherited:
            waiter.ticket = 0  # it joins the child's queue as a newcomer
        elif not isinstance(outcome, Loan):  # or else it was retired while the caller was waking
            try:
                raise outcome or self._time_out(pool, waiter)
            finally:
                del outcome  # the traceback holds this frame
        return None

    def _withdraw(self, pool: Coordinator[RawT], waiter: Waiter) -> None:
        """Take a caller out of the queue, and pass on whatever it was granted."""
        outcome, waiter.outcome = waiter.outcome, None
        pool.queue.leave(waiter)
        if isinstance(outcome, Loan):
            pool.loans.granted.pop(outcome.watch, None)
            self._abort(pool, outcome, None)
        else:
            pool.settle(monotonic())

    def _time_out(self, pool: Coordinator[RawT], waiter: Waiter) -> BorrowTimeout:
        waited = monotonic() - waiter.since
        pool.reporter.emit("timed_out", waited)
        pool.loans.search(monotonic(), (), about_to_fail=True)
        label = pool.reporter.label
        return BorrowTimeout(f"{label}: no connection after {waited:.3f} s {pool.outlook()}")

    def _prepare(self, pool: Coordinator[RawT], loan: Loan, state: ConnectionState[RawT]) -> bool:
        """Run the hooks that few loans need. False: the loan was undone. May yield."""
        failed = Reason.MOVE_FAILED
        try:
            state.finish_move()
            failed = Reason.GET_READY_FAILED
            if state.connection.ready or state.connection.get_ready():
                return True
            self._abort(pool, loan, Reason.DEAD)
        except BaseException as error:
            if not self._abort(pool, loan, failed, error):
                raise
        return False

    def _abort(
        self,
        pool: Coordinator[RawT],
        loan: Loan,
        reason: Reason | None,
        error: BaseException | None = None,
    ) -> bool:
        """Undo a loan that did not begin. False: ``error`` is the caller's own, not a hook's."""
        hook_failed = isinstance(error, (Exception, hooks.HookTimeout))
        with lock:
            now = monotonic()
            if (state := loan.state) is not None:
                if error is not None and reason is not None and hook_failed:
                    pool.inventory.fail(state, reason, error, now)
                elif reason is not None:
                    pool.inventory.retire(state, Reason.INTERRUPTED if error else reason, now)
                pool.inventory.release(state, loan, now)
            pool.settle(now)
        return hook_failed

    def _observe(self, loan: Loan, waited: float) -> None:
        self._coordinator.reporter.emit("borrowed", waited)
        if self._coordinator.options.hold_warning < math.inf:
            frames = traceback.walk_stack(sys._getframe(1))
            loan.stack = traceback.StackSummary.extract(frames, lookup_lines=False)[::-1]
            loan.warned = False

    def _connected(self, token: Token[Any], seconds: float, error: Exception | None) -> bool:
        """Take a borrower's word on a ``deferred`` connection."""
        pool = self._coordinator
        if error is None:
            token.connection.deferred = False
            pool.reporter.connected(token.state, seconds)
            descriptors.note_connect(pool, descriptor_of(token.connection) or 0)
        elif descriptors.relieve(error, monotonic() - seconds):
            return True
        else:
            timed_out = isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError)
            text = pool.reporter.in_words(error)
            pool.reporter.connect_failed(text, seconds, timed_out=timed_out)
        return False

    # Ending a loan.

    def _end(self, token: Token[Any], error: BaseException | None, put_off: bool = False) -> None:
        """Reset the connection and release it. May yield, if ``reset`` or ``close`` does."""
        loan = token._loan
        if loan is None:
            return
        token._loan = token._handling = None
        # A cleared reference means that the collector is finalizing the token's owner, at some
        # arbitrary point in the program. The loan is among the strays already.
        if loan.watch() is None:
            return
        unusual = collecting or _holds_lock() or loan.holder is not getcurrent()
        if unusual and not self._take_over(token, loan, error, put_off):
            return
        pool, state = self._coordinator, token._state
        now = monotonic()
        began = loan.since
        if self._observed:
            pool.reporter.emit("restored", now - began)
        loan.in_hook = True
        loan.since = now
        reason: Reason | None = _INTERRUPTED
        try:
            if pool.routing.balancer is not None:
                outcome = hooks.outcome(state.connection, token._raw, error)
                with lock:
                    if pool.routing.end_loan(loan.watch, state, outcome, now):
                        pool.settle(now)
            if state.connection.reset(token._raw, error):
                reason = None
            elif error is None:
                reason = Reason.NOT_REUSABLE
        except UncommittedWrites:
            reason = None
            raise
        except (Exception, hooks.HookTimeout) as failure:
            pool.reporter.warn_of((reason := Reason.RESET_FAILED).value, failure)
        finally:
            try:
                _lock.acquire()
                if loan.state is None:  # it was written off, or the process has forked
                    must_close = False
                elif reason is None and state.reason is None and not pool.pressed:
                    pool.inventory.release(state, loan, now)
                    pool.inventory.spare_loans.append(loan)
                    must_close = state.reason is not None and pool.claim(state, now)
                else:
                    must_close = self._release(token, loan, now - began, error, reason)
                    pool.inventory.spare_loans.append(loan)
            finally:
                try:
                    _lock.release()
                except RuntimeError:
                    pass
            del loan  # or a traceback could keep it alive when its next token is dropped
            # Closing here, and not in the background, frees the slot even if this thread never
            # runs its hub again.
            if must_close:
                pool.close_claimed(state)

    def _release(
        self,
        token: Token[RawT],
        loan: Loan,
        held: float,
        error: BaseException | None,
        reason: Reason | None,
    ) -> bool:
        """Finish a loan that others may care about. True: the caller must close its connection."""
        pool, state, now = self._coordinator, token._state, monotonic()
        slow_close = (reason or state.reason) is not None and state.connection.slow_close
        timed_out = error is not None and (
            isinstance(error, TimeoutError) or not isinstance(error, Exception)
        )
        failed = slow_close or (error is not None and reason is not None)
        pool.dispatcher.note_loan_ended(held, timed_out, failed, token._asked, now)
        if reason is not None:
            pool.inventory.retire(state, reason, now)
        pool.inventory.release(state, loan, now)
        if pool.slots.free < 0:
            pool.dispatcher.shrink(now)
        must_close = state.reason is not None and not slow_close and pool.claim(state, now)
        pool.settle(now)
        return must_close

    def _take_over(
        self, token: Token[RawT], loan: Loan, error: BaseException | None, put_off: bool
    ) -> bool:
        """Make this greenlet the holder of the loan. False: it is ended in some other way."""
        pool, state, current = self._coordinator, token._state, getcurrent()
        thread_is_gone = current is state.hub.parent and has_ended(state.hub)
        if not put_off and (has_cut_in() or isinstance(current, Hub) or thread_is_gone):
            self._put_off(token, loan, error)  # none of those may yield
            return False
        with lock:
            if loan.state is None:  # it was inherited or written off
                return False
            pool.join_thread()
            loan.holder = current
            if state.hub is get_hub():
                return True
            if state.connection.movable and state.borrowers == 1:
                pool.inventory.assign(state, get_hub())
                try:
                    state.finish_move()
                    return True
                except Exception as failure:
                    pool.inventory.fail(state, Reason.MOVE_FAILED, failure, monotonic())
            # Its reset could run only on a hub that may never run again, and closing does as well.
            pool.reporter.emit("restored", monotonic() - loan.since)
            loan.in_hook = True
            must_close = self._release(token, loan, 0.0, None, Reason.RESTORED_ELSEWHERE)
        if must_close:
            pool.close_claimed(state)
        return False

    def _put_off(
        self, token: Token[RawT], loan: Loan, error: BaseException | None, discard: bool = False
    ) -> None:
        loan.holder = None
        twin = copy(token)  # the caller's own stays restored
        twin._loan = loan
        self._coordinator.put_off(Stray(loan.watch, partial(self._end_later, twin, error, discard)))

    def _end_later(self, token: Token[RawT], error: BaseException | None, discard: bool) -> None:
        if discard:
            self._retire(token, Reason.DISCARDED)
        try:
            self._end(token, error, put_off=True)
        except UncommittedWrites as lost:
            if not discard:
                self._coordinator.reporter.warn_of("a loan ended with nobody to tell", lost)

    def _retire(self, token: Token[RawT], reason: Reason) -> None:
        pool = self._coordinator
        with lock:
            if token._state in pool.inventory.open:
                pool.inventory.retire(token._state, reason, monotonic())


def _sleep(waiter: Waiter, seconds: float) -> None:
    # Even an endless wait has a timer, or the hub would see nothing to wait for.
    timer = waiter.hub.loop.timer(for_timer(seconds))
    try:
        timer.start(waiter.wakeup.switch, None, update=True)
        waiter.wakeup.get()
    finally:
        timer.close()


def not_ours(token: object) -> Exception:
    if isinstance(token, Token):
        return InvalidToken(f"the token belongs to another pool, {token._pool!r}")
    return TypeError(f"expected the Token that borrow() returned, not a {type(token).__name__}")
