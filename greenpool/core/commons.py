"""What every hub's part of one pool has in common."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic

import gevent

from greenpool.core.connection import Connection, ConnectionMaker, RawT, address_of
from greenpool.core.events import Event, EventKind, Mailbox
from greenpool.core.hubs import for_timer, native_lock
from greenpool.core.leak_set import LeakSet
from greenpool.core.options import Options
from greenpool.core.redact import describe_error, printable, redact
from greenpool.core.slots import Slots
from greenpool.core.stats import Counters, Stats

if TYPE_CHECKING:
    from greenpool.core.local_pool import LocalPool

log = logging.getLogger("greenpool.pool")


class Commons(Generic[RawT]):
    """The thread-safe half of a ``URIPool``. A forked child gets a new one.

    Nothing here refers to the ``URIPool``, so background work never keeps that alive.
    """

    def __init__(
        self,
        uri: str,
        origin: str,
        maker: ConnectionMaker[RawT],
        options: Options,
        totals: Counters | None = None,
        on_activity: Callable[[str], None] | None = None,
    ) -> None:
        self.uri = uri
        self.origin = origin
        self.maker = maker
        self.options = options
        self.safe_origin = redact(origin)
        self.label = (
            f"{printable(options.name)} ({self.safe_origin})" if options.name else self.safe_origin
        )
        self.slots = Slots(options.max_size)
        self.counters = Counters(totals)
        #: Tells a router that the pool has woken, gone dormant, been resized or closed.
        self.on_activity = on_activity
        #: Guards the leak set, and changes to ``parts``, which is replaced whole and so can be
        #: read without it.
        self.lock = native_lock()
        self.parts: tuple[LocalPool[RawT], ...] = ()
        self.leak_set = LeakSet(self)
        #: The parts that need a slot held on another hub, and when each last said so.
        self.hungry: dict[LocalPool[RawT], float] = {}
        #: Text only: the exception would pin its frames, and whatever they hold.
        self.last_connect_error: str | None = None
        self.closed = False
        #: This is a child's copy of its parent's pool, and must do nothing more.
        self.inherited = False
        self._mailboxes: dict[object, Mailbox] = {}

    @property
    def max_size(self) -> float:
        return self.slots.size

    def stats(self) -> Stats:
        return self.counters.snapshot(self.parts)

    def emit(self, kind: EventKind, seconds: float, reason: str | None = None) -> None:
        listener = self.options.listener
        if listener is None or self.inherited:
            return
        hub = gevent.get_hub()
        mailbox = self._mailboxes.get(hub) or self._mailboxes.setdefault(hub, Mailbox(listener))
        mailbox.send(Event(kind, self.options.name, self.safe_origin, seconds, reason, self))

    def spawn(self, chore: Callable[..., object], *args: object) -> None:
        """Run a chore that calls a connection's hooks, in a greenlet of its own."""
        gevent.spawn_raw(self._do, chore, *args)

    def _do(self, chore: Callable[..., object], *args: object) -> None:
        try:
            chore(*args)
        except gevent.Timeout as error:  # with no caller here, it can only be the hook's own
            log.warning("%s: a hook timed out: %s", self.label, describe_error(error, self.uri))

    def tell_router(self) -> None:
        if self.on_activity is not None:
            self.on_activity(self.origin)

    def forget(self, local: LocalPool[RawT]) -> None:
        """Drop the empty part of a hub that has ended."""
        with self.lock:
            self.counters.collect_borrows(local)
            self.parts = tuple(part for part in self.parts if part is not local)
        self.hungry.pop(local, None)
        self._mailboxes.pop(local.hub, None)

    def inherit(self) -> None:
        """In a forked child: silence this copy, whose news the parent will report."""
        self.inherited = self.closed = True
        self.lock = native_lock()
        self.slots = Slots(self.slots.size)
        self.counters = Counters()
        for mailbox in self._mailboxes.values():
            mailbox.pending.clear()

    def close_connection(self, connection: Connection[RawT], reason: str) -> None:
        """Close it within ``connect_timeout``, and log why. May yield."""
        if self.inherited:
            return
        address = address_of(connection) or "a connection"
        limit = gevent.Timeout(for_timer(self.options.connect_timeout))
        try:
            with limit:
                connection.close()
        except BaseException as error:
            if error is not limit and not isinstance(error, Exception):
                raise
            log.warning("%s: close() failed: %s", self.label, describe_error(error, self.uri))
        finally:
            log.debug("%s: closed %s: %s", self.label, address, reason)
