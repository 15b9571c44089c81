"""A borrow that finds nothing ready: the caller's wait in the queue, and how that ends."""

from time import monotonic
from typing import Any

from gevent.hub import Waiter as Wakeup

from greenpool.core.collected import collected
from greenpool.core.coordinator import Coordinator
from greenpool.core.errors import BorrowTimeout, PoolFull
from greenpool.core.token import Loan
from greenpool.core.waiters import Waiter
from greenpool.hubs import for_timer
from greenpool.locking import lock


def wait(pool: Coordinator[Any], waiter: Waiter) -> Loan | None:
    """Yield until a loan is made to the caller. ``None``: try again."""
    if collected.pools:
        collected.close()
    if waiter.ticket and monotonic() >= waiter.until:
        raise _time_out(pool, waiter)
    timer = None
    try:
        with lock:
            now = monotonic()
            if pool.schedule.awake_on is not waiter.hub:
                pool.wake(waiter.hub, now)
            if pool.queue.count >= pool.options.max_waiters and not waiter.ticket:
                _refuse_if_full(pool)
            waiter.wakeup = None
            pool.queue.join(waiter)
            pool.settle(now)
            if waiter.outcome is None:
                waiter.wakeup = Wakeup(waiter.hub)
        if waiter.wakeup is not None:
            # Even an endless wait has a timer, or the hub would see nothing to wait for.
            timer = waiter.hub.loop.timer(for_timer(waiter.until - now))
            timer.start(waiter.wakeup.switch, None, update=True)
            waiter.wakeup.get()
    except BaseException:
        with lock:
            if timer is not None:
                pool.dispatcher.note_departure(waiter.since, waiter.deadline, monotonic())
            _withdraw(pool, waiter)
        raise
    finally:
        if timer is not None:
            timer.close()
    with lock:
        if (loan := pool.dispatcher.collect(waiter, monotonic())) is not None:
            return loan
        outcome = waiter.outcome
        _withdraw(pool, waiter)
    if pool.inherited:
        waiter.ticket = 0  # it joins the child's queue as a newcomer
    elif not isinstance(outcome, Loan):  # or else it was retired while the caller was waking
        try:
            raise outcome or _time_out(pool, waiter)
        finally:
            del outcome  # the traceback holds this frame
    return None


def _refuse_if_full(pool: Coordinator[Any]) -> None:
    """Raise at ``max_waiters``. Those who can be served without any loan ending don't count."""
    policy, slots, limit = pool.connector.policy, pool.slots, pool.options.max_waiters
    spare = max(slots.free, 0) + len(policy.attempts) + len(slots.due)
    spare += len(pool.inventory.idle) + len(pool.inventory.retired)
    if pool.queue.count - (spare and spare * policy.capacity) >= limit:
        pool.reporter.emit("rejected", 0.0)
        raise PoolFull(f"{pool.reporter.label}: full, with max_waiters={limit} {pool.summary()}")


def _withdraw(pool: Coordinator[Any], waiter: Waiter) -> None:
    """Take a caller out of the queue, and pass on whatever it was granted."""
    pool.dispatcher.withdraw(waiter, now := monotonic())
    pool.settle(now)


def _time_out(pool: Coordinator[Any], waiter: Waiter) -> BorrowTimeout:
    waited = monotonic() - waiter.since
    pool.reporter.emit("timed_out", waited)
    pool.loans.search(monotonic(), (), about_to_fail=True)
    label = pool.reporter.label
    return BorrowTimeout(f"{label}: no connection after {waited:.3f} s {pool.summary()}")
