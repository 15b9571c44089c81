"""urllib3's connections, with a bounded handshake and a short cut for plain exchanges."""

from __future__ import annotations

import http.client
import math
import re
import weakref
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import gevent
import urllib3
from urllib3.util import SKIP_HEADER, Timeout
from urllib3.util.request import body_to_chunks

from greenpool.core.hubs import FOREVER, post
from greenpool.core.loans import current_error
from greenpool.core.token import Token
from greenpool.integrations.urllib3.contexts import standing_in
from greenpool.integrations.urllib3.family import Berth, Family, Lender
from greenpool.integrations.urllib3.hooks import Hooks
from greenpool.integrations.urllib3.responses import FastResponse, HTTPResponse, replaying
from greenpool.integrations.urllib3.sockets import (
    Socket,
    SocketChannel,
    SSLSocket,
    cooperative,
    take_over,
)
from greenpool.makers.http_base import as_bytes
from greenpool.wire import tcp
from greenpool.wire.errors import BadReply, NoReply, TooLarge
from greenpool.wire.http1 import JOIN_LIMIT, Http1, asks_to_close
from greenpool.wire.messages import MAX_HEADER_SIZE, field_line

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
_USER_AGENT = f"User-Agent: python-urllib3/{urllib3.__version__}\r\n"  # type: ignore[attr-defined]
_PLAIN_METHODS = frozenset({"GET", "POST", "PUT", "DELETE", "HEAD", "PATCH", "OPTIONS"})

_is_plain_target = re.compile(r"/[\x21-\x7e]*").fullmatch
_find_special = re.compile(r"\n(?:transfer-encoding|expect|upgrade):").search


class Pooled(_Stock):
    """Mixed into one of urllib3's or botocore's connection classes."""

    family: Family
    #: The pool's TLS settings, as they were for the request that made it.
    settings: tuple[Any, ...]
    #: It has carried a request since it connected.
    used = False

    _hooks: Hooks
    _loan: tuple[Lender, Token[Berth]] | None = None
    _hub: Any
    _exchange: Http1 | None = None
    _channel: SocketChannel | None = None
    _host_field = ""
    _awaiting_head = False
    _handshake: gevent.Timeout | None = None
    #: What the reply to a request that took the short cut will need.
    _asked: dict[str, Any] | None = None
    #: The body of the last reply. ``None`` between a request and its reply.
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
        file, exchange = self._file, self._exchange
        if exchange is None or self.sock is None or (self.used and file is None):
            return False
        if isinstance(file, http.client.HTTPResponse) and (file.length or not file.isclosed()):
            return False
        if not exchange.finish():
            return False
        self._file = _NOTHING
        return True

    def _leave_to_reader(self) -> None:
        """A response that is released early can still be read, so it gets the socket."""
        file, channel = self._file, self._channel
        if channel is None or channel.closed or file is None or file is _NOTHING or file.isclosed():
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
        dial = cooperative(super()._new_conn)
        sock = take_over(dial(), self.family.read_timeout, self.socket_options)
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
        self._channel = SocketChannel(self.sock, self.family.read_timeout)
        self._exchange = Http1(self._channel, MAX_HEADER_SIZE)
        if self._loan is not None:
            self._loan[1].raw.local_address = tcp.local_address(outer)

    def close(self) -> None:
        channel, self._channel, self._exchange = self._channel, None, None
        file, self._file, self._asked = self._file, None, None
        self.used = False
        if channel is not None and file is not None:
            channel.close()
        super().close()
        # http.client closes a connection before it reads a body that ends with the connection.
        if not self._awaiting_head:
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
        """Send a request: a plain one directly, and any other through ``http.client``."""
        plain = not chunked and self._hooks.are_absent(self)
        data = body.encode() if plain and type(body) is str else body
        fields = self._plain_fields(method, url, data, headers or {}) if plain else None
        limited = self.timeout is None and self.family.read_timeout < math.inf
        if self.sock is None and (fields is not None or limited):
            self.connect()
        if limited:
            self.timeout = self.family.read_timeout
        self.used = True
        self._file = self._asked = None
        exchange, channel = self._exchange, self._channel
        if fields is None or exchange is None or channel is None:
            super().request(method, url, body, headers, chunked=chunked, **options)
            return
        if channel.sock.timeout != self.timeout:
            self.sock.settimeout(self.timeout)
        channel.heard = []
        head = exchange.begin(method, url, fields, math.inf)
        if data is None or (type(data) is bytes and len(data) <= JOIN_LIMIT):
            whole = exchange.write(head + data if data else head)
        else:
            chunks = body_to_chunks(data, method, self.blocksize).chunks or ()
            whole = _write_all(exchange, head, chunks, fields)
        exchange.sent = whole and not ("lose" in fields and asks_to_close(fields))
        options["request_method"] = method
        options["request_url"] = url
        self._asked = options

    def getresponse(self) -> urllib3.HTTPResponse:  # type: ignore[override]
        """Wait for the reply. Yields."""
        options, self._asked = self._asked, None
        exchange, channel = self._exchange, self._channel
        if options is None or exchange is None or channel is None:
            return self._stock_response()
        if channel.sock.timeout != self.timeout:
            self.sock.settimeout(self.timeout)
        try:
            reply = exchange.receive()
        except NoReply as error:
            text = "Remote end closed connection without response"
            raise error.__cause__ or http.client.RemoteDisconnected(text) from None
        except (BadReply, TooLarge):
            reply = None
        finally:
            heard, channel.heard = channel.heard, None
        if reply is None or not reply.keep_alive:
            data = b"".join(heard or ())
            if reply is None or reply.head.encode("latin-1") not in data:  # it was tidied
                return self._second_opinion(data, **options)
        response = FastResponse.of(reply, channel.close, channel.sock, **options)
        response.version_string = "HTTP/1.1"  # urllib3 gives the request's
        self._file = response._original_response
        return response

    def _stock_response(self) -> urllib3.HTTPResponse:
        self._awaiting_head = True
        try:
            response = super().getresponse()
        finally:
            self._awaiting_head = False
        self._file = response._original_response
        if type(response) is urllib3.HTTPResponse:
            response.__class__ = HTTPResponse
        return response

    def _second_opinion(
        self, heard: bytes, request_method: str, request_url: str, **options: Any
    ) -> urllib3.HTTPResponse:
        """Let ``http.client`` accept or refuse a head that breaks the rules. Yields.

        The exchange stays unfinished, so the connection is not used again.
        """
        self.send = lambda data: None  # type: ignore[method-assign]
        self.response_class = partial(replaying, heard)  # type: ignore[assignment]
        try:
            super().request(request_method, request_url, **options)  # only to put it in step
            return self._stock_response()
        finally:
            del self.send, self.response_class

    def _plain_fields(
        self, method: str, url: str, body: Any, headers: Mapping[str, str]
    ) -> str | None:
        """Return the fields as urllib3 would send them, or ``None`` if it has to decide."""
        if not (method in _PLAIN_METHODS and _is_plain_target(url)):
            return None
        try:
            given = "".join([field_line(name, value) for name, value in headers.items()])
        except (TypeError, ValueError):
            return None
        lowered = "\n" + given.lower()
        if given and (SKIP_HEADER in given or _find_special(lowered)):
            return None
        own = ""
        if "\nhost:" not in lowered and not (own := self._host_field or self._find_host_field()):
            return None
        if "\naccept-encoding:" not in lowered:
            own += "Accept-Encoding: identity\r\n"
        if body is not None and type(body) is not bytes:
            if "\ncontent-length:" not in lowered:
                return None
        elif "\ncontent-length:" in lowered:
            if f"\ncontent-length: {len(body or b'')}\r" not in lowered:
                return None
        elif body is not None or method != "GET":
            length = body_to_chunks(body, method, 1).content_length
            own += "" if length is None else f"Content-Length: {length}\r\n"
        return own + given if "\nuser-agent:" in lowered else own + _USER_AGENT + given

    def _find_host_field(self) -> str:
        host, port = self.host, self.port
        if self._tunnel_host:
            host, port = self._tunnel_host, self._tunnel_port or port
        if host.isascii() and host.isprintable() and not any(mark in host for mark in " %["):
            name = f"[{host}]" if ":" in host else host
            ending = "" if port == self.default_port else f":{port}"
            self._host_field = f"Host: {name}{ending}\r\n"
        return self._host_field


#: In place of the last reply's body, once that is done with.
_NOTHING = object()
_OURS = {*vars(Pooled), "family", "settings", "_hub"}


def _write_all(exchange: Http1, head: bytes, chunks: Iterable[Any], fields: str) -> bool:
    """Send a request, and say whether the server got just the body that it was promised."""
    if not exchange.write(head):
        return False
    length = 0
    for chunk in as_bytes(chunks):
        length += len(chunk)
        if not exchange.write(chunk):
            return False
    return f"\ncontent-length: {length}\r" in f"\n{fields.lower()}"


@cache
def pooled_connection_class(stock: object) -> type[Pooled] | None:
    """Return the pooled twin of a connection class, or ``None`` if it is not one that we know."""
    if not isinstance(stock, type) or f"{stock.__module__}.{stock.__qualname__}" not in _KNOWN:
        return None
    # The same name, since it shows in urllib3's messages.
    return type(stock.__name__, (Pooled, stock), {"_hooks": Hooks(stock), "__module__": __name__})
