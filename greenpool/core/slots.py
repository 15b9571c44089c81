"""The cap on open plus connecting connections."""

from typing import Any, Protocol

from gevent.lock import Semaphore

#: The semaphore counts in a C int, which must leave room for the slots that are held.
_SEMAPHORE_LIMIT = 2**30


class Holder(Protocol):
    """A connect or a connection."""

    hub: Any


class Slots:
    """A gevent semaphore that knows its holders, so that no slot can be released twice.

    Nobody ever blocks on it: it would let a releaser barge past those who wait.
    """

    def __init__(self, size: float) -> None:
        self._holders: dict[Holder, None] = {}
        #: Those that are being pinged or closed, and when their hubs should have done with that.
        self.due: dict[Holder, float] = {}
        self.resize(size)

    def resize(self, size: float) -> None:
        """Change the cap. Slots held beyond it are a debt, which releases repay first."""
        self.size = size
        self.free = size - len(self._holders)
        self._semaphore = Semaphore(int(min(max(self.free, 0), _SEMAPHORE_LIMIT)))

    def take(self, holder: Holder) -> None:
        if self._semaphore.acquire(blocking=False):
            self._holders[holder] = None
            self.free -= 1

    def transfer(self, holder: Holder, heir: Holder) -> None:
        self._holders[heir] = self._holders.pop(holder)

    def expect_by(self, holder: Holder, moment: float) -> None:
        if holder in self._holders:
            self.due[holder] = moment

    def keep(self, holder: Holder) -> bool:
        """Undo ``expect_by``. False: it was overdue, and has lost its slot."""
        return self.due.pop(holder, None) is not None

    def release(self, holder: Holder) -> None:
        if holder in self._holders:
            del self._holders[holder]
            self.due.pop(holder, None)
            self.free += 1
            if self.free > 0:
                self._semaphore.release()

    def release_overdue(self, moment: float, running: object) -> None:
        """Take back the slots of hubs that have stopped, and so cannot enforce a timeout."""
        for holder, due in list(self.due.items()):
            if due < moment and holder.hub is not running:
                self.release(holder)
