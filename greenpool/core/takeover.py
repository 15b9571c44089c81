"""Loans that are ended by someone else than their borrower, or where nothing may yield."""

from copy import copy
from functools import partial
from time import monotonic
from typing import Any

from gevent import get_hub, getcurrent
from gevent.hub import Hub

from greenpool.core.collector import has_cut_in
from greenpool.core.coordinator import Coordinator
from greenpool.core.errors import UncommittedWrites
from greenpool.core.state import Reason
from greenpool.core.token import Loan, Token
from greenpool.hubs import has_ended
from greenpool.locking import lock


def take_over(
    pool: Coordinator[Any], token: Token[Any], loan: Loan, error: BaseException | None
) -> bool:
    """Make this greenlet the holder of the loan. False: it is ended in some other way."""
    state, current = token._state, getcurrent()
    thread_is_gone = current is state.hub.parent and has_ended(state.hub)
    cannot_yield = has_cut_in() or isinstance(current, Hub) or thread_is_gone
    if cannot_yield and loan.holder is not None:  # one with no holder has been put off already
        put_off(pool, token, loan, error)
        return False
    with lock:
        if loan.state is None:  # it was inherited or written off
            return False
        pool.join_thread()
        loan.holder = current
        if state.hub is get_hub():
            return True
        now = monotonic()
        if state.connection.movable and state.borrowers == 1:
            pool.inventory.assign(state, get_hub())
            try:
                state.finish_move()
                return True
            except Exception as failure:
                pool.inventory.fail(state, Reason.MOVE_FAILED, failure, now)
        # Its reset could run only on a hub that may never run again, and closing does as well.
        pool.reporter.emit("restored", now - loan.since)
        must_close = pool.end_loan(loan, 0.0, None, Reason.RESTORED_ELSEWHERE)
    if must_close:
        pool.closer.close(state)
    return False


def put_off(
    pool: Coordinator[Any],
    token: Token[Any],
    loan: Loan,
    error: BaseException | None = None,
    discard: bool = False,
) -> None:
    """Have the loan ended in the background. Never yields, and changes nothing of the pool."""
    loan.holder = None
    twin = copy(token)  # the caller's own stays restored
    twin._loan = loan
    pool.closer.put_off(loan.watch, partial(_end, pool, twin, error, discard))


def _end(
    pool: Coordinator[Any], token: Token[Any], error: BaseException | None, discard: bool
) -> None:
    if discard:
        pool.discard(token._state)
    try:
        token._pool.restore(token, error)
    except UncommittedWrites as lost:
        if not discard:
            pool.reporter.warn_of("a loan ended with nobody to tell", lost)
