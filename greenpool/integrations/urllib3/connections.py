"""urllib3's connections, which connect within a time limit and end their own loans."""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from functools import cache
from time import monotonic
from typing import Any

import gevent
from urllib3.util import Timeout

from greenpool.core.hubs import FOREVER, post
from greenpool.core.loans import current_error
from greenpool.core.token import Token
from greenpool.integrations.urllib3.contexts import standing_in
from greenpool.integrations.urllib3.exchanges import ExchangeMixin
from greenpool.integrations.urllib3.family import Berth, Family, Lender
from greenpool.integrations.urllib3.hooks import watch_exchanges
from greenpool.integrations.urllib3.sockets import (
    Socket,
    SocketChannel,
    SSLSocket,
    open_socket,
)
from greenpool.integrations.urllib3.support import is_supported
from greenpool.wire import tcp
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


class Pooled(ExchangeMixin):
    """Mixed into one of urllib3's or botocore's connection classes."""

    family: Family
    #: The pool's TLS settings, as they were for the request that made it.
    settings: tuple[Any, ...]

    _loan: tuple[Lender, Token[Berth]] | None = None
    _hub: Any
    _handshake: gevent.Timeout | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Errors hold their connections, and get pickled. The copy is of the stock class."""
        state = {name: value for name, value in vars(self).items() if name not in _OURS}
        return object.__new__, (type(self).__bases__[1],), state

    # The loan

    def move_in(self, lender: Lender, token: Token[Berth]) -> None:
        self._loan = (lender, token)
        self._hub = gevent.get_hub()

    def give_back(self) -> None:
        """End the loan, if there is one, keeping the connection only if it is clean."""
        if self._loan is None:
            return
        if type(current_error()) is GeneratorExit:  # perhaps a dropped stream's finalizer
            self.give_back_soon()
            return
        (lender, token), self._loan = self._loan, None
        try:
            if self._finish():
                token.raw.occupant = self
            else:
                self._leave_to_reader()
        finally:
            lender.restore(token)

    def give_back_soon(self) -> None:
        """Have the pool end the loan and close the connection. Safe in a finalizer."""
        if self._loan is not None:
            (lender, token), self._loan = self._loan, None
            token.raw.occupant = self
            lender.discard_soon(token)

    def hang_up(self) -> None:
        """Close the socket and end the loan. urllib3 still needs what ``close`` would forget."""
        sock, self.sock = self.sock, None
        if self._channel is not None:
            self._channel.close()
        elif sock is not None:
            sock.close()
        self.give_back()

    def is_quiet(self) -> bool:
        return self._exchange is not None and self._exchange.is_fresh()

    def _finish(self) -> bool:
        """Say whether the parser saw a whole, final reply to a whole request, and no more."""
        if self._exchange is None or self.sock is None or not self._exchange.finish():
            return False
        self._file = None
        return True

    def _leave_to_reader(self) -> None:
        """A response that is released early can still be read, so it gets the socket."""
        file, channel = self._file, self._channel
        if channel is None or channel.closed or file is None or file.isclosed():
            self.hang_up()
            return
        weakref.finalize(file, post, self._hub, channel.close).atexit = False
        self.sock = self._file = self._channel = self._exchange = None

    # Connecting

    def connect(self) -> None:
        """Connect as urllib3 does, under the family's limit if the request has none. Yields."""
        asked = self.timeout
        timeout = Timeout.resolve_default_timeout(asked)
        limit = min(self.family.options.connect_timeout, FOREVER)
        self.timeout = limit if timeout is None else timeout
        late = TimeoutError("the handshake timed out")
        self._handshake = gevent.Timeout(max(limit, self.timeout), late)
        self._channel = self._exchange = None
        started = monotonic()
        try:
            with standing_in(self) if hasattr(self, "ssl_context") else nullcontext():
                super().connect()
            self._open_channel(timeout)
        except Exception as error:
            if self._loan is not None:
                self._loan[0].failed_to_connect(error, monotonic() - started)
            raise
        finally:
            self._handshake.close()
            self._handshake = None
            self.timeout = asked
            del late  # its traceback holds this frame
        if self._loan is not None:
            self._loan[0].connected(self._loan[1].raw, monotonic() - started)

    def _new_conn(self) -> Any:
        sock = open_socket(super()._new_conn)
        # Only now: a name may have several addresses, and urllib3 gives each the whole timeout.
        if self._handshake is not None:
            self._handshake.start()
        return sock

    def _open_channel(self, timeout: float | None) -> None:
        if self.sock is not None:
            self.sock.settimeout(timeout)
        outer = getattr(self.sock, "socket", self.sock)
        if not isinstance(outer, (Socket, SSLSocket)):
            return
        self._channel = SocketChannel(self.sock)
        self._exchange = Http1(self._channel, _MAX_HEADER_SIZE)
        if self._loan is not None:
            self._loan[1].raw.local_address = tcp.local_address(outer)

    def close(self) -> None:
        # http.client closes a connection before it reads a body that ends with the connection.
        if self._awaiting_head:
            return
        channel, self._channel, self._exchange = self._channel, None, None
        self._file = self._asked = None
        if channel is not None and self.used:
            channel.close()
        self.used = False
        super().close()
        self.give_back()


_OURS = {*vars(Pooled), *vars(ExchangeMixin), "family", "settings", "_hub"} - {"_response_received"}


@cache
def pooled_connection_class(stock: object) -> type[Pooled] | None:
    """Return the pooled twin of a connection class, or ``None`` if it is not one that we know."""
    if not isinstance(stock, type) or f"{stock.__module__}.{stock.__qualname__}" not in _KNOWN:
        return None
    if stock.__module__.startswith("botocore") and not is_supported(botocore.CONNECTIONS):
        return None
    members = {"_watch": watch_exchanges(stock), "__module__": __name__}
    # The same name, since it shows in urllib3's messages.
    return type(stock.__name__, (Pooled, stock), members)
