"""Sharing one pool's slots between the hubs of several native threads.

A connection never moves between hubs; its slot does. Any hub may stop running at any time, so
a hub in need relies on no other: it asks, but it also closes what the others are not using and
takes back slots that they have held for too long.
"""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Generic

import gevent

from greenpool.core.connection import RawT
from greenpool.core.hubs import Alarm, has_ended, post, weakly

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool

#: How often a hub in need looks again, and how long it stays in line without doing so.
POLL = 0.02
SILENCE = 0.5
#: How long a connection must have been idle before a hub that has others may take its slot.
UNUSED = 0.1

MAKING_WAY = "needed by another thread"
THREAD_ENDED = "its thread ended"


class Neighbours(Generic[RawT]):
    """One hub's dealings with the others. With only one hub, it passes straight through."""

    def __init__(self, local: LocalPool[RawT]) -> None:
        self._local = local
        self._commons = local.commons
        self._alarm: Alarm | None = None
        self._scavenging = False

    def take_slot(self, holder: object, due: float) -> bool:
        """Take a slot for a connect, or else get in line for one."""
        local, commons = self._local, self._commons
        if len(commons.parts) == 1:
            return commons.slots.take(holder, due)
        if not local.queue.waiters:
            return not commons.hungry and commons.slots.take(holder, due)
        commons.hungry[local] = monotonic()
        if self._neediest() is local and commons.slots.take(holder, due):
            self.stop_asking()
            return True
        for other in self._others():
            other.pressed = True
        self._alarm = self._alarm or Alarm(local.hub, local.serve)
        self._alarm.ring_within(POLL)
        if not self._scavenging:
            self._scavenging = True
            commons.spawn(self._scavenge)
        return False

    def stop_asking(self) -> None:
        if self._commons.hungry.pop(self._local, None) and self._commons.slots.free > 0:
            self._nudge_neediest()

    def need_a_slot(self) -> bool:
        """Say whether a connection that has just been restored should make way."""
        other = self._neediest()
        return (
            other is not None
            and other is not self._local
            and self._commons.slots.free <= 0
            and _outranks(other, self._local)
        )

    def announce_free_slot(self) -> None:
        """Let this hub, or a needier one, use a slot that was released. Safe from any thread."""
        self._nudge_neediest()
        if self._local.hub is gevent.get_hub():
            self._local.connector.grow()

    def bury_the_dead(self) -> None:
        """Close what was left behind by threads that have ended."""
        for other in self._others():
            if has_ended(other.hub):
                self._commons.spawn(self.bury, other)

    def bury(self, other: LocalPool[RawT]) -> None:
        """End what a dead hub never will. Its tokens may live on elsewhere. May yield."""
        commons = self._commons
        while other.close_unused(THREAD_ENDED):
            pass
        for state in list(other.housekeeper.pinging):
            state.expire(THREAD_ENDED)
            other.remove(state)
        for holder in (*other.connector.attempts, *other.closing):
            commons.slots.release(holder)
        other.connector.attempts.clear()
        other.closing.clear()
        other.sharing.clear()
        commons.leak_set.forget_hub(other.hub)
        if not other.states:
            commons.forget(other)
        self.announce_free_slot()

    def _scavenge(self) -> None:
        """Free one slot without the help of the hub that holds it. May yield."""
        local, slots = self._local, self._commons.slots
        try:
            now = monotonic()
            slots.release_overdue(now - SILENCE)
            for other in self._others():
                if slots.free > 0 or not local.queue.waiters or self._commons.inherited:
                    break
                spare_since = now if _outranks(local, other) else now - UNUSED
                other.close_unused(MAKING_WAY, spare_since)
        finally:
            self._scavenging = False

    def _others(self) -> list[LocalPool[RawT]]:
        return [part for part in self._commons.parts if part is not self._local]

    def _neediest(self) -> LocalPool[RawT] | None:
        """Return the hub in line with the fewest slots, and of those the one longest in line."""
        recently = monotonic() - SILENCE
        line = [part for part, seen in self._commons.hungry.copy().items() if seen > recently]
        return min(line, key=_share, default=None)

    def _nudge_neediest(self) -> None:
        if self._commons.hungry and (other := self._neediest()) is not None:
            post(other.hub, weakly(other.serve))


def _share(part: LocalPool[RawT]) -> int:
    return len(part.states) - len(part.doomed) + len(part.connector.attempts)


def _outranks(needy: LocalPool[RawT], holder: LocalPool[RawT]) -> bool:
    """A slot moves only to end starvation or to even things out, since each move reconnects."""
    return _share(needy) == 0 or _share(needy) + 1 < _share(holder)
