"""The cap on open plus connecting connections."""

from __future__ import annotations

import math

from gevent.lock import Semaphore

from greenpool.core.hubs import native_lock

#: The semaphore counts in a C int, which must leave room for the slots that are held.
_SEMAPHORE_LIMIT = 2**30


class Slots:
    """A gevent semaphore that knows its holders, so that no slot can be released twice.

    Nobody ever blocks on it: it would let a releaser barge past those who wait. Safe from any
    thread.
    """

    def __init__(self, size: float) -> None:
        self._lock = native_lock()
        #: Each holder, and the time by which its own hub should have finished with the slot.
        self._holders: dict[object, float] = {}
        #: Holders that are retired, and will release their slots without being asked.
        self._leaving: dict[object, None] = {}
        self.resize(size)

    def resize(self, size: float) -> None:
        """Change the cap. Slots held beyond it are a debt, which releases repay first."""
        with self._lock:
            self.size = size
            self._semaphore = Semaphore(int(min(max(self.free, 0), _SEMAPHORE_LIMIT)))

    @property
    def free(self) -> float:
        return self.size - len(self._holders)

    @property
    def surplus(self) -> float:
        """How many more connections must be retired to come down to the cap."""
        return -self.free - len(self._leaving)

    def take(self, holder: object, due: float) -> bool:
        with self._lock:
            taken = bool(self._semaphore.acquire(blocking=False))
            if taken:
                self._holders[holder] = due
            return taken

    def transfer(self, holder: object, heir: object, due: float = math.inf) -> bool:
        """Pass a slot on. False means that ``holder`` had lost it."""
        with self._lock:
            held = self._holders.pop(holder, None) is not None
            if held:
                self._holders[heir] = due
            return held

    def mark_leaving(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                self._leaving[holder] = None

    def release(self, holder: object) -> None:
        with self._lock:
            self._leaving.pop(holder, None)
            if self._holders.pop(holder, None) is not None and self.free > 0:
                self._semaphore.release()

    def release_overdue(self, now: float) -> None:
        """Take back slots whose hubs have stopped running, and so cannot enforce a timeout."""
        with self._lock:
            for holder in [holder for holder, due in self._holders.items() if due < now]:
                self.release(holder)
