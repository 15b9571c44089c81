"""A pool class for SQLAlchemy: ``create_engine(url, poolclass=GreenPool, pool_size=10)``.

SQLAlchemy keeps what it does for every pool class: events, pre-ping, the rollback on return and
the isolation level. The queue, the cap, deadlines, liveness and expiry are greenpool's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

from gevent.lock import RLock

from greenpool.core.connection import Connection
from greenpool.core.errors import ConnectError, PoolClosed, PoolError
from greenpool.core.hubs import time_limit
from greenpool.core.options import Options, PoolOptions, check_count, check_seconds
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.forking import on_fork
from greenpool.integrations import needs
from greenpool.integrations._databases import driver_error
from greenpool.makers.dbapi.connection import Cohort, DBAPIConnection, ServerConnection
from greenpool.makers.dbapi.maker import open_connection

with needs("SQLAlchemy", extra="sqlalchemy"):
    from sqlalchemy import exc
    from sqlalchemy.pool import ConnectionPoolEntry, Pool, PoolProxiedConnection


class _Entry(Connection[Any]):
    """Lends one of SQLAlchemy's records, inside which SQLAlchemy may replace the connection."""

    def __init__(self, record: Any) -> None:
        self.raw = record
        self.local_address = record.greenpool_connection.local_address

    def is_open(self) -> bool:
        record = self.raw
        return not record._is_hard_or_soft_invalidated() and record.greenpool_connection.is_open()

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        return raw.dbapi_connection is not None and raw.greenpool_connection.end_loan()

    def ping(self) -> bool:
        return bool(self.raw.greenpool_connection.ping())

    def fileno(self) -> int | None:
        connection: Connection[Any] = self.raw.greenpool_connection
        return None if self.raw.dbapi_connection is None else connection.fileno()

    def close(self) -> None:
        self.raw.close()


class GreenPool(Pool):
    """Takes ``QueuePool``'s arguments, and also ``read_timeout`` and ``pool_options``."""

    #: The pool underneath, for ``stats()``, ``describe()``, ``warm()`` and ``resize()``.
    uri_pool: URIPool[Any]

    # ``create_engine`` passes on only the arguments that it finds here, and none keyword-only.
    def __init__(
        self,
        creator: Any,
        pool_size: int = 10,
        max_overflow: int = 0,
        timeout: float | None = 30.0,
        use_lifo: bool = True,
        read_timeout: float = 60,
        pool_options: PoolOptions | None = None,
        **kw: Any,
    ) -> None:
        check_count("pool_size", pool_size)
        check_count("max_overflow", max_overflow, least=-1)
        super().__init__(creator, **kw)
        self._size = pool_size
        self._read_timeout = check_seconds("read_timeout", read_timeout)
        options: PoolOptions = {
            "max_size": math.inf if not pool_size or max_overflow < 0 else pool_size + max_overflow,
            "name": self._orig_logging_name,
        }
        if timeout == 0:
            options["max_waiters"] = 0
        else:
            seconds = math.inf if timeout is None else timeout
            options["borrow_timeout"] = check_seconds("pool_timeout", seconds)
        if self._recycle > 0:
            options["max_lifetime"] = self._recycle
        self._pool_options: PoolOptions = {**options, **(pool_options or {})}
        self._options = Options.parse(self._pool_options)
        self._tokens: dict[Any, Token[Any]] = {}
        self._watches: dict[Any, ref[Any]] = {}
        self._cohort = Cohort()
        self._has_connected = False
        self._new_gate()
        on_fork(self, GreenPool._new_gate)
        self.uri_pool = self._new_pool()

    def connect(self) -> PoolProxiedConnection:
        """Check a connection out. Yields if none is ready."""
        proxy: Any = super().connect()
        record = proxy._connection_record
        # Newer than SQLAlchemy's own weak reference, so its callback runs first.
        self._watches[record] = ref(proxy, partial(self._abandon, record))
        return proxy  # type: ignore[no-any-return]

    def dispose(self) -> None:
        """Close idle connections now, and the others when they come back. May yield."""
        old, self.uri_pool = self.uri_pool, self._new_pool()
        old.close()
        self.logger.info("Pool disposed. %s", self.status())

    def recreate(self) -> GreenPool:
        return type(self)(
            self._creator,
            pool_size=self._size,
            read_timeout=self._read_timeout,
            pool_options=self._pool_options,
            recycle=self._recycle,
            pre_ping=self._pre_ping,
            echo=self.echo,
            logging_name=self._orig_logging_name,
            reset_on_return=self._reset_on_return,
            dialect=self._dialect,
            _dispatch=self.dispatch,
        )

    def status(self) -> str:
        return repr(self.uri_pool)

    # Monitoring tools expect these five of a ``QueuePool``.

    def size(self) -> int:
        return self._size

    def timeout(self) -> float:
        return self._options.borrow_timeout

    def checkedin(self) -> int:
        return self.uri_pool.stats().idle

    def checkedout(self) -> int:
        return self.uri_pool.stats().borrowed

    def overflow(self) -> int:
        return self.uri_pool.stats().size - self._size if self._size else 0

    def make_connection(self, uri: str) -> _Entry:
        """Connect for ``uri_pool``, and run the ``connect`` events. Yields."""
        # SQLAlchemy holds a thread lock over the first connection's events. Unless that lock is
        # patched, a second greenlet that reached it would stop the hub for good.
        if not self._has_connected:
            with self._gate:
                if not self._has_connected:
                    with self._within_connect_timeout():
                        record = self._create_connection()
                    self._has_connected = True
                    return _Entry(record)
        return _Entry(self._create_connection())

    def _do_get(self) -> ConnectionPoolEntry:
        pool = self.uri_pool
        try:
            token = pool.borrow()
        except ConnectError as error:
            raise driver_error(error, self._operational_error()) from error
        except PoolError as error:
            if isinstance(error, PoolClosed) and pool is not self.uri_pool:  # it was disposed
                return self._do_get()
            raise exc.TimeoutError(str(error)) from error
        record: ConnectionPoolEntry = token.raw
        self._tokens[record] = token
        return record

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        self._watches.pop(record, None)
        if (token := self._tokens.pop(record, None)) is not None:
            token.__exit__(None, None, None)  # SQLAlchemy has invalidated it, if it was interrupted

    def _abandon(self, record: Any, watch: object) -> None:
        """A checked-out connection was collected: drop its token, for the pool to reclaim.

        SQLAlchemy would roll back from inside the collector, and lend it again while a cursor
        may still be using it.
        """
        record.fairy_ref = None
        del self._watches[record], self._tokens[record]
        self.dispatch.checkin(None, record)

    def _should_wrap_creator(self, creator: Any) -> Callable[[Any], Any]:
        """Every connect passes here, including the one that follows a failed pre-ping."""
        create = super()._should_wrap_creator(creator)

        def connect(record: Any) -> Any:
            with self._within_connect_timeout():
                connection = open_connection(partial(create, record), self._read_timeout)
            self._cohort = self._cohort.admit(connection)
            record.greenpool_connection = connection
            return connection.raw

        return connect

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        """The driver's own ``close`` would neither wake a waiting greenlet nor report silence."""
        pooled = DBAPIConnection.of(connection)
        if isinstance(pooled, ServerConnection) and not pooled.is_quiet():
            pooled.close()
        else:
            super()._close_connection(connection, terminate=terminate)

    @contextmanager
    def _within_connect_timeout(self) -> Iterator[None]:
        seconds = self._options.connect_timeout
        limit = time_limit(seconds)
        try:
            with limit:
                yield
        except BaseException as error:
            if error is not limit:
                raise
            raise self._operational_error()(f"could not connect within {seconds:g} s") from None

    def _operational_error(self) -> type[Exception]:
        driver = getattr(self._dialect, "dbapi", None)  # a pool may be used without an engine
        return exc.TimeoutError if driver is None else driver.OperationalError

    def _new_gate(self) -> None:
        self._gate = RLock()

    def _new_pool(self) -> URIPool[Any]:
        return URIPool(getattr(self._dialect, "name", "database"), self, **self._pool_options)
