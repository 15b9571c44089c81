"""A wrapper for any maker, which sees what a pool does to each connection."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from gevent import get_hub, getcurrent

from greenpool.balancing.endpoint import Outcome
from greenpool.core.connection import Connection, ConnectionMaker, address_of, origin_of
from greenpool.testing.stopwatch import Stopwatch


class WatchedMaker:
    """Calls ``violate(kind, detail)`` when one of its connections is mistreated or misbehaves."""

    def __init__(
        self,
        maker: ConnectionMaker[Any],
        connect_timeout: float,
        violate: Callable[[str, str], None],
    ) -> None:
        self._maker = maker
        self._connect_timeout = connect_timeout
        self.violate = violate
        self.multiplexed = getattr(maker, "multiplexed", False)
        self.deferred = getattr(maker, "deferred", False)
        #: Connections whose ``close`` has not finished.
        self.open: set[WatchedConnection] = set()
        #: The greenlets that are in ``make_connection``, and how many have ever been.
        self.connecting: set[Any] = set()
        self.connects = 0
        #: When a connection that several could borrow was last closed.
        self.shared_closed_at = -math.inf
        #: Called in a borrower whose connection turns out to be dead, or not ready yet.
        self.on_setback: Callable[[], None] = lambda: None
        self._turn = 0
        self._turn_counted = False

    def origin(self, uri: str) -> str:
        return origin_of(self._maker, uri)

    def make_connection(self, uri: str) -> Connection[Any]:
        self.connects += 1
        self.connecting.add(greenlet := getcurrent())
        make = partial(self._maker.make_connection, uri)
        try:
            with Stopwatch() as watch:
                inner = (
                    self.without_yielding(make, "make_connection()") if self.deferred else make()
                )
        finally:
            self.connecting.discard(greenlet)
        if not isinstance(inner, Connection):
            return inner  # for the pool to complain of
        if any(inner is other.inner for other in self.open):
            self.violate("the maker returned one connection twice", type(inner).__name__)
        connection = WatchedConnection(self, inner, watch.seconds > self._connect_timeout)
        self.open.add(connection)
        return connection

    def without_yielding[T](self, hook: Callable[[], T], name: str) -> T:
        """Call ``hook``. If a callback that was queued before it has run, then it yielded."""
        if not self._turn_counted:
            self._turn_counted = True
            get_hub().loop.run_callback(self._count_turn)
        turn = self._turn
        result = hook()
        if turn != self._turn:
            self.violate("a hook yielded that must not", name)
        return result

    def _count_turn(self) -> None:
        self._turn += 1
        self._turn_counted = False


class WatchedConnection(Connection[Any]):
    """Passes every call on to ``inner``, and keeps an account that is not the pool's."""

    def __init__(self, maker: WatchedMaker, inner: Connection[Any], late: bool) -> None:
        self._maker = maker
        self.inner = inner
        self.late = late
        self.made_at = monotonic()
        #: When it was discarded, found dead or refused by ``reset``.
        self.retired_at = math.inf
        self.loans = 0
        self.was_lent = False
        self.pinging = self.getting_ready = False
        self.closed = False
        #: The highest ``max_borrowers`` seen: room may be granted just before the limit falls.
        self.capacity = 1
        self.local_address = address_of(inner)
        self.peer = address_of(inner, peer=True)
        self.multiplexed = inner.multiplexed
        self.deferred = inner.deferred
        self.reports_death = inner.reports_death
        inner.changed = self.changed  # type: ignore[method-assign]

    @property
    def max_borrowers(self) -> int:  # type: ignore[override]
        limit = self.inner.max_borrowers
        self.capacity = max(self.capacity, limit)
        return limit

    @property
    def movable(self) -> bool:  # type: ignore[override]
        return self.inner.movable

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return self.inner.ready

    @property
    def slow_close(self) -> bool:  # type: ignore[override]
        return self.inner.slow_close

    def move(self) -> None:
        self._maker.without_yielding(self.inner.move, "move()")

    def get_ready(self) -> bool:
        is_ready = False
        self._maker.on_setback()
        self.getting_ready = True
        try:
            is_ready = self.inner.get_ready()
            return is_ready
        finally:
            self.getting_ready = False
            if not is_ready:
                self.retire()

    def retire(self) -> None:
        self.retired_at = min(self.retired_at, monotonic())

    def is_open(self) -> bool:
        alive = False
        try:
            alive = self._maker.without_yielding(self.inner.is_open, "is_open()")
            return alive
        finally:
            if not alive:
                self.retire()
                self._maker.on_setback()

    def lend(self) -> Any:
        self._forbid(self.closed, "a closed connection was lent")
        self._forbid(self.late, "a late connection was lent")
        self._forbid(self.loans >= self.capacity, "a connection had too many borrowers")
        raw = self._maker.without_yielding(self.inner.lend, "lend()")
        self.loans += 1
        self.was_lent = True
        return raw

    def outcome(self, raw: Any, error: BaseException | None) -> Outcome:
        return self._maker.without_yielding(lambda: self.inner.outcome(raw, error), "outcome()")

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        reusable = False
        try:
            reusable = self.inner.reset(raw, error)
            return reusable
        finally:
            self.loans -= 1
            if not reusable:
                self.retire()

    def ping(self) -> bool:
        self._forbid(self.loans > 0, "a connection was pinged during a loan")
        self.pinging = True
        try:
            return self.inner.ping()
        finally:
            self.pinging = False

    def fileno(self) -> int | None:
        return self.inner.fileno()

    def close(self) -> None:
        self._forbid(self.closed, "a connection was closed twice")
        self._forbid(self.loans > 0, "a connection was closed during a loan")
        self.closed = True
        try:
            self.inner.close()
        finally:
            self._maker.open.discard(self)
            if self.capacity > 1:
                self._maker.shared_closed_at = monotonic()
            vars(self.inner).pop("changed", None)  # the cycle would keep both from being freed

    def __str__(self) -> str:
        return f"{type(self.inner).__name__} {self.local_address or ''}".strip()

    def _forbid(self, happened: bool, kind: str) -> None:
        if happened:
            self._maker.violate(kind, str(self))
