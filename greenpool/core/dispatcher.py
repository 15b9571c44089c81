"""Matches waiters with the connections that have room. Every method needs the lock."""

import math
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from weakref import ref

from greenpool.core.errors import PoolError
from greenpool.core.hooks import has_room
from greenpool.core.inventory import Inventory
from greenpool.core.reporter import Reporter
from greenpool.core.slots import Slots
from greenpool.core.state import ConnectionState, Reason
from greenpool.core.token import Loan
from greenpool.core.waiters import Waiter, WaitQueue
from greenpool.hubs import call_soon

#: How far a waiter may be overtaken, before a connection that cannot move is reopened for it.
MAX_OVERTAKING = 0.1
#: So many loans in a row must fail, before an ordinary error is taken for a caller's deadline.
TELLING_FAILURES = 5
#: A connection that only makes room for others serves those it was granted to. If it did not, two
#: threads could take its slot from each other for ever.
_SOUND = (None, Reason.OTHER_THREAD.value, Reason.FRESH_WANTED.value)


class Dispatcher[RawT]:
    def __init__(
        self, queue: WaitQueue, inventory: Inventory[RawT], slots: Slots, reporter: Reporter
    ) -> None:
        self.queue = queue
        self.inventory = inventory
        self.slots = slots
        self.reporter = reporter
        #: The loans that were made to waiters who have yet to wake.
        self.granted: dict[ref[Loan], None] = {}
        self._loan_ended_at = -math.inf
        self._failures = 0

    def serve(self, now: float) -> None:
        """Hand out whatever room there is."""
        queue, inventory = self.queue, self.inventory
        if self.slots.free < 0:
            self.shrink(now)
        while queue.count and (inventory.idle or inventory.sharing):
            if self._grant(queue.choose(now, self.reporter.passed_over), now):
                continue
            # It wants a new connection, or is on a thread that these cannot move to.
            other = queue.first_to_accept(list(inventory.available()), now)
            if not self._make_room(other, now):
                if other is None:
                    return
                self._grant(other, now)

    def answer(self, waiter: Waiter, outcome: Loan | PoolError | None) -> None:
        """End a wait. Without an outcome, the caller tries again."""
        self.queue.leave(waiter)
        waiter.outcome = outcome
        if waiter.wakeup is not None:
            call_soon(waiter.hub, waiter.wakeup.switch, None)

    def collect(self, waiter: Waiter, now: float) -> Loan | None:
        """Give a waiter that has woken its loan, unless it has none that is still of use."""
        loan = waiter.outcome
        if not (isinstance(loan, Loan) and loan.state and loan.state.reason in _SOUND):
            return None
        del self.granted[loan.watch]
        waiter.outcome, loan.since, loan.asked = None, now, (waiter.since, waiter.deadline)
        return loan

    def withdraw(self, waiter: Waiter, now: float) -> None:
        """Take a caller out of the queue, and take back whatever it was granted."""
        loan, waiter.outcome = waiter.outcome, None
        self.queue.leave(waiter)
        if isinstance(loan, Loan) and loan.state is not None:
            del self.granted[loan.watch]
            self.inventory.release(loan.state, loan, now)

    def write_off(self, watch: ref[Loan], now: float) -> ConnectionState[RawT] | None:
        """End a loan whose holder will not. ``None``: it has ended already."""
        self.granted.pop(watch, None)
        return self.inventory.write_off(watch, now)

    def shrink(self, now: float) -> None:
        """Retire connections that have room, idle ones first, to come down to a lowered cap."""
        inventory = self.inventory
        leaving = len(inventory.expiring) + len(inventory.retired)
        closing = len(self.slots.due) - len(inventory.pinging)
        surplus = int(max(-self.slots.free - leaving - closing, 0))
        for state in (*inventory.idle, *inventory.sharing)[:surplus]:
            inventory.retire(state, Reason.RESIZE, now)

    def note_loan_ended(
        self,
        held: float,
        error: BaseException | None,
        failed: bool,
        asked: tuple[float, float] | None,
        now: float,
    ) -> None:
        """Learn from a loan. A deadline may show as any failure, but then many fail in a row."""
        self._loan_ended_at = now
        timed_out = error is not None and (
            isinstance(error, TimeoutError) or not isinstance(error, Exception)
        )
        self._failures = self._failures + 1 if failed or timed_out else 0
        cut_short = timed_out or self._failures >= TELLING_FAILURES
        if self.queue.forecast is not None:
            self.queue.forecast.note_loan(held, cut_short)
        if cut_short and asked:
            self.note_departure(*asked, now)

    def note_departure(self, since: float, deadline: float, now: float) -> None:
        """Learn from a caller who gave up, unless that was at the deadline that it gave."""
        if self.queue.forecast is not None and now < deadline - 0.002:
            self.queue.forecast.note_departure(now - since, now)

    def fail(
        self, last: int, error_for: Callable[[Waiter, float], PoolError | None], now: float
    ) -> None:
        """Fail each waiter up to ticket ``last`` for whom ``error_for`` makes an error.

        That is told how long the waiter has seen no loan end: for ever, if none could serve it.
        """
        live = [state for state in self.inventory.open if not state.expired and has_room(state, 0)]
        for waiter in list(takewhile(lambda waiter: waiter.ticket <= last, self.queue)):
            quiet_for = now - max(waiter.since, self._loan_ended_at)
            error = error_for(waiter, quiet_for if any(map(waiter.could_use, live)) else math.inf)
            if error is not None:
                self.answer(waiter, error)

    def inherit(self) -> None:
        """In a forked child: have each waiter start again, in the child's own pool."""
        self.granted.clear()
        for waiter in list(self.queue):
            self.answer(waiter, None)

    def _grant(self, waiter: Waiter, now: float) -> bool:
        is_particular = waiter.fresh or waiter.avoid or waiter.own_connect_until > now
        wanted = partial(waiter.accepts, now=now) if is_particular else None
        loan = self.inventory.take(waiter.hub, waiter.greenlet, now, wanted)
        if loan is not None:
            self.granted[loan.watch] = None
            self.answer(waiter, loan)
        return loan is not None

    def _make_room(self, rival: Waiter | None, now: float) -> bool:
        """Retire a connection for a waiter who needs its slot, unless ``rival`` should have it."""
        needy, inventory = self.queue.next_to_connect, self.inventory
        if needy is None or self.slots.free > 0 or self.slots.due or inventory.retired:
            return False
        for state in (*inventory.idle, *inventory.sharing):
            if not needy.accepts(state, now):
                is_spare = not state.borrowers and (rival is None or needy.fresh)
                overtaken_by = (rival.since if rival else now) - needy.since
                if overtaken_by < (0 if is_spare else MAX_OVERTAKING):
                    return False
                reason = Reason.FRESH_WANTED if state.can_serve(needy.hub) else Reason.OTHER_THREAD
                inventory.retire(state, reason, now)
                return True
        return False
