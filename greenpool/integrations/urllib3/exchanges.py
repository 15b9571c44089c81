"""Sending a request on one of urllib3's connections, and reading its reply.

There are two ways to send a request, and two to present a reply: directly, or through
``http.client`` when a program has hooked that or the message is unusual. Either way one parser
sees the reply, and only that parser says whether the connection can be used again.
"""

import http.client
import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import urllib3

from greenpool.integrations.urllib3.heads import frames, host_field, plain_fields
from greenpool.integrations.urllib3.hooks import Watch
from greenpool.integrations.urllib3.responses import FastResponse, HTTPResponse, Replay
from greenpool.integrations.urllib3.sockets import SocketChannel
from greenpool.wire.errors import BadReply, NoReply
from greenpool.wire.http1 import JOIN_LIMIT, Http1, asks_to_close
from greenpool.wire.http1_reply import Http1Reply, is_interim

if TYPE_CHECKING:
    from urllib3.connection import HTTPConnection as _Stock
else:
    _Stock = object

#: What ``http.client`` and urllib3 hold between exchanges.
_IDLE = {
    "_HTTPConnection__state": "Idle",
    "_HTTPConnection__response": None,
    "_response_options": None,
}


class ExchangeMixin(_Stock):
    """``request`` and ``getresponse``, for one of urllib3's or botocore's connection classes."""

    #: It has carried a request since it connected.
    used = False
    #: What bounds each wait to send, for a request that has no connect timeout.
    send_timeout: float | None = None

    _watch: Watch
    #: Both are ``None`` until it connects, and for good on a socket that a program supplied.
    _exchange: Http1 | None = None
    _channel: SocketChannel | None = None
    _host_field = ""
    #: ``http.client`` is reading a head, and may ask for the connection to be closed too soon.
    _awaiting_head = False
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
        exchange.sent = not ("close" in fields.lower() and asks_to_close(fields))

    def send(self, data: Any) -> None:
        """Send a piece of a request that urllib3 frames, and keep count. May yield."""
        is_bytes = type(data) is bytes
        if self._head is None and is_bytes:
            self._head = data.decode("latin-1").lower()
        else:
            self._body_length += len(data) if is_bytes else _size_of(data)
        channel = self._channel
        if is_bytes and self._unhooked and channel is not None and not self._response_received:
            channel.share_turn()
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
            return self._let_http_client_try(heard, **options)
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

    def _let_http_client_try(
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
        return bool(is_interim(line))

    def _consume_headers(self, file: Any) -> None:
        """botocore skips an interim reply with this. Its own never stops if the server hangs up."""
        http.client.parse_headers(file)
        if self._channel is not None:
            self._channel.was_bypassed = True


def _size_of(data: Any) -> float:
    try:
        return memoryview(data).nbytes
    except TypeError:  # a file or an iterable, which http.client also takes
        return math.nan
