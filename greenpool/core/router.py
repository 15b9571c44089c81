"""Level 1: one pool per origin."""

from typing import Unpack

import gevent

from greenpool.core.connection import ConnectionMaker, check_maker, origin_of
from greenpool.core.errors import PoolError
from greenpool.core.group import PoolGroup
from greenpool.core.lending import IN_FLIGHT, not_ours
from greenpool.core.options import PoolOptions
from greenpool.core.token import Token
from greenpool.core.uri_pool import Lease, URIPool


class ConnectionPool[RawT](PoolGroup[RawT]):
    """Routes each URI to the :class:`URIPool` of its origin. The options apply to each one."""

    def __init__(self, maker: ConnectionMaker[RawT], **options: Unpack[PoolOptions]) -> None:
        check_maker(maker)
        super().__init__(**options)
        self.maker = maker

    def pool_for(self, uri: str) -> URIPool[RawT]:
        """Return the pool for ``uri``'s origin, making it if need be."""
        pool = self._active.get(uri)
        if pool is None:
            origin = origin_of(self.maker, uri)
            pool = self._active.get(origin) or self.shared_pool(origin, uri, self.maker)
        return pool

    def borrow(
        self,
        uri: str,
        *,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        deadline: float | None = None,
        fresh: bool = False,
        avoid: str | None = None,
    ) -> Token[RawT]:
        """Borrow a connection to ``uri``'s origin. Yields only if none is ready."""
        return self.pool_for(uri).borrow(timeout, connect_timeout, deadline, fresh, avoid)

    def restore(self, token: Token[RawT] | None, error: BaseException | None = IN_FLIGHT) -> None:
        """End a loan, as :meth:`URIPool.restore` does. May yield."""
        if token is not None:
            self._pool_of(token).restore(token, error)

    def discard(self, token: Token[RawT] | None) -> None:
        """End a loan and retire its connection. May yield."""
        if token is not None:
            self._pool_of(token).discard(token)

    def connection(
        self,
        uri: str,
        *,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        deadline: float | None = None,
    ) -> Lease[RawT]:
        """Return a context manager that borrows, gives the raw connection, and restores."""
        return Lease(self.pool_for(uri), timeout, connect_timeout, deadline)

    def warm(self, *uris: str) -> None:
        """Warm the origins of ``uris``, or else every current one, side by side. Yields."""
        pools = [self.pool_for(uri) for uri in uris] or self.pools()
        jobs = [gevent.spawn(_warm, pool) for pool in pools]
        for job in jobs:
            if (error := job.get()) is not None:
                raise error

    def _pool_of(self, token: Token[RawT]) -> URIPool[RawT]:
        pool = token._pool if type(token) is Token else None
        if not (isinstance(pool, URIPool) and pool._coordinator.totals is self._totals):
            raise not_ours(token)
        return pool


def _warm[RawT](pool: URIPool[RawT]) -> PoolError | None:
    """Return the error, which gevent would print if it ended the greenlet."""
    try:
        pool.warm()
    except PoolError as error:
        return error
    return None
