"""Borrowing and restoring, which run in the caller's own greenlet."""

import math
import sys
import traceback
from time import monotonic
from typing import Any

from gevent import get_hub, getcurrent

from greenpool.core import hooks, takeover
from greenpool.core.collector import collecting, has_cut_in
from greenpool.core.connection import descriptor_of
from greenpool.core.coordinator import Coordinator
from greenpool.core.descriptors import descriptors
from greenpool.core.errors import InvalidToken, PoolError, UncommittedWrites
from greenpool.core.options import check_seconds
from greenpool.core.state import ConnectionState, Reason
from greenpool.core.token import Loan, Token
from greenpool.core.waiters import Waiter
from greenpool.core.waiting import wait
from greenpool.locking import lock

#: Stands for the exception that the caller of ``restore`` is handling, if there is one.
IN_FLIGHT: Any = sentinel("IN_FLIGHT")
# Python does not optimize the call of a method of an imported name.
_holds_lock = lock._is_owned


class Lending[RawT]:
    """The half of a ``URIPool`` that runs in the borrower's own greenlet."""

    _coordinator: Coordinator[RawT]

    def borrow(
        self,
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
        waiter = None
        while True:
            pool = self._coordinator
            now = monotonic()
            with lock:
                if pool.schedule.awake_on is not hub:
                    pool.wake(hub, now)
                if avoid is not None and not pool.routing.can_avoid(avoid):
                    avoid = None
                loan = None if fresh or avoid else pool.inventory.take(hub, getcurrent(), now, None)
                if pool.inventory.retired:
                    pool.settle(now)
            if loan is None:
                waiter = waiter or Waiter(
                    getcurrent(), hub, now, pool.options, timeout, connect_timeout, deadline, fresh
                )
                waiter.avoid = avoid
                if (loan := wait(pool, waiter)) is None:
                    continue
            state: Any = loan.state
            connection = state.connection
            if (connection.ready and not state.moved) or _prepare(pool, loan, state):
                try:
                    if connection.is_open():
                        break
                    pool.undo_loan(loan, Reason.DEAD)
                except BaseException as error:
                    if not pool.undo_loan(loan, Reason.IS_OPEN_FAILED, error):
                        raise
        try:
            raw = connection.lend()
        except BaseException as error:
            if not pool.undo_loan(loan, Reason.LEND_FAILED, error):
                raise
            raise PoolError(f"{pool.reporter.label}: the connection's lend() failed") from error
        loan.in_hook = False
        pool.reporter.borrows += 1
        if pool.reports_loans:
            _report_borrow(pool, loan, state)
        return Token(self, state, raw, loan)

    def restore(self, token: Token[RawT] | None, error: BaseException | None = IN_FLIGHT) -> None:
        """End a loan. ``None`` and a token that was restored already are ignored. May yield.

        ``error`` is what cut the loan short, if anything did. The connection then decides whether
        it can be used again. By default, it is the exception that is in flight in a ``finally`` or
        ``except`` block.
        """
        if type(token) is not Token or token._pool is not self:
            if token is None:
                return
            raise not_ours(token)
        loan = token._loan
        if loan is None:
            return
        if error is IN_FLIGHT and (error := sys.exception()) is token._handling:
            error = None
        token._loan = token._handling = None
        # A cleared reference means that the collector is finalizing the token's owner, at some
        # arbitrary point in the program. The closer has been told of the loan already.
        watch = loan.watch
        if watch() is None:
            return
        pool = self._coordinator
        unusual = collecting or _holds_lock() or loan.holder is not getcurrent()
        if unusual and not takeover.take_over(pool, token, loan, error):
            return
        state = token._state
        began = loan.since
        loan.since = now = monotonic()
        loan.in_hook = True
        reason: Reason | None = Reason.INTERRUPTED
        try:
            if pool.reports_loans:
                _report_restore(pool, token, loan, now - began, error)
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
            with lock:
                if loan.state is None:  # it was written off, or the process has forked
                    must_close = False
                elif reason or state.reason or pool.contended or now >= state.expires_at:
                    must_close = pool.end_loan(loan, now - began, error, reason)
                else:
                    pool.inventory.release(state, loan, now, True)
                    must_close = False
            del loan  # or a traceback could keep it alive when its next token is dropped
            # Closing here, and not in the background, frees the slot even if this thread never
            # runs its hub again.
            if must_close:
                pool.closer.close(state)

    def discard(self, token: Token[RawT] | None) -> None:
        """End a loan and retire its connection. May yield."""
        if type(token) is Token and token._pool is self and token._loan is not None:
            if has_cut_in():
                return self.discard_soon(token)
            self._coordinator.discard(token._state)
        try:
            self.restore(token)
        except UncommittedWrites:  # losing them is what the caller asked for
            pass

    def discard_soon(self, token: Token[RawT]) -> None:
        """Have ``discard`` done in the background. Never yields, so a finalizer may call it."""
        loan, token._loan = token._loan, None
        if loan is not None:
            takeover.put_off(self._coordinator, token, loan, discard=True)

    def _connected(self, token: Token[Any], seconds: float, error: Exception | None) -> bool:
        """Take a borrower's word on a ``deferred`` connection."""
        pool = self._coordinator
        if error is None:
            token.connection.deferred = False
            pool.reporter.connected(token.state, seconds)
            descriptors.note_connect(pool.closer, descriptor_of(token.connection) or 0)
        elif descriptors.relieve(error, monotonic() - seconds):
            return True
        else:
            timed_out = isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError)
            text = pool.reporter.in_words(error)
            pool.reporter.connect_failed(text, seconds, timed_out=timed_out)
        return False


def _prepare[RawT](pool: Coordinator[RawT], loan: Loan, state: ConnectionState[RawT]) -> bool:
    """Run the hooks that few loans need. False: the loan was undone. May yield."""
    failed = Reason.MOVE_FAILED
    try:
        state.finish_move()
        failed = Reason.GET_READY_FAILED
        if state.connection.ready or state.connection.get_ready():
            return True
        pool.undo_loan(loan, Reason.DEAD)
    except BaseException as error:
        if not pool.undo_loan(loan, failed, error):
            raise
    return False


def _report_borrow[RawT](pool: Coordinator[RawT], loan: Loan, state: ConnectionState[RawT]) -> None:
    if pool.routing.balancer is not None:
        with lock:
            if pool.routing.begin_loan(loan.watch, state, pool.slots.free <= 0, loan.since):
                pool.settle(loan.since)
    if pool.options.listener is not None:
        pool.reporter.emit("borrowed", loan.since - loan.asked[0] if loan.asked else 0.0)
    if pool.options.hold_warning < math.inf:
        frames = traceback.walk_stack(sys._getframe(1))
        loan.stack = traceback.StackSummary.extract(frames, lookup_lines=False)[::-1]
        loan.warned = False


def _report_restore[RawT](
    pool: Coordinator[RawT],
    token: Token[RawT],
    loan: Loan,
    held: float,
    error: BaseException | None,
) -> None:
    if pool.options.listener is not None:
        pool.reporter.emit("restored", held)
    if pool.routing.balancer is not None:
        outcome = hooks.outcome(token._state.connection, token._raw, error)
        with lock:
            if pool.routing.end_loan(loan.watch, token._state, outcome, loan.since):
                pool.settle(loan.since)


def not_ours(token: object) -> Exception:
    if isinstance(token, Token):
        return InvalidToken(f"the token belongs to another pool, {token._pool!r}")
    return TypeError(f"expected the Token that borrow() returned, not a {type(token).__name__}")
