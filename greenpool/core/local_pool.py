"""The part of a pool that lives on one hub: its connections, and where each one is."""

from __future__ import annotations

import logging
import math
from bisect import insort
from time import monotonic
from typing import Any, Generic
from weakref import ref

import gevent

from greenpool.core.commons import Commons, log
from greenpool.core.connection import RawT
from greenpool.core.connector import MAX_BACKOFF, Connector
from greenpool.core.housekeeper import Housekeeper
from greenpool.core.hubs import log_soon, post, weakly
from greenpool.core.loans import Loans
from greenpool.core.redact import describe_error
from greenpool.core.state import ConnectionState
from greenpool.core.threads import MAKING_WAY, Neighbours
from greenpool.core.waiters import WaitQueue
from greenpool.forking import sever

#: Reasons that, for a connection that was never used, would be likely to hit its successor too.
_STILLBORN = ("dead", "draining", "max_lifetime", "is_open() failed", "max_borrowers failed")


class LocalPool(Generic[RawT]):
    """Only its own hub calls it, except where a method says otherwise.

    A connection without borrowers is in ``idle`` or in ``doomed``. Whoever pops it from there
    owns it, and that is how another thread can safely take one away.
    """

    def __init__(self, commons: Commons[RawT], hub: Any) -> None:
        self.commons = commons
        self.hub = hub
        #: ``hub`` while the housekeeper is awake, and ``None`` when dormant, closed or inherited.
        #: One comparison therefore tells ``borrow`` that none of those needs attention.
        self.awake_on: Any = None
        #: Every open connection. Each holds a slot.
        self.states: dict[ConnectionState[RawT], bool] = {}
        #: Newest last, so that a surplus grows old and is closed.
        self.idle: list[ConnectionState[RawT]] = []
        #: Borrowed connections with room for another borrower.
        self.sharing: dict[ConnectionState[RawT], None] = {}
        #: Retired, unborrowed, and waiting to be closed.
        self.doomed: dict[ConnectionState[RawT], bool] = {}
        #: Being closed. They keep their slots until that is done.
        self.closing: dict[ConnectionState[RawT], None] = {}
        #: A resize or another thread may want a slot from here.
        self.pressed = False
        self.queue = WaitQueue(self)
        self.loans = Loans(self)
        self.connector = Connector(self)
        self.housekeeper = Housekeeper(self)
        self.neighbours = Neighbours(self)

    def take(self, now: float) -> ConnectionState[RawT] | None:
        """Reserve room on a connection, filling borrowed ones before touching an idle one."""
        while True:
            try:
                state = next(iter(self.sharing)) if self.sharing else self.idle.pop()
            except IndexError:  # looking first would not do: another thread may take one
                return None
            try:
                room = state.connection.max_borrowers - state.borrowers
            except Exception as error:
                self.retire(state, self.blame("max_borrowers", error))
                continue
            if now >= state.expires_at:
                self.retire(state, "max_lifetime")
            elif room > 0:
                state.borrowers += 1
                if room > 1:
                    self.share(state)
                elif state.multiplexed:
                    self.sharing.pop(state, None)
                return state
            elif state.borrowers:
                del self.sharing[state]
            else:
                self.retire(state, "draining")

    def share(self, state: ConnectionState[RawT]) -> None:
        """Offer the room that is left on a borrowed connection."""
        state.multiplexed = True
        self.sharing[state] = None

    def release(self, state: ConnectionState[RawT], now: float) -> None:
        """Undo one ``take``, and pass the room to the oldest waiter."""
        state.borrowers -= 1
        if self.pressed:
            self._give_way(state)
        if now >= state.expires_at:
            self.retire(state, "max_lifetime")
        elif state.borrowers > 0:
            self.share(state)
        else:
            if state.multiplexed:
                self.sharing.pop(state, None)
            state.idle_since = now
            self.idle.append(state)
        if self.queue.waiters:
            self.serve()

    def serve(self) -> None:
        """Hand out whatever room there is, and ask for connections for those left waiting."""
        queue = self.queue
        now = monotonic()
        while queue.waiters and (state := self.take(now)) is not None:
            first = queue.oldest
            if first.fresh and not first.accepts(state) and not self._slot_is_coming():
                state.borrowers -= 1
                self.retire(state, "a new connection was asked for")
            elif not queue.grant(state):
                state.borrowers -= 1
                self.idle.append(state)
                break
        self.connector.grow()

    def adopt(self, state: ConnectionState[RawT]) -> None:
        """Take in a connection that is new, or back from a ping."""
        self.states[state] = True
        state.connection._on_change = _Bell(self, state)
        if self.commons.closed:
            state.expire("pool closed")
        elif self.commons.slots.surplus > 0:
            state.expire("resize")
        if state.reason is not None:
            self.retire(state, state.reason)
        else:
            insort(self.idle, state, key=lambda state: state.idle_since)
            self.housekeeper.wake()
        self.serve()

    def retire(self, state: ConnectionState[RawT], reason: str) -> None:
        """Stop lending a connection that is not in ``idle``. It closes once it is unborrowed."""
        state.expire(reason)
        self.sharing.pop(state, None)
        if self.commons.inherited:
            return
        self.commons.slots.mark_leaving(state)
        if not state.borrowers:
            if state.reason in _STILLBORN and state.is_new_since(monotonic() - MAX_BACKOFF):
                self.connector.pause()
            self.doomed[state] = True
            self.commons.spawn(self.close_now, state)

    def expire_all(self, reason: str) -> None:
        """Stop lending all that is open or connecting. Safe from any thread."""
        for attempt in list(self.connector.attempts):
            attempt.stale = reason
        for state in list(self.states):
            state.expire(reason)

    def claim_idle(self, state: ConnectionState[RawT]) -> bool:
        """Take a connection out of ``idle``. False: someone else did. Safe from any thread."""
        try:
            self.idle.remove(state)
        except ValueError:
            return False
        return True

    def close_now(self, state: ConnectionState[RawT]) -> None:
        """Close a doomed connection, unless someone else has. May yield. Safe from any thread."""
        if self.doomed.pop(state, False):
            self.remove(state)

    def close_unused(self, reason: str, idle_before: float = math.inf) -> bool:
        """Close one connection that nobody is using, if any. May yield. Safe from any thread."""
        try:
            state, _ = self.doomed.popitem()
        except KeyError:
            return self.loans.strays.settle_one(reason) or self._close_one_idle(reason, idle_before)
        self.remove(state)
        return True

    def _close_one_idle(self, reason: str, idle_before: float) -> bool:
        for state in list(self.idle):
            if state.idle_since <= idle_before and self.claim_idle(state):
                state.expire(reason)
                self.remove(state)
                return True
        return False

    def remove(self, state: ConnectionState[RawT], *, close: bool = True) -> None:
        """Close a retired connection and free its slot. May yield. Safe from any thread.

        With ``close=False`` it is abandoned to whoever may still be using it, without a yield.
        """
        commons = self.commons
        if commons.inherited or not self.states.pop(state, False):
            return
        state.closed = True
        state.connection._on_change = None
        self.closing[state] = None
        try:
            self.housekeeper.unwatch(state)
            if not state.connection.deferred:
                commons.emit("retired", monotonic() - state.created_at, state.reason)
                if close:
                    commons.counters.add("closed")
            if close:
                commons.slots.transfer(state, state, monotonic() + commons.options.connect_timeout)
                commons.close_connection(state.connection, str(state.reason))
        finally:
            self.closing.pop(state, None)
            commons.slots.release(state)
            self.neighbours.announce_free_slot()

    def blame(self, hook: str, error: BaseException) -> str:
        """Log that a connection's hook failed, and return the reason for retiring it."""
        text = describe_error(error, self.commons.uri)
        log_soon(log, logging.WARNING, "%s: %s failed: %s", self.commons.label, hook, text)
        return f"{hook} failed"

    def inherit(self) -> None:
        """In a forked child: let go of everything, without a word to any server."""
        self.awake_on = None
        for state in (*self.states, *self.closing):
            state.expire("inherited")
            try:
                sever(state.connection.fileno())
            except Exception:  # closed already, so there is nothing to cut
                pass
        self.loans.inherit()
        if self.hub is gevent.get_hub():
            self.connector.kill_attempts()
            self.queue.close()
            self.hub.loop.run_callback(self._drop_inherited)

    def _drop_inherited(self) -> None:
        self.housekeeper.stop()
        for collection in (self.states, self.idle, self.sharing, self.doomed):
            collection.clear()

    def _slot_is_coming(self) -> bool:
        connecting = self.connector.attempts
        return bool(self.commons.slots.free > 0 or connecting or self.doomed or self.closing)

    def _give_way(self, state: ConnectionState[RawT]) -> None:
        if self.commons.slots.surplus > 0:
            state.expire("resize")
        elif self.neighbours.need_a_slot():
            state.expire(MAKING_WAY)
        elif not self.commons.hungry:
            self.pressed = False

    def review(self, reference: ref[ConnectionState[RawT]]) -> None:
        """Act on a connection's word that it has changed."""
        state = reference()
        if state is not None and state in self.states and not self.commons.inherited:
            self.housekeeper.inspect(state)
            self.serve()


class _Bell:
    """What ``Connection.changed`` rings, from any thread. It keeps nothing of the pool alive."""

    __slots__ = ("_local", "_state")

    def __init__(self, local: LocalPool[RawT], state: ConnectionState[RawT]) -> None:
        self._local: ref[LocalPool[Any]] = ref(local)
        self._state: ref[ConnectionState[Any]] = ref(state)

    def __call__(self) -> None:
        if (local := self._local()) is not None:
            post(local.hub, weakly(local.review), self._state)
