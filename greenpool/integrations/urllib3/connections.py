"""urllib3's connections, which connect within a time limit and end their own loans."""

import sys
import weakref
from contextlib import nullcontext
from functools import cache
from time import monotonic
from typing import Any

import gevent
from urllib3.util import Timeout

from greenpool.core.connection import Connection
from greenpool.core.token import Token
from greenpool.core.uri_pool import URIPool
from greenpool.hubs import FOREVER
from greenpool.integrations.urllib3.contexts import context_proxies
from greenpool.integrations.urllib3.exchanges import ExchangeMixin
from greenpool.integrations.urllib3.hooks import watch_exchanges
from greenpool.integrations.urllib3.sockets import Socket, SocketChannel, SSLSocket, open_socket
from greenpool.integrations.urllib3.support import is_supported
from greenpool.wire import tcp
from greenpool.wire.error_queue import isolate
from greenpool.wire.http1 import Http1
from greenpool.wire.private import botocore

_KNOWN = {
    "urllib3.connection.HTTPConnection",
    "urllib3.connection.HTTPSConnection",
    "botocore.awsrequest.AWSHTTPConnection",
    "botocore.awsrequest.AWSHTTPSConnection",
}
#: ``http.client`` takes a hundred lines of 64 KiB.
_MAX_HEADER_SIZE = 100 * 64 * 1024


class Holder(Connection["Holder"]):
    """What the pool sees of one of urllib3's connections. Its first borrower puts one in it.

    Connecting in the caller's greenlet keeps urllib3's timeouts, errors and hooks as they are.
    """

    deferred = movable = True
    #: ``None`` during a loan too: the connection holds the token, so that a dropped one is missed.
    connection: ConnectionMixin | None = None

    def lend(self) -> Holder:
        return self

    def is_open(self) -> bool:
        if self.connection is None:
            return True
        exchange = self.connection._exchange
        return exchange is not None and exchange.is_fresh()

    def move(self) -> None:
        if self.connection is not None and self.connection._channel is not None:
            self.connection._channel.move()

    def reset(self, raw: Holder, error: BaseException | None) -> bool:
        return self.connection is not None

    def fileno(self) -> int | None:
        sock = None if self.connection is None else self.connection.sock
        return None if sock is None else int(sock.fileno())

    def close(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()


class HolderMaker:
    deferred = True

    def make_connection(self, uri: str) -> Holder:
        return Holder()


class ConnectionMixin(ExchangeMixin):
    """Mixed into one of urllib3's or botocore's connection classes."""

    #: The pool's TLS settings, as they were for the request that made it.
    settings: tuple[Any, ...] = ()
    #: The connect timeout of a request that has none.
    connect_limit = FOREVER

    _loan: tuple[URIPool[Holder], Token[Holder]] | None = None
    _handshake: gevent.Timeout | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Errors hold their connections, and get pickled. The copy is of the stock class."""
        state = {name: value for name, value in vars(self).items() if name not in _OURS}
        return object.__new__, (type(self).__bases__[1],), state

    # The loan

    def begin_loan(self, pool: URIPool[Holder], token: Token[Holder]) -> None:
        token.raw.connection = None
        self._loan = (pool, token)

    def end_loan(self) -> None:
        """End the loan, if there is one, keeping the connection only if it is clean. May yield."""
        if self._loan is None:
            return
        if type(sys.exception()) is GeneratorExit:  # perhaps a dropped stream's finalizer
            self.discard_soon()
            return
        (pool, token), self._loan = self._loan, None
        try:
            if self._exchange is not None and self.sock is not None and self._exchange.finish():
                self._file = None
                token.raw.connection = self
            else:
                self._leave_to_reader()
        finally:
            pool.restore(token)

    def discard_soon(self) -> None:
        """Have the pool end the loan and close the connection. Safe in a finalizer."""
        if self._loan is not None:
            (pool, token), self._loan = self._loan, None
            token.raw.connection = self
            pool.discard_soon(token)

    def hang_up(self) -> None:
        """Close the socket and end the loan. urllib3 still needs what ``close`` would forget."""
        self._close_socket()
        self.end_loan()

    def close(self) -> None:
        # http.client closes a connection before it reads a body that ends with the connection.
        if self._awaiting_head:
            return
        self._close_socket()
        self._file = self._asked = None
        self.used = False
        super().close()
        self.end_loan()

    def _leave_to_reader(self) -> None:
        """A response that is released early can still be read, so it gets the socket."""
        file, channel = self._file, self._channel
        if channel is not None and not (channel.closed or file is None or file.isclosed()):
            weakref.finalize(file, channel.close).atexit = False
            self.sock = self._file = self._channel = None
        self._close_socket()

    def _close_socket(self) -> None:
        socket_or_channel = self._channel or self.sock
        self.sock = self._channel = self._exchange = None
        if socket_or_channel is not None:
            socket_or_channel.close()

    # Connecting

    def connect(self) -> None:
        """Connect as urllib3 does, and tell the pool how that went. Yields."""
        while True:
            started = monotonic()
            try:
                self._connect_in_time()
                break
            except Exception as error:
                if not (self._loan and self._loan[1].connect_failed(error, monotonic() - started)):
                    raise
                self._close_socket()  # the process was out of descriptors, and now has some
        if self._loan is not None:
            token = self._loan[1]
            if self._channel is not None:
                token.raw.local_address = tcp.local_address(self._channel.sock)
            token.raw.connection = self  # for a moment, so that the pool can see its descriptor
            try:
                token.connected(monotonic() - started)
            finally:
                token.raw.connection = None

    def _connect_in_time(self) -> None:
        asked = self.timeout
        timeout = Timeout.resolve_default_timeout(asked)
        limit = min(self.connect_limit, FOREVER)
        self.timeout = limit if timeout is None else timeout
        late = TimeoutError("the handshake timed out")
        secure = hasattr(self, "ssl_context")
        if secure or self._tunnel_host:
            self._handshake = gevent.Timeout(max(limit, self.timeout), late)
        self._channel = self._exchange = None
        try:
            with context_proxies(self) if secure else nullcontext():
                super().connect()
        finally:
            if self._handshake is not None:
                self._handshake.close()
            self._handshake = None
            self.timeout = asked
            del late  # its traceback holds this frame
        if self.sock is not None:
            self.sock.settimeout(timeout)
            isolate(self.sock)  # which a context of the program's own has not seen to
        if isinstance(getattr(self.sock, "socket", self.sock), (Socket, SSLSocket)):
            self._channel = SocketChannel(self.sock)
            self._exchange = Http1(self._channel, _MAX_HEADER_SIZE)

    def _new_conn(self) -> Any:
        sock = open_socket(super()._new_conn)
        # Only now: a name may have several addresses, and urllib3 gives each the whole timeout.
        if self._handshake is not None:
            self._handshake.start()
        return sock


_OURS = {*vars(ConnectionMixin), *vars(ExchangeMixin)} - {"_response_received"}


@cache
def pooled_connection_class(stock: object) -> type[ConnectionMixin] | None:
    """Return the pooled twin of a connection class, or ``None`` if it is not one that we know."""
    if not isinstance(stock, type) or f"{stock.__module__}.{stock.__qualname__}" not in _KNOWN:
        return None
    if stock.__module__.startswith("botocore") and not is_supported(botocore.CONNECTIONS):
        return None
    members = {"_watch": watch_exchanges(stock), "__module__": __name__}
    # The same name, since it shows in urllib3's messages.
    return type(stock.__name__, (ConnectionMixin, stock), members)
