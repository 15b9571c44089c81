"""urllib3's pools, with greenpool in place of their queues."""

import math
import re
import socket
from contextvars import ContextVar
from copy import copy
from functools import cache
from operator import attrgetter
from time import monotonic
from typing import TYPE_CHECKING, Any

from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, Timeout, connectionpool
from urllib3.exceptions import (
    ClosedPoolError,
    ConnectTimeoutError,
    EmptyPoolError,
    NewConnectionError,
)

from greenpool.core.errors import BorrowTimeout, PoolClosed, PoolFull
from greenpool.core.options import PoolOptions
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.integrations.urllib3.connections import (
    ConnectionMixin,
    Holder,
    HolderMaker,
    pooled_connection_class,
)
from greenpool.integrations.urllib3.contexts import can_proxy_contexts, is_plain
from greenpool.integrations.urllib3.family import Family
from greenpool.integrations.urllib3.hooks import dialing, queueing
from greenpool.integrations.urllib3.queues import QueueView, close_idle
from greenpool.integrations.urllib3.sockets import REAL_SOCKETS
from greenpool.wire.contexts import file_versions
from greenpool.wire.http1 import PEER_GONE
from greenpool.wire.messages import IDEMPOTENT
from greenpool.wire.origins import DEFAULT_PORTS

if TYPE_CHECKING:
    _Stock = HTTPConnectionPool
else:
    _Stock = object

#: A subclass that has its own version of one of these stays on stock code.
_SEAMS = frozenset({"_get_conn", "_put_conn", "_new_conn", "_make_request", "QueueCls", "pool"})
#: What requests and botocore change on a pool before each request. The files come first.
_MUTABLE = ("ca_certs", "ca_cert_dir", "cert_file", "key_file", "cert_reqs")
#: The rest of a pool's TLS settings. Programs reach them by replacing the adapter's methods.
_FIXED = (
    "assert_fingerprint",
    "assert_hostname",
    "key_password",
    "ssl_maximum_version",
    "ssl_minimum_version",
    "ssl_version",
)

#: Methods that change nothing on the server (RFC 9110, section 9.2.1).
_SAFE = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})

_STOCK_MODULE = vars(connectionpool)
_MAKER = HolderMaker()

_settings_of = attrgetter(*_MUTABLE)
_fixed_settings_of = attrgetter(*_FIXED)
_logs_in = re.compile(r"authorization: *(?:b['\"])?(?:ntlm|negotiate|kerberos)\b", re.I).search

#: ``urlopen`` works out a request's timeout just before ``_get_conn``, but does not pass it.
_timeout: ContextVar[Timeout] = ContextVar("timeout")
#: The last ``_get_conn`` left the stock queue alone, so it must not get a ``None`` in return.
_bypassed = ContextVar("bypassed", default=False)


class PoolMixin(_Stock):
    """Mixed into a pool class. Whatever greenpool cannot carry goes to the stock methods."""

    _family: Family
    #: How long a connection that other pools may use can be idle. 0: there are none.
    _shared_idle = 0.0
    _own: URIPool[Holder] | None = None

    @property
    def pool(self) -> Any:
        queue = vars(self)["pool"]
        return queue if queue is None or self._own is None else QueueView(queue, self._own)

    @pool.setter
    def pool(self, queue: Any) -> None:
        vars(self)["pool"] = queue

    def close(self) -> None:
        super().close()
        if self._own is not None:
            self._own.close()

    def _get_timeout(self, timeout: Any) -> Timeout:
        last = _timeout.get(None)
        if last is not None and timeout is last and last._start_connect is None:
            return last  # a copy already, and not yet used
        resolved = super()._get_timeout(timeout)
        limit = self._family.read_timeout
        if limit < math.inf and resolved.total is None and resolved.read_timeout is None:
            resolved = Timeout(connect=resolved.connect_timeout, read=limit)
        _timeout.set(resolved)
        return resolved

    def _get_conn(self, timeout: float | None = None) -> Any:
        kind = self._connection_class()
        _bypassed.set(kind is not None)
        if kind is None:
            return super()._get_conn(timeout)
        # Borrowing may yield, and another request may change these meanwhile.
        settings = _settings_of(self) if isinstance(self, HTTPSConnectionPool) else ()
        if self._shared_idle and not dialing.untouched():
            self._shared_idle = 0.0  # the program expects to see this call's connect
        while True:
            pool, token = self._borrow(settings, timeout)
            connection = token.raw.connection
            if connection is None or connection.settings == settings:
                break
            pool.discard(token)
        if connection is None:
            try:
                connection = self._new_connection(kind, settings)
            except BaseException:
                pool.restore(token)
                raise
        connection.begin_loan(pool, token)
        return connection

    def _put_conn(self, conn: Any) -> None:
        if isinstance(conn, ConnectionMixin):
            conn.end_loan()
        # After a failure, ``None`` comes back for our connections too, and for none at all.
        elif conn is not None or self.pool is None or not (_bypassed.get() or self.pool.full()):
            super()._put_conn(conn)

    def _prepare_proxy(self, conn: Any) -> None:
        try:
            super()._prepare_proxy(conn)
        except BaseException:
            if isinstance(conn, ConnectionMixin):
                conn.hang_up()
            raise

    def _make_request(self, conn: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(conn, ConnectionMixin):
            return super()._make_request(conn, method, url, *args, **kwargs)
        if self._family.read_timeout < math.inf:
            timeout = self._get_timeout(kwargs.get("timeout", Timeout.DEFAULT_TIMEOUT))
            conn.send_timeout = timeout.read_timeout if timeout.total is None else None
        try:
            if self._shared_idle:
                self._prepare_shared(conn, method, **kwargs)
            reused = conn.used
            try:
                response = super()._make_request(conn, method, url, *args, **kwargs)
            except PEER_GONE:
                if not (reused and self._shared_idle):
                    raise
            else:
                # Some servers send a 408 as they close an idle connection.
                stale = response.status == 408 and reused and not args
                if not (stale and _can_resend(method, kwargs.get("body"), IDEMPOTENT)):
                    return response
                response._connection = None  # type: ignore[attr-defined]
            self._renew(conn, kwargs.get("timeout"))
            return super()._make_request(conn, method, url, **kwargs)
        except BaseException:
            conn.hang_up()
            raise

    def _prepare_shared(self, conn: ConnectionMixin, method: str, **kwargs: Any) -> None:
        """The caller expects a new connection, so give it one unless a used one will do."""
        fields = (*(kwargs.get("headers") or {}).items(), *self.proxy_headers.items())
        if _logs_in("\n".join([f"{name}: {value}" for name, value in fields])):
            # These schemes log the connection in, over several requests. It is this pool's alone.
            self._shared_idle = 0.0
        elif not conn.used or _can_resend(method, kwargs.get("body"), _SAFE):
            return
        self._renew(conn, kwargs.get("timeout"))

    def _renew(self, conn: ConnectionMixin, timeout: Timeout | None) -> None:
        """Close ``conn``, and give it a new loan in which to connect again. May yield."""
        tunnelled = conn.proxy_is_tunneling
        conn.hang_up()
        conn.close()
        conn.begin_loan(*self._borrow(conn.settings, None, fresh=True))
        if tunnelled:
            conn.timeout = (timeout or self.timeout).connect_timeout  # type: ignore[assignment]
            try:
                self._prepare_proxy(conn)
            except OSError as error:
                self._raise_timeout(error, str(self.proxy), conn.timeout)
                raise

    def _connection_class(self) -> type[ConnectionMixin] | None:
        """Return the class of our connections, or ``None`` if this request is not for us."""
        if self._family.undone:
            if Family.installed is None:
                return None
            self._family, self._shared_idle = Family.installed, 0.0
            vars(self).pop("_own", None)
        closed = vars(self)["pool"] is None
        if closed or socket.socket not in REAL_SOCKETS or not queueing.untouched():
            return None
        if getattr(self._new_conn, "__globals__", None) is not _STOCK_MODULE:
            return None
        kind = pooled_connection_class(self.ConnectionCls)
        if kind is not None and self.scheme == "https":
            if not can_proxy_contexts(self.ConnectionCls):
                return None
            outer = self.proxy_config and self.proxy_config.ssl_context
            if not (is_plain(self.conn_kw.get("ssl_context")) and (not outer or is_plain(outer))):
                return None
        return kind

    def _backing_pool(self, settings: tuple[Any, ...]) -> URIPool[Holder]:
        """Return the greenpool pool that stands in for the queue."""
        family = self._family
        if self._shared_idle:
            origin = self._origin()
            route = (repr(self.conn_kw), *self.proxy_headers.items())
            if settings:
                route += _fixed_settings_of(self)
            key = (origin, route, settings, file_versions(*settings[:4]))
            idle = min(self._shared_idle, family.options.idle_timeout)
            return family.shared_pool(key, origin, _MAKER, idle_timeout=idle)
        if self._own is None:
            cap = self.pool.maxsize if self.block and self.pool is not None else 0
            options: PoolOptions = {"max_size": cap} if 0 < cap < family.options.max_size else {}
            own = family.new_pool(self._origin(), _MAKER, **options)
            # Of threads that get here together, only one may succeed, or each would have a cap.
            return vars(self).setdefault("_own", own)  # type: ignore[no-any-return]
        return self._own

    def _origin(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        usual = self.port in (None, DEFAULT_PORTS.get(self.scheme))
        return f"{self.scheme}://{host}" if usual else f"{self.scheme}://{host}:{self.port}"

    def _borrow(
        self, settings: tuple[Any, ...], pool_timeout: float | None, fresh: bool = False
    ) -> tuple[URIPool[Holder], Token[Holder]]:
        """Borrow, and fail with the error that urllib3's callers are ready for. May yield."""
        try:
            pool = self._backing_pool(settings)
            if pool.max_size == math.inf:
                return pool, pool.borrow(math.inf, None, None, fresh)
            return pool, _queue_for(pool, pool_timeout, self._family.options.borrow_timeout, fresh)
        except PoolClosed:
            raise ClosedPoolError(self, "Pool is closed.") from None
        except PoolFull as error:
            raise NewConnectionError(self, str(error)) from error  # type: ignore[arg-type]
        except BorrowTimeout as error:
            if pool_timeout is None:
                # Without the pool, which could not be pickled.
                raise ConnectTimeoutError(None, str(error)) from error
            text = "Pool is empty and a new connection can't be opened due to blocking mode."
            raise EmptyPoolError(self, text) from error

    def _new_connection(
        self, kind: type[ConnectionMixin], settings: tuple[Any, ...]
    ) -> ConnectionMixin:
        maker = self
        if settings:
            maker = copy(self)  # whose settings no other request can change
            vars(maker).update(zip(_MUTABLE, settings, strict=True))
            self.num_connections += 1
        connection: Any = maker._new_conn()
        connection.__class__ = kind
        connection.connect_limit = self._family.options.connect_timeout
        connection.settings = settings
        return connection  # type: ignore[no-any-return]


def _can_resend(method: str, body: object, methods: frozenset[str]) -> bool:
    return method in methods and (body is None or isinstance(body, (bytes, str)))


def _queue_for(
    pool: URIPool[Holder], asked: float | None, limit: float, fresh: bool
) -> Token[Holder]:
    """Borrow within ``asked`` seconds, or else the request's connect timeout. May yield."""
    request = _timeout.get(None)
    if asked is None and request is not None:
        asked = Timeout.resolve_default_timeout(request.connect_timeout)
    seconds = limit if asked is None else min(float(asked), limit)
    if request is None or not isinstance(request.total, (int, float)):
        return pool.borrow(timeout=seconds, fresh=fresh)
    deadline = monotonic() + request.total
    token = pool.borrow(timeout=seconds, deadline=deadline, fresh=fresh)
    request.total = max(deadline - monotonic(), 0.001)
    return token


@cache
def _pooled_class(stock: type) -> type | None:
    theirs = set(stock.__mro__) - set(HTTPSConnectionPool.__mro__)
    if any(_SEAMS.intersection(vars(kind)) for kind in theirs):
        return None
    # The same name, since it shows in urllib3's messages.
    return type(stock.__name__, (PoolMixin, stock), {"__module__": __name__})


def adopt(pool: Any, family: Family, shared_idle: float = 0.0) -> Any:
    """Put a urllib3 pool on greenpool, if it can be and is not yet, and return it.

    The object stays the same, because managers and responses may hold it already.
    """
    if isinstance(pool, PoolMixin) or not family.supported:
        return pool
    kind = _pooled_class(type(pool))  # type: ignore[arg-type]
    if kind is not None:
        queue = pool.pool
        pool._family = family
        pool._shared_idle = shared_idle
        pool.__class__ = kind
        if any(list(getattr(queue, "queue", ()))):
            close_idle(queue)
    return pool
