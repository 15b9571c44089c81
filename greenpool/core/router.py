"""Level 1: one pool per origin."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Generic
from weakref import WeakValueDictionary

import gevent

from greenpool.core.connection import ConnectionMaker, RawT, check_maker, origin_of
from greenpool.core.errors import PoolClosed, PoolError
from greenpool.core.hubs import native_lock, weakly
from greenpool.core.options import Options, PoolOptions, check_seconds
from greenpool.core.stats import Counters, Stats
from greenpool.core.token import Lease, Token
from greenpool.core.uri_pool import URIPool, close_all, not_ours
from greenpool.forking import on_fork

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class ConnectionPool(Generic[RawT]):
    """Routes each URI to the :class:`URIPool` of its origin. The options apply to each one."""

    def __init__(self, maker: ConnectionMaker[RawT], **options: Unpack[PoolOptions]) -> None:
        check_maker(maker)
        self._maker = maker
        self._options = Options.parse(options)
        self._totals = Counters()
        self._lock = native_lock()
        #: Every pool that anybody holds, so that an origin never has two.
        self._known: WeakValueDictionary[str, URIPool[RawT]] = WeakValueDictionary()
        #: Those that the router keeps alive: the ones in use, or with connections.
        self._active: dict[str, URIPool[RawT]] = {}
        self._closed = False
        on_fork(self, ConnectionPool._start_afresh)

    def pool_for(self, uri: str) -> URIPool[RawT]:
        """Return the pool for ``uri``'s origin, making it if need be."""
        pool = self._active.get(uri)
        if pool is None:
            origin = origin_of(self._maker, uri)
            pool = self._active.get(origin) or self._find_or_make(uri, origin)
        return pool

    def borrow(
        self,
        uri: str,
        *,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        fresh: bool = False,
    ) -> Token[RawT]:
        """Borrow a connection to ``uri``'s origin. Yields only if none is ready."""
        return self.pool_for(uri).borrow(
            timeout=timeout, connect_timeout=connect_timeout, fresh=fresh
        )

    def restore(self, token: Token[RawT] | None) -> None:
        """End a loan, as :meth:`URIPool.restore` does. May yield."""
        if token is not None:
            self._lender(token).restore(token)

    def discard(self, token: Token[RawT] | None) -> None:
        """End a loan and retire its connection. May yield."""
        if token is not None:
            self._lender(token).discard(token)

    def connection(
        self, uri: str, *, timeout: float | None = None, connect_timeout: float | None = None
    ) -> Lease[RawT]:
        """Return a context manager that borrows, gives the raw connection, and restores."""
        return Lease(self.pool_for(uri), timeout, connect_timeout)

    def pools(self) -> list[URIPool[RawT]]:
        """Return the pool of every origin that the router has now."""
        with self._lock:
            return list(self._known.values())

    def warm(self, *uris: str) -> None:
        """Warm the origins of ``uris``, or else every current one, side by side. Yields."""
        pools = [self.pool_for(uri) for uri in uris] or self.pools()
        jobs = [gevent.spawn(_warm, pool) for pool in pools]
        for job in jobs:
            if (error := job.get()) is not None:
                raise error

    def retire_all(self) -> None:
        """Replace every connection to every origin. Loans run on to their ends."""
        for pool in self.pools():
            pool.retire_all()

    def resize(self, max_size: int | float) -> None:
        """Change ``max_size`` for every origin, present and future."""
        self._options = replace(self._options, max_size=max_size)
        for pool in self.pools():
            pool.resize(max_size)

    def stats(self) -> Stats:
        """Return the sum over all origins. The counters include origins that were dropped."""
        return self._totals.snapshot(
            [part for pool in self.pools() for part in pool._commons.parts]
        )

    def describe(self) -> str:
        """Return a readable picture of every origin's pool."""
        return "\n".join(pool.describe() for pool in self.pools()) or "no origins"

    def close(self, timeout: float = 0) -> None:
        """Close every origin's pool, giving all loans ``timeout`` seconds to end. May yield."""
        check_seconds("timeout", timeout, zero=True)
        self._closed = True
        close_all(self.pools(), timeout)

    @property
    def name(self) -> str | None:
        return self._options.name

    @property
    def closed(self) -> bool:
        return self._closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return (
            f"<ConnectionPool{name}{' closed' if self._closed else ''} origins={len(self._known)}>"
        )

    def _find_or_make(self, uri: str, origin: str) -> URIPool[RawT]:
        with self._lock:
            if self._closed:
                raise PoolClosed(f"{self!r}: the pool is closed")
            pool = self._known.get(origin)
            if pool is None or pool.closed:
                pool = self._known[origin] = URIPool._routed(
                    uri, origin, self._maker, self._options, self._totals, weakly(self._review)
                )
            return pool

    def _lender(self, token: Token[RawT]) -> URIPool[RawT]:
        if type(token) is not Token or token._pool._commons.counters.parent is not self._totals:
            raise not_ours(token)
        return token._pool

    def _review(self, origin: str) -> None:
        """Keep an origin's pool while it has anything to lose, and otherwise let it go."""
        with self._lock:
            pool = self._known.get(origin)
            if pool is None:
                return
            busy = any(part.awake_on is not None or part.states for part in pool._commons.parts)
            special = self._options.min_idle or pool.max_size != self._options.max_size
            if not pool.closed and (busy or special):
                self._active[origin] = pool
            else:
                self._active.pop(origin, None)

    def _start_afresh(self) -> None:
        self._lock = native_lock()
        self._totals.reset()


def _warm(pool: URIPool[RawT]) -> PoolError | None:
    """Return the error, which gevent would print if it ended the greenlet."""
    try:
        pool.warm()
    except PoolError as error:
        return error
    return None
