"""What a pool tells its listener."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import gevent

log = logging.getLogger("greenpool.events")

EventKind = Literal[
    "connected", "connect_failed", "late_closed", "borrowed", "restored", "retired", "timed_out"
]

#: Events held for a listener that is behind. Beyond this, the oldest are dropped.
BACKLOG = 100_000


@dataclass(slots=True)
class Event:
    """Something that happened in a pool."""

    kind: EventKind
    #: The pool's ``name``.
    name: str | None
    #: Its origin, without credentials.
    origin: str
    #: How long the connect, wait or loan took, or the age of a retired connection.
    seconds: float
    #: Why a connection was retired, or a connect failed.
    reason: str | None = None


class Mailbox:
    """Delivers one hub's events in order, from a greenlet of its own.

    The listener therefore never runs inside the pool: it may raise, yield, hang or borrow.
    """

    def __init__(self, listener: Callable[[Event], object]) -> None:
        self._listener = listener
        self.pending: deque[Event] = deque(maxlen=BACKLOG)
        self._delivering = False

    def send(self, event: Event) -> None:
        self.pending.append(event)
        if not self._delivering:
            self._delivering = True
            gevent.spawn_raw(self._deliver)

    def _deliver(self) -> None:
        try:
            while self.pending:
                event = self.pending.popleft()
                try:
                    self._listener(event)
                except (Exception, gevent.Timeout):
                    log.exception("%s: the listener failed on %r", event.origin, event.kind)
        finally:
            self._delivering = False
