"""A pool class for SQLAlchemy: ``create_engine(url, poolclass=GreenPool, pool_size=10)``.

SQLAlchemy keeps what it does for every pool class: events, pre-ping, the rollback on return and
the isolation level. The queue, the cap, deadlines, liveness, expiry and the session's reset are
greenpool's.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import ref

from gevent.monkey import get_original

from greenpool.core.connection import Connection
from greenpool.core.errors import ConnectError, PoolClosed, PoolError
from greenpool.core.options import Options, PoolOptions, check_count, check_seconds
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.forking import on_fork
from greenpool.hubs import time_limit, wait_until
from greenpool.integrations import needs
from greenpool.integrations._databases import describe_place, driver_error, time_to_try_every_host
from greenpool.makers.dbapi.connection import DBAPIConnection
from greenpool.makers.dbapi.maker import open_connection
from greenpool.makers.dbapi.server import ConnectionGroup, ServerConnection
from greenpool.wire.private.sqlalchemy import POOLS

with needs("SQLAlchemy", extra="sqlalchemy"):
    from sqlalchemy import Engine, exc
    from sqlalchemy.pool import ConnectionPoolEntry, Pool, PoolProxiedConnection, base

POOLS.require()


class _Record(base._ConnectionRecord):
    """SQLAlchemy's holder of a connection, inside which SQLAlchemy may replace it."""

    #: The latest connection, and the same again unless its driver is not one of the known ones.
    pooled: DBAPIConnection
    server: ServerConnection | None = None
    is_set_up = False
    #: While it is checked out: its loan, and what tells if the checked-out proxy is collected.
    loan: tuple[Token[Any], URIPool[Any]] | None = None
    watch: ref[Any] | None = None

    def get_connection(self) -> Any:
        raw = super().get_connection()
        # After the ``connect`` events, whose work lasts, and before ``checkout``, whose does not.
        if not self.is_set_up:
            self.pooled.finish_set_up()
            self.is_set_up = True
        return raw


class _Entry(Connection[Any]):
    """Lends a record, and leaves each question to the connection that is in it."""

    def __init__(self, record: _Record, spare_info: list[Any], keep_transaction: bool) -> None:
        self.raw = self._record = record
        self._spare_info = spare_info
        self._keep_transaction = keep_transaction
        if record.server is not None:
            self.movable = True
            self.local_address = record.server.local_address

    @property
    def ready(self) -> bool:  # type: ignore[override]
        return (server := self._record.server) is None or server.ready

    @property
    def slow_close(self) -> bool:  # type: ignore[override]
        return (server := self._record.server) is not None and server.slow_close

    def get_ready(self) -> bool:
        return (server := self._record.server) is None or server.get_ready()

    def move(self) -> None:
        if (server := self._record.server) is not None:
            server.move()

    def is_open(self) -> bool:
        record = self._record
        return not record._is_hard_or_soft_invalidated() and (
            record.server is None or record.server.is_open()
        )

    def reset(self, raw: Any, error: BaseException | None) -> bool:
        record = self._record
        if record.dbapi_connection is None:
            return False
        if self._keep_transaction:
            return record.server is None or record.server.end_loan()
        return record.pooled.reset(record.pooled.raw, error)

    def ping(self) -> bool:
        return (server := self._record.server) is None or server.ping()

    def fileno(self) -> int | None:
        record = self._record
        return record.server.fileno() if record.server and record.dbapi_connection else None

    def close(self) -> None:
        record = self._record
        if record.record_info:
            self._spare_info.append(record.record_info)
        record.close()
        if record.server is not None:
            record.server.await_cancel()


class GreenPool(Pool):
    """Takes ``QueuePool``'s arguments, ``read_timeout``, ``reset_session`` and ``pool_options``."""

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
        reset_session: bool = True,
        **kw: Any,
    ) -> None:
        check_count("pool_size", pool_size)
        check_count("max_overflow", max_overflow, least=-1)
        super().__init__(creator, **kw)
        self._size = pool_size
        self._group = ConnectionGroup(read_timeout, reset_session, guard_writes=False)
        parameters = _parameters_of(creator)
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
        if (seconds := time_to_try_every_host(parameters)) > Options().connect_timeout:
            options["connect_timeout"] = seconds
        self._pool_options: PoolOptions = {**options, **(pool_options or {})}
        self._options = Options.parse(self._pool_options)
        #: The ``record_info`` of closed connections. It belongs to a slot, so new ones take it on.
        self._spare_info: list[Any] = []
        self._origin = describe_place(
            getattr(self._dialect, "name", "database"),
            parameters.get("host") or parameters.get("unix_socket"),
            parameters.get("port"),
            parameters.get("dbname") or parameters.get("database"),
        )
        self._has_connected = False
        self._new_gate()
        on_fork(self, GreenPool._new_gate)
        self.uri_pool = self._new_pool()

    def connect(self) -> PoolProxiedConnection:
        """Check a connection out. Yields if none is ready."""
        proxy: Any = super().connect()
        record = proxy._connection_record
        # Newer than SQLAlchemy's own weak reference, so its callback runs first.
        record.watch = ref(proxy, partial(self._abandon, record))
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
            read_timeout=self._group.read_timeout,
            reset_session=self._group.reset_session,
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
            gate = self._gate
            wait_until(partial(gate.acquire, blocking=False), math.inf)
            try:
                if not self._has_connected:
                    with self._within_connect_timeout():
                        entry = self._new_entry()
                    self._has_connected = True
                    return entry
            finally:
                gate.release()
        return self._new_entry()

    def _new_entry(self) -> _Entry:
        record = _Record(self, connect=False)
        keep_transaction = (
            self._reset_on_return is base.reset_none and not self._group.reset_session
        )
        with suppress(IndexError):
            vars(record)["record_info"] = self._spare_info.pop()
        try:
            record.get_connection()
        except BaseException:
            _Entry(record, self._spare_info, keep_transaction).close()
            raise
        return _Entry(record, self._spare_info, keep_transaction)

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
        record: _Record = token.raw
        record.loan = token, pool
        return record

    def _do_return_conn(self, record: Any) -> None:
        loan, record.loan, record.watch = record.loan, None, None
        if loan is not None:
            token, pool = loan
            pool.restore(token, None)  # if it was cut short, it is invalid already

    def _abandon(self, record: Any, watch: object) -> None:
        """A checked-out connection was collected, though a cursor may still be using it.

        SQLAlchemy would roll back from inside the collector, and lend it again. Here a transaction
        is ended by closing. With none, the cursor may go on, and the pool reclaims the slot.
        """
        token, pool = record.loan
        record.fairy_ref = record.loan = record.watch = None
        server = record.server
        if server is not None and server.fileno() is not None and server.in_transaction():
            pool.discard_soon(token)
        self.dispatch.checkin(None, record)

    def _invalidate(
        self, connection: Any, exception: BaseException | None = None, _checkin: bool = True
    ) -> None:
        """A timeout is no reason to replace the others: each will be made to answer a ping."""
        server = getattr(getattr(connection, "_connection_record", None), "server", None)
        if server is None or not server.waits.met_silence:
            super()._invalidate(connection, exception, _checkin)
        elif _checkin and connection.is_valid:
            connection.invalidate(exception)

    def _should_wrap_creator(self, creator: Any) -> Callable[[Any], Any]:
        """Every connect passes here, including the one that follows a failed pre-ping."""
        create = super()._should_wrap_creator(creator)

        def connect(record: Any) -> Any:
            with self._within_connect_timeout():
                connection = open_connection(partial(create, record), self._group)
            record.pooled = connection
            record.server = connection if isinstance(connection, ServerConnection) else None
            record.is_set_up = False
            return connection.raw

        return connect

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        """The driver's own ``close`` would not wake a waiting greenlet, or stop a statement."""
        pooled = DBAPIConnection.of(connection)
        if isinstance(pooled, ServerConnection) and not pooled.is_quiet():
            pooled.hang_up()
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
        # A gevent lock wakes its waiters through the hub that used it first, which may be at rest.
        self._gate = get_original("_thread", "allocate_lock")()

    def _new_pool(self) -> URIPool[Any]:
        return URIPool(self._origin, self, **self._pool_options)


def uri_pool_of(engine: Engine) -> URIPool[Any]:
    """Return the pool under an engine that was made with ``poolclass=GreenPool``."""
    if not isinstance(engine.pool, GreenPool):
        raise TypeError(f"the engine has a {type(engine.pool).__name__}: pass poolclass=GreenPool")
    return engine.pool.uri_pool


def _parameters_of(creator: Any) -> Mapping[str, Any]:
    """Return what an engine gives its driver. ``create_engine`` does not tell the pool."""
    with suppress(TypeError, ValueError):
        if isinstance(found := inspect.getclosurevars(creator).nonlocals.get("cparams"), Mapping):
            return found
    return {}
