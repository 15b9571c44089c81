"""The pool that redis-py is given."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Self
from weakref import WeakSet

import redis
from redis.maint_notifications import MaintNotificationsConfig

from greenpool.core.errors import PoolError
from greenpool.core.options import Options
from greenpool.core.stats import Stats
from greenpool.integrations.redis.callers import is_django_cache
from greenpool.integrations.redis.handle import HANDLES, Handle
from greenpool.integrations.redis.lender import Lender, translate
from greenpool.integrations.redis.maker import Address, Dialer, place_of
from greenpool.integrations.redis.settings import (
    drop_unusable,
    refusal,
    take_options,
)
from greenpool.wire.private.redis import CONNECTIONS

#: How many released handles are kept, since making one costs as much as several commands.
_SPARE_HANDLES = 2048


class ConnectionPool(redis.ConnectionPool):
    """Takes the keywords of ``redis.ConnectionPool``, and greenpool's pool options.

    ``max_connections`` caps the shared connections and the private ones separately. A caller
    beyond it waits. Its methods yield only where they say so.
    """

    def __init__(
        self,
        connection_class: type[Any] = redis.Connection,
        max_connections: int | None = None,
        **keywords: Any,
    ) -> None:
        CONNECTIONS.require()
        if isinstance(connection_class, str):
            raise TypeError("for Sentinel, use greenpool.integrations.redis.SentinelConnectionPool")
        if connection_class not in HANDLES:
            raise refusal("connection_class", "it must be one of redis-py's own three")
        options = take_options(keywords, max_connections)
        drop_unusable(keywords)
        # This checks the keywords. A cluster client removes the ssl ones afterwards if it must.
        tls = connection_class is redis.SSLConnection
        sample = connection_class(
            **{name: value for name, value in keywords.items() if tls or name[:4] != "ssl_"}
        )
        # Connecting and logging in each have redis-py's own limit, and this one covers both.
        both = (sample.socket_connect_timeout or 0) + (sample.socket_timeout or 0)
        options.setdefault("connect_timeout", max(both, Options().connect_timeout))
        self._dialer = Dialer(connection_class, self._locator())
        self._lender = Lender(self._uri(sample), self._dialer, options)
        no_notices = MaintNotificationsConfig(enabled=False)
        super().__init__(connection_class, maint_notifications_config=no_notices, **keywords)
        self.max_connections = options["max_size"]  # type: ignore[assignment]

    @classmethod
    def from_url(cls, url: str, **keywords: Any) -> Self:
        """Make a pool for ``url``.

        Django's cache asks for a pool in every greenlet. It gets the one that it was given before
        for the same arguments, and anyone else gets a new one.
        """
        if not is_django_cache():
            return super().from_url(url, **keywords)
        known = _pools_for(cls, url)
        for earlier, pool in tuple(known):
            if earlier == keywords:
                return pool  # type: ignore[no-any-return]
        pool = super().from_url(url, **keywords)
        known.append((keywords, pool))
        return pool

    def get_connection(self, *args: Any, **options: Any) -> Any:
        """Return a handle, which borrows a connection when it is given something to send."""
        try:
            handle = self._spares.pop()
        except IndexError:
            handle = self.make_connection()
        handle.home = self._spares
        return handle

    def make_connection(self) -> Handle:
        handle = HANDLES[self.connection_class](self._lender, self.connection_kwargs)
        self._handles.add(handle)
        return handle

    def release(self, connection: Any) -> None:
        spares, connection.home = connection.home, None
        if spares is not None and connection.finish() and len(spares) < _SPARE_HANDLES:
            spares.append(connection)

    def disconnect(self, inuse_connections: bool = True) -> None:
        """Close every connection: each idle one now, and each of the others when its loan ends."""
        self._lender.retire_all()

    def retire_all(self) -> None:
        """Replace every connection, as after a failover. Loans run on to their ends."""
        self.disconnect()

    def disconnect_free_connections(self, *args: Any, **options: Any) -> None:
        """A cluster client calls this for a node that it no longer needs."""
        self.disconnect()

    def reset(self) -> None:
        """Start afresh, as ``connection_kwargs`` now say. The base constructor calls this."""
        super().reset()
        self._spares: list[Handle] = []
        self._handles: WeakSet[Handle] = WeakSet()
        self._dialer.settings = self.connection_kwargs
        self._lender.retire_all()

    def set_retry(self, retry: Any) -> None:
        self.connection_kwargs["retry"] = retry
        for handle in list(self._handles):
            handle.retry = retry

    def re_auth_callback(self, token: Any) -> None:
        """A credential provider has a new token, with which new connections will log in."""
        self.disconnect()

    def update_maint_notifications_config(self, *args: Any, **options: Any) -> None:
        """Ignore a cluster client's offer of maintenance notices."""

    def warm(self) -> None:
        """Open a shared connection, or ``min_idle`` of them, and wait for that. Yields."""
        try:
            self._lender.shared.warm()
        except PoolError as error:
            raise translate(error) from error

    def resize(self, max_size: int) -> None:
        """Change ``max_connections``. Loans beyond a lower one run on to their ends."""
        self._lender.pools.resize(max_size)
        self.max_connections = max_size

    def stats(self) -> Stats:
        """Return the sum of the shared and the private connections' figures."""
        return self._lender.pools.stats()

    def describe(self) -> str:
        """Return a readable picture of every connection, its holders and the queues."""
        return self._lender.pools.describe()

    def __repr__(self) -> str:
        return f"<greenpool Redis {type(self).__name__} {self._lender.shared.origin}>"

    def _locator(self) -> Callable[[], Iterable[Address]] | None:
        return None

    def _uri(self, sample: Any) -> str:
        if isinstance(sample, redis.UnixDomainSocketConnection):
            return f"unix://{place_of(sample)}?db={sample.db}"
        scheme = "rediss" if isinstance(sample, redis.SSLConnection) else "redis"
        return f"{scheme}://{place_of(sample)}/{sample.db}"


@lru_cache(maxsize=256)
def _pools_for(kind: type, url: str) -> deque[tuple[dict[str, Any], Any]]:
    """Return the pools that Django's cache has for ``url``, each after its keywords."""
    return deque(maxlen=16)
