"""What a pool tells its listener."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import gevent

from greenpool.core.hubs import log_soon
from greenpool.core.stats import Stats

log = logging.getLogger("greenpool.events")

EventKind = Literal[
    "connected",
    "connect_failed",
    "late_closed",
    "borrowed",
    "restored",
    "retired",
    "timed_out",
    "rejected",
    "reclaimed",
]

#: Events held for a listener that is behind. Beyond this, the oldest are dropped.
BACKLOG = 100_000


class EventSource(Protocol):
    """One origin's pool in one process, as a listener sees it.

    It is hashable and can be weakly referenced. Holding it does not keep the pool open.
    """

    @property
    def max_size(self) -> float: ...

    @property
    def closed(self) -> bool:
        """Whether the pool was closed or collected, or was left behind by a fork."""

    def stats(self) -> Stats: ...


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
    reason: str | None
    #: Where it came from: the same object for all of a pool's events.
    source: EventSource = field(repr=False, compare=False)


class Mailbox:
    """Delivers one hub's events in order, from a greenlet of its own.

    The listener therefore never runs inside the pool: it may raise, yield, hang or borrow. It
    is not told of its own loans, since each would make it borrow again.
    """

    def __init__(self, listener: Callable[[Event], object]) -> None:
        self._listener = listener
        self.pending: deque[Event] = deque(maxlen=BACKLOG)
        self._courier: object = None
        self._overflowed = False

    def send(self, event: Event) -> None:
        if self._courier is None:
            self._courier = gevent.spawn_raw(self._deliver)
        elif self._courier is gevent.getcurrent() and event.kind in ("borrowed", "restored"):
            return
        elif len(self.pending) == BACKLOG and not self._overflowed:
            self._overflowed = True
            log_soon(log, logging.WARNING, "%s: the listener is missing events", event.origin)
        self.pending.append(event)

    def _deliver(self) -> None:
        try:
            while self.pending:
                event = self.pending.popleft()
                try:
                    self._listener(event)
                except (Exception, gevent.Timeout):
                    log.exception("%s: the listener failed on %r", event.origin, event.kind)
        finally:
            self._courier = None
            self._overflowed = False
