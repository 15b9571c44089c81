"""Where each connection is, and who has it. It is told the time, and needs no gevent."""

import math
from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain
from weakref import ref

from greenpool.balancing.routing import Routing
from greenpool.core.options import Options
from greenpool.core.state import ConnectionState, Reason, State
from greenpool.core.token import Loan

#: Reasons that, for a connection that was never used, would be likely to hit its successor too.
_LIKELY_TO_RECUR = {
    Reason.DEAD,
    Reason.DRAINING,
    Reason.MAX_LIFETIME,
    Reason.IS_OPEN_FAILED,
    Reason.MAX_BORROWERS_FAILED,
}


class Inventory[RawT]:
    """Makes every move of the state machine, and files each connection under its state."""

    def __init__(
        self,
        options: Options,
        routing: Routing[ConnectionState[RawT]],
        warn: Callable[[str, BaseException], None],
        on_drop: Callable[[ref[Loan]], object],
    ) -> None:
        # A list would be reallocated each time that it emptied, which a deque is not.
        #: Every connection that is not ``CLOSED``.
        self.open: dict[ConnectionState[RawT], None] = {}
        #: ``NOT_BORROWED_VALID``, newest last, so that a surplus grows old and is closed.
        self.idle: deque[ConnectionState[RawT]] = deque()
        #: ``BORROWED_VALID``, with room for another borrower.
        self.sharing: dict[ConnectionState[RawT], None] = {}
        #: Borrowed by the pool itself.
        self.pinging: dict[ConnectionState[RawT], None] = {}
        #: ``BORROWED_EXPIRED``.
        self.expiring: dict[ConnectionState[RawT], None] = {}
        #: ``NOT_BORROWED_EXPIRED``, and so waiting to be closed.
        self.retired: dict[ConnectionState[RawT], None] = {}
        #: The loans that are out, oldest first. Weak, so that a dropped token is noticed.
        self.loans: dict[ref[Loan], ConnectionState[RawT]] = {}
        #: Records to use again. No frame may still hold one, or its next drop would go unnoticed.
        self._spare_loans: deque[Loan] = deque()
        #: When a connection last failed before anyone had used it.
        self.wasted_at = -math.inf
        self._idle_timeout = options.idle_timeout
        self._min_idle = options.min_idle
        self._routing = routing
        self._warn = warn
        self._on_drop = on_drop

    def add(self, state: ConnectionState[RawT], on_change: Callable[[], None]) -> None:
        state.connection._on_change = on_change
        self.open[state] = None
        self.idle.append(state)

    def available(self) -> Iterator[ConnectionState[RawT]]:
        """Return those with room, best first: borrowed ones fill before an idle one is touched."""
        return chain(self.sharing, reversed(self.idle))

    def take(
        self,
        hub: object,
        holder: object,
        now: float,
        wanted: Callable[[ConnectionState[RawT]], bool] | None,
    ) -> Loan | None:
        """Make a loan of the best ``wanted`` connection, to a borrower on ``hub``."""
        idle = self.idle
        while True:
            if self.sharing:
                state = next(iter(self.sharing))
            elif idle:
                state = idle[-1]
            else:
                return None
            if state.hub is not hub or wanted is not None or self._routing.balancer is not None:
                if (found := self._find(hub, now, wanted)) is None:
                    return None
                self.assign(state := found, hub)
                if not state.borrowers and state is not idle[-1]:
                    idle.remove(state)
                    idle.append(state)
            try:
                room = state.connection.max_borrowers - state.borrowers
            except Exception as error:
                self.fail(state, Reason.MAX_BORROWERS_FAILED, error, now)
                continue
            if now >= state.expires_at:
                self.retire(state, Reason.MAX_LIFETIME, now)
            elif state.borrowers:
                if room <= 1:
                    del self.sharing[state]
                if room >= 1:
                    break
            elif room < 1:
                self.retire(state, Reason.DRAINING, now)
            elif now - state.idle_since > self._idle_timeout and len(idle) > self._min_idle:
                self.retire(state, Reason.IDLE_TIMEOUT, now)
            else:
                idle.pop()
                if room > 1:
                    self.share(state)
                break
        state.stage = state.stage.after_borrow
        state.borrowers += 1
        try:
            loan = self._spare_loans.pop()
        except IndexError:
            loan = Loan(self._on_drop)
        loan.state = state
        loan.holder = holder
        loan.since = now
        self.loans[loan.watch] = state
        return loan

    def _find(
        self, hub: object, now: float, wanted: Callable[[ConnectionState[RawT]], bool] | None
    ) -> ConnectionState[RawT] | None:
        def will_do(state: ConnectionState[RawT]) -> bool:
            has_room = state.stage is State.NOT_BORROWED_VALID or state in self.sharing
            return has_room and state.can_serve(hub) and (wanted is None or wanted(state))

        balancer = self._routing.balancer
        if balancer is None and wanted is None:
            for state in self.available():
                if state.hub is hub:  # which spares a move
                    return state
        chosen = balancer.choose(will_do, now, spread=wanted is None) if balancer else None
        return chosen or next(filter(will_do, self.available()), None)

    def release(
        self, state: ConnectionState[RawT], loan: Loan | None, now: float, reuse: bool = False
    ) -> None:
        """Count one borrower less, and end its ``loan``. ``reuse``: nothing else holds that."""
        if loan is not None:
            loan.state = loan.holder = loan.asked = None
            del self.loans[loan.watch]
            if reuse:
                self._spare_loans.append(loan)
        state.borrowers -= 1
        if state.borrowers:
            self.share(state)
            return
        state.stage = state.stage.after_last_restore
        if state.reason is not None:
            self.expiring.pop(state, None)
            self.retired[state] = None
            return
        if state.multiplexed:
            self.sharing.pop(state, None)
        state.idle_since = now
        self.idle.append(state)

    def write_off(self, watch: ref[Loan], now: float) -> ConnectionState[RawT] | None:
        """End a loan whose token will not come back. ``None``: it has ended already."""
        if loan := watch():
            loan.state = loan.holder = None
        if (state := self.loans.pop(watch, None)) is not None:
            if not state.multiplexed:
                self.retire(state, Reason.TOKEN_DROPPED, now)
            self.release(state, None, now)
        return state

    def share(self, state: ConnectionState[RawT]) -> None:
        """Offer the room that is left on a borrowed connection, unless it is retired."""
        state.multiplexed = True
        if state.reason is None:
            self.sharing[state] = None

    def assign(self, state: ConnectionState[RawT], hub: object) -> None:
        """Give a connection that nobody is using to ``hub``."""
        if state.hub is not hub:
            state.hub = hub
            state.moved = True

    def begin_ping(self, state: ConnectionState[RawT]) -> None:
        self.idle.remove(state)
        state.stage = state.stage.after_borrow
        state.borrowers = 1
        self.pinging[state] = None

    def end_ping(self, state: ConnectionState[RawT], now: float) -> None:
        """Put it back where it was among the idle, since a ping is no use of it."""
        del self.pinging[state]
        idle_since, state.pinged_at = state.idle_since, now
        self.release(state, None, now)
        if state.reason is None:
            state.idle_since = idle_since
            insort(self.idle, self.idle.pop(), key=lambda state: state.idle_since)

    def retire(self, state: ConnectionState[RawT], reason: Reason, now: float) -> None:
        """Stop lending a connection. The first reason stands."""
        if state.reason is not None:
            return
        if reason in _LIKELY_TO_RECUR and state.is_new_since(now - 0.5):
            self.wasted_at = now
        state.reason = reason.value
        state.stage = state.stage.after_expiry
        if state.borrowers:
            self.sharing.pop(state, None)
            self.expiring[state] = None
        else:
            self.idle.pop() if self.idle[-1] is state else self.idle.remove(state)
            self.retired[state] = None

    def fail(
        self, state: ConnectionState[RawT], reason: Reason, error: BaseException, now: float
    ) -> None:
        """Retire a connection because one of its hooks raised ``error``."""
        self._warn(reason.value, error)
        self.retire(state, reason, now)

    def retire_all(self, reason: Reason, now: float) -> None:
        for state in (*self.idle, *self.open):  # in this order, each is found at once
            self.retire(state, reason, now)

    def remove(self, state: ConnectionState[RawT], hub: object) -> bool:
        """Give a retired connection to ``hub`` to close. False: it is not there to give."""
        if state not in self.retired:
            return False
        self.assign(state, hub)
        state.connection._on_change = None
        state.stage = state.stage.after_close
        del self.retired[state], self.open[state]
        self._routing.forget(state)
        return True

    def clear(self, now: float) -> list[ConnectionState[RawT]]:
        """In a forked child: forget every loan and connection, and return the connections."""
        self.retire_all(Reason.INHERITED, now)
        for watch in list(self.loans):
            self.write_off(watch, now)
        states = list(self.open)
        for collection in (self.open, self.pinging, self.expiring, self.retired):
            collection.clear()
        return states

    def repair(self, now: float) -> None:
        """Retire each connection whose record disagrees with the loans that are out.

        What a signal handler raises, as for Ctrl-C, can land between any two statements of a
        borrow or restore.
        """
        holders = Counter(chain(self.loans.values(), self.pinging))
        for state in self.open.keys() - self.idle - self.retired.keys():
            if not 0 < state.borrowers == holders[state]:
                state.stage = State.BORROWED_EXPIRED
                state.reason = state.reason or Reason.INTERRUPTED.value
                state.borrowers = holders[state] + 1
                self.sharing.pop(state, None)
                self.expiring[state] = None
                self.release(state, None, now)
