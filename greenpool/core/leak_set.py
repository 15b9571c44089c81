"""Connects that outlive their timeout, and the connections that they still produce."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Generic

from greenpool.core.connection import Connection, RawT
from greenpool.core.hubs import post

if TYPE_CHECKING:
    from greenpool.core.commons import Commons
    from greenpool.core.connector import Attempt


class LeakSet(Generic[RawT]):
    """Makes sure that a late connection is closed, and never lent. Safe from any thread.

    A late connect is left to run, because most drivers clean up better after a finished
    connect than after an interrupted one.
    """

    def __init__(self, commons: Commons[RawT]) -> None:
        self._commons = commons
        #: Late connects that are still running, oldest first. They hold no slots.
        self.attempts: dict[Attempt, None] = {}
        #: Late connections that are waiting for their sweep.
        self.connections: dict[Attempt, Connection[RawT]] = {}

    def follow(self, attempt: Attempt) -> None:
        """Let a timed-out connect run on, killing the oldest if there are too many."""
        with self._commons.lock:
            self.attempts[attempt] = None
            while len(self.attempts) > self._commons.slots.size:
                oldest = next(iter(self.attempts))
                del self.attempts[oldest]
                post(oldest.hub, oldest.kill)

    def forget(self, attempt: Attempt) -> None:
        with self._commons.lock:
            self.attempts.pop(attempt, None)

    def forget_hub(self, hub: object) -> None:
        for attempt in list(self.attempts):
            if attempt.hub is hub:
                self.forget(attempt)

    def register(self, connection: Connection[RawT], attempt: Attempt) -> None:
        """Take a late connection. Its sweep needs nobody to touch the pool again."""
        self.connections[attempt] = connection
        self._commons.spawn(self._sweep, attempt)

    def _sweep(self, attempt: Attempt) -> None:
        try:
            self._commons.close_connection(self.connections[attempt], "late")
        finally:
            del self.connections[attempt]
            self._commons.counters.add("late_closed")
            self._commons.emit("late_closed", monotonic() - attempt.started)
