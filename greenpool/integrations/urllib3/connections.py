"""urllib3's connections, with a bounded handshake and a short cut for plain exchanges."""

from __future__ import annotations

import http.client
import math
import re
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache, partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import gevent
import urllib3
from urllib3.util import Timeout

from greenpool.core.hubs import FOREVER, post
from greenpool.core.loans import current_error
from greenpool.core.token import Token
from greenpool.integrations.urllib3.contexts import standing_in
from greenpool.integrations.urllib3.family import Berth, Family, Lender
from greenpool.integrations.urllib3.heads import frames, host_field, plain_fields
from greenpool.integrations.urllib3.hooks import Watch, watch_exchanges
from greenpool.integrations.urllib3.responses import FastResponse, HTTPResponse, Replay
from greenpool.integrations.urllib3.sockets import (
    Socket,
    SocketChannel,
    SSLSocket,
    open_socket,
)
from greenpool.integrations.urllib3.support import is_supported
from greenpool.wire import tcp
from greenpool.wire.errors import BadReply, NoReply
from greenpool.wire.http1 import JOIN_LIMIT, Http1, asks_to_close
from greenpool.wire.http1_reply import Http1Reply
from greenpool.wire.private import botocore

if TYPE_CHECKING:
    from urllib3.connection import HTTPConnection as _Stock
else:
    _Stock = object

_KNOWN = {
    "urllib3.connection.HTTPConnection",
    "urllib3.connection.HTTPSConnection",
    "botocore.awsrequest.AWSHTTPConnection",
    "botocore.awsrequest.AWSHTTPSConnection",
}
#: What ``http.client`` and urllib3 hold between exchanges.
_IDLE = {
    "_HTTPConnection__state": "Idle",
    "_HTTPConnection__response": None,
    "_response_options": None,
}
#: ``http.client`` takes a hundred lines of 64 KiB.
_MAX_HEADER_SIZE = 100 * 64 * 1024

_is_interim = re.compile(rb"HTTP/\S+\s+1(?!01)\d\d\s").match


class Pooled(_Stock):
    """Mixed into one of urllib3's or botocore's connection classes."""

    family: Family
    #: The pool's TLS settings, as they were for the request that made it.
    settings: tuple[Any, ...]
    #: It has carried a request since it connected.
    used = False
    #: What bounds each wait to send, for a request that has no connect timeout.
    send_timeout: float | None = None

    _watch: Watch
    _loan: tuple[Lender, Token[Berth]] | None = None
    _hub: Any
    _exchange: Http1 | None = None
    _channel: SocketChannel | None = None
    _host_field = ""
    _awaiting_head = False
    _handshake: gevent.Timeout | None = None
    #: Nothing has asked to see this exchange go through ``http.client``.
    _unhooked = False
    #: The head that urllib3 sent, in lower case, and how many bytes followed it.
    _head: str | None = None
    _body_length = 0.0
    #: botocore sets this when it reads a status line in place of "100 Continue".
    _response_received = False
    #: What the reply to the last request will need.
    _asked: dict[str, Any] | None = None
    #: The body of the reply that is being read.
    _file: Any = None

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
        return self._channel is not None and self._channel.is_quiet()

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

    # The exchange

    def request(  # type: ignore[override]
        self,
        method: str,
        url: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        *,
        chunked: bool = False,
        **options: Any,
    ) -> None:
        """Send a request: a plain one directly, and any other as urllib3 frames it. May yield.

        As on stock code, all of it is sent before any of the reply is read. A server that answers
        early may still want the body, and expect the next request on the same connection.
        """
        self._unhooked = (
            self._watch.untouched()
            and self.response_class is http.client.HTTPResponse
            and not self.debuglevel
            and self._http_vsn == 11  # type: ignore[attr-defined]
        )
        data = body.encode() if type(body) is str else body
        fields = None
        if self._unhooked and not chunked and (data is None or type(data) is bytes):
            host = self._host_field or self._find_host_field()
            fields = plain_fields(method, url, host, headers or {}, data)
        limited = self.timeout is None and self.send_timeout is not None
        if self.sock is None and (fields is not None or limited):
            self.connect()
        if limited:
            self.timeout = self.send_timeout
        self.used = True
        self._file = None
        self._asked = {**options, "request_method": method, "request_url": url}
        exchange, channel = self._exchange, self._channel
        if fields is None or exchange is None or channel is None:
            self._stock_request(method, url, body, headers, chunked=chunked, **options)
            return
        if channel.sock.timeout != self.timeout:
            self.sock.settimeout(self.timeout)
        head = exchange.begin(method, url, fields, math.inf)
        if data is None or len(data) <= JOIN_LIMIT:
            channel.send_all(head + data if data else head)
        else:
            channel.send_all(head)
            channel.send_all(data)
        exchange.sent = not ("lose" in fields and asks_to_close(fields))

    def send(self, data: Any) -> None:
        """Send a piece of a request that urllib3 frames, and keep count. May yield."""
        is_bytes = type(data) is bytes
        if self._head is None and is_bytes:
            self._head = data.decode("latin-1").lower()
        else:
            self._body_length += len(data) if is_bytes else _size_of(data)
        channel = self._channel
        if is_bytes and self._unhooked and channel is not None and not self._response_received:
            channel.send_all(data)
        else:
            super().send(data)

    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        """Wait for the reply. Yields."""
        options, self._asked = self._asked, None
        exchange, channel = self._exchange, self._channel
        if options is None or exchange is None or channel is None:
            return self._stock_response(self.response_class)
        if channel.sock.timeout != self.timeout:
            self.sock.settimeout(self.timeout)
        if not self._unhooked:
            return self._stock_response(partial(self._await_response, self.response_class))
        if self._response_options is not None:  # http.client sent it, and expects to read the reply
            vars(self).update(_IDLE)
        reply, heard = self._receive()
        if reply is None or not (reply.keep_alive or reply.head.encode("latin-1") in heard):
            return self._second_opinion(heard, **options)
        response = FastResponse.of(reply, channel.close, channel.sock, **options)
        response.version_string = "HTTP/1.1"  # urllib3 gives the request's
        self._file = response._original_response
        return response

    def _stock_request(self, method: str, url: str, *args: Any, **options: Any) -> None:
        self._head, self._body_length = None, 0
        whole = False
        try:
            super().request(method, url, *args, **options)
            whole = not self._response_received
        finally:
            head: str = self._head or ""
            # Whoever asks for another protocol looks for http.client's file, to take the socket.
            if self._response_received or method == "CONNECT" or "\nupgrade:" in head:
                self._unhooked = False
            if (exchange := self._exchange) is not None:
                exchange.begin(method, "/", "", math.inf)
                exchange.sent = (
                    whole and frames(head, self._body_length) and not asks_to_close(head)
                )

    def _receive(self) -> tuple[Http1Reply | None, bytes]:
        """Return the final reply, unless the parser refuses it, and all that was read. Yields."""
        exchange, channel = self._exchange, self._channel
        assert exchange is not None and channel is not None
        heard = channel.heard = []
        try:
            reply = exchange.receive()
        except NoReply as error:
            text = "Remote end closed connection without response"
            raise error.__cause__ or http.client.RemoteDisconnected(text) from None
        except BadReply as error:
            if error.__cause__ is not None:  # a reset, which a second read would not see
                raise error.__cause__ from None
            reply = None
        finally:
            channel.heard = None
        return reply, b"".join(heard)

    def _await_response(self, kind: Any, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
        """Stand in for ``response_class``, so that a tracer's span covers the wait. Yields."""
        reply, heard = (None, b"") if self._response_received else self._receive()
        assert self._channel is not None
        return Replay(self.sock, self._channel, heard, reply).open_response(kind, *args, **kwargs)

    def _second_opinion(
        self, heard: bytes, request_method: str, request_url: str, **options: Any
    ) -> urllib3.HTTPResponse:
        """Let ``http.client`` accept or refuse a reply that breaks the rules. May yield."""
        self.send = lambda data: None  # type: ignore[method-assign]
        try:
            super().request(request_method, request_url, **options)  # only to put it in step
        finally:
            del self.send
        assert self._channel is not None and self._exchange is not None
        self._exchange.sent = False
        replay = Replay(self.sock, self._channel, heard, None)
        return self._stock_response(partial(replay.open_response, self.response_class))

    def _stock_response(self, make: Any) -> urllib3.HTTPResponse:
        """Have urllib3 make the response, around the ``http.client`` one that ``make`` gives."""
        usual, self.response_class = self.response_class, make
        self._awaiting_head = self._channel is not None
        try:
            response = super().getresponse()
        finally:
            self._awaiting_head = False
            self.response_class = usual
        vars(self).update(_IDLE)
        self._file = response._original_response
        if type(response) is urllib3.HTTPResponse:
            response.__class__ = HTTPResponse
        return response

    def _find_host_field(self) -> str:
        host, port = self.host, self.port
        if self._tunnel_host:
            host, port = self._tunnel_host, self._tunnel_port or port
        self._host_field = host_field(host, port, self.default_port)
        return self._host_field

    def _is_100_continue_status(self, line: bytes) -> bool:
        """botocore asks this, and would take any other interim reply for the final one."""
        return bool(_is_interim(line))

    def _consume_headers(self, file: Any) -> None:
        """botocore skips an interim reply with this. Its own never stops if the server hangs up."""
        http.client.parse_headers(file)
        if self._channel is not None:
            self._channel.was_bypassed = True


_OURS = {*vars(Pooled), "family", "settings", "_hub"} - {"_response_received"}


def _size_of(data: Any) -> float:
    try:
        return memoryview(data).nbytes
    except TypeError:  # a file or an iterable, which http.client also takes
        return math.nan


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
