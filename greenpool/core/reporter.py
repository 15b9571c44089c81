"""All that a pool says about itself: its counters, its events and its log lines."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import ref

import gevent

from greenpool.core.events import Event, EventKind, EventSource
from greenpool.core.options import Options
from greenpool.core.redact import describe_error, printable, redact
from greenpool.core.state import ConnectionState
from greenpool.core.stats import Figures
from greenpool.hubs import log_soon, spawn
from greenpool.locking import lock

pool_log = logging.getLogger("greenpool.pool")
connect_log = logging.getLogger("greenpool.connect")
events_log = logging.getLogger("greenpool.events")

#: Events held for a listener that is behind. Beyond this, the oldest are dropped.
BACKLOG = 100_000

#: The counter that each kind of event adds to.
_COUNTERS = {
    "connected": "created",
    "connect_failed": "connect_failures",
    "late_closed": "late_closed",
    "passed_over": "passed_over",
    "reclaimed": "reclaimed",
    "timed_out": "borrow_timeouts",
}


class Reporter:
    """Never yields, and runs neither a listener nor a log handler inside the pool."""

    def __init__(
        self, uri: str, origin: str, options: Options, source: EventSource, totals: Figures | None
    ) -> None:
        self.counters: Figures = {}
        #: Loans begun since ``count_borrows``. ``borrow`` adds to it, which is cheaper than a call.
        self.borrows = 0
        #: Text only: the exception would pin its frames, and whatever they hold.
        self.last_connect_error: str | None = None
        self._uri = uri
        self._origin = origin
        self._redacted = ""
        self._name = options.name
        self._listener = options.listener
        self._source = ref(source)
        #: The counters of the pool's group, which outlive the pool.
        self._totals = totals
        self._mailboxes: dict[object, Mailbox] = {}

    @property
    def origin(self) -> str:
        """The origin, without credentials. Most pools are never asked for it."""
        self._redacted = self._redacted or redact(self._origin)
        return self._redacted

    @property
    def label(self) -> str:
        return f"{printable(self._name)} ({self.origin})" if self._name else self.origin

    def count(self, name: str, amount: int = 1) -> None:
        with lock:
            self.counters[name] = self.counters.get(name, 0) + amount
            if self._totals is not None:
                self._totals[name] = self._totals.get(name, 0) + amount

    def count_borrows(self) -> int:
        """Move ``borrows`` into the counters, and return how many they were."""
        borrows, self.borrows = self.borrows, 0
        self.count("borrows", borrows)
        return borrows

    def emit(
        self, kind: EventKind, seconds: float, reason: str | None = None, peer: str | None = None
    ) -> None:
        """Count an event, and send it to the listener."""
        if kind in _COUNTERS:
            self.count(_COUNTERS[kind])
        if self._listener is not None and (source := self._source()) is not None:
            hub = gevent.get_hub()
            if hub not in self._mailboxes:
                self._mailboxes[hub] = Mailbox(self._listener)
            event = Event(kind, self._name, self.origin, seconds, reason, source, peer)
            self._mailboxes[hub].send(event)

    def connected(self, state: ConnectionState[Any], seconds: float) -> None:
        self.emit("connected", seconds, peer=state.peer)
        if connect_log.isEnabledFor(logging.DEBUG):
            spawn(connect_log.debug, "%s: connected: %r", self.label, state)

    def connect_failed(
        self, text: str, seconds: float, timed_out: bool, peer: str | None = None
    ) -> None:
        self.last_connect_error = text
        if timed_out:
            self.count("connect_timeouts")
        self.emit("connect_failed", seconds, text, peer)

    def passed_over(self, waited: float) -> None:
        self.emit("passed_over", waited)

    def warn(self, message: str, *args: object) -> None:
        log_soon(pool_log, logging.WARNING, f"%s: {message}", self.label, *args)

    def warn_of(self, what: str, error: BaseException) -> None:
        self.warn("%s: %s", what, self.in_words(error))

    def in_words(self, error: BaseException) -> str:
        """Return ``error`` as text that holds no password."""
        return describe_error(error, self._uri)

    def forget_hub(self, hub: object) -> None:
        self._mailboxes.pop(hub, None)

    def mute(self) -> None:
        """In a forked child: say nothing more, since the parent will."""
        self._listener = self._totals = None
        self.counters, self.borrows = {}, 0
        for mailbox in self._mailboxes.values():
            mailbox.pending.clear()


class Mailbox:
    """Delivers one hub's events in order, from a greenlet of its own.

    The listener therefore never runs inside the pool: it may raise, yield, hang or borrow. It
    is not told of its own loans, since each would make it borrow again.
    """

    def __init__(self, listener: Callable[[Event], object]) -> None:
        self._listener = listener
        self.pending: deque[Event] = deque(maxlen=BACKLOG)
        self._greenlet: Any = None
        self._overflowed = False

    def send(self, event: Event) -> None:
        if self._greenlet is None:
            self._greenlet = spawn(self._deliver)
        elif self._greenlet is gevent.getcurrent() and event.kind in ("borrowed", "restored"):
            return
        elif len(self.pending) == BACKLOG and not self._overflowed:
            self._overflowed = True
            message = "%s: the listener is missing events"
            log_soon(events_log, logging.WARNING, message, event.origin)
        self.pending.append(event)

    def _deliver(self) -> None:
        try:
            while self.pending:
                event = self.pending.popleft()
                try:
                    self._listener(event)
                except Exception, gevent.Timeout:
                    events_log.exception("%s: the listener failed on %r", event.origin, event.kind)
        finally:
            self._greenlet = None
            self._overflowed = False
