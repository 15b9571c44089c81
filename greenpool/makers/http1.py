"""HTTP/1.1 connections with urllib3's interface."""

import math
from typing import Any

from urllib3.connection import HTTPConnection

from greenpool.core.connection import Connection
from greenpool.makers.http_base import HTTPLoan, HTTPMaker
from greenpool.wire import tcp
from greenpool.wire.channel import Channel
from greenpool.wire.dial import HTTP1_ONLY
from greenpool.wire.framing import pieces_of
from greenpool.wire.http1 import Http1
from greenpool.wire.messages import Outcome, field_line
from greenpool.wire.origins import Origin, origin_of


class PooledHTTPConnection(HTTPLoan, HTTPConnection):  # type: ignore[misc]
    """A urllib3 connection that is already connected, and that never reconnects."""

    exchange: Http1

    def __init__(self, origin: Origin, exchange: Http1, verified: bool) -> None:
        super().__init__(origin.host.strip("[]"), origin.port, timeout=exchange.channel.timeout)
        self.exchange = exchange
        self.sock = exchange.channel.sock
        self.peer = tcp.peer_address(self.sock)
        self.is_verified = verified
        self._host_field = origin.host_field
        self._head: list[str] = []

    @property
    def is_connected(self) -> bool:
        return self.exchange.channel.is_quiet()

    def connect(self) -> None:
        if self.exchange.channel.closed:
            raise ConnectionError("a pooled connection does not reconnect: borrow another")

    def close(self) -> None:
        self.exchange.abort()
        self.sock = None

    # ``http.client``'s step-by-step interface. What is sent through it cannot be vouched for, so
    # the connection is used again only after a request that has no body.

    def putrequest(
        self, method: str, url: str, skip_host: bool = False, skip_accept_encoding: bool = False
    ) -> None:
        self._check_start(method, url)
        skipped = {"host": skip_host, "accept-encoding": skip_accept_encoding, "user-agent": True}
        defaults = self._default_fields([name for name, skip in skipped.items() if skip])
        self._head = [method, url or "/", defaults]

    def putheader(self, header: str, *values: str) -> None:  # type: ignore[override]
        self._head += (field_line(header, value) for value in values)

    def endheaders(self, message_body: Any = None, *, encode_chunked: bool = False) -> None:
        if encode_chunked:
            raise ValueError("to send a chunked body, use request(chunked=True)")
        method, url, *lines = self._head
        self._apply_timeout()
        whole = self.exchange.write(self.exchange.begin(method, url, "".join(lines), math.inf))
        framing = ("content-length:", "transfer-encoding:")
        self.exchange.sent = whole and not any(line.lower().startswith(framing) for line in lines)
        self._reply_options = {"request_method": method, "request_url": url}
        if message_body is not None:
            self.send(message_body)

    def send(self, data: Any) -> None:
        if self._reply_options is None:
            raise ConnectionError("send() must follow endheaders()")
        self.exchange.sent = False
        all(map(self.exchange.write, pieces_of(data)))


class Http1Connection(Connection[HTTPLoan]):
    """An HTTP/1.1 connection, which is lent again only after a whole request and reply."""

    raw: PooledHTTPConnection
    movable = True

    def __init__(self, raw: PooledHTTPConnection) -> None:
        self.raw = raw
        self._exchange = raw.exchange
        self._channel = channel = raw.exchange.channel
        self._read_timeout = channel.timeout
        self.local_address = tcp.local_address(channel.sock)
        self.peer = raw.peer
        self.is_open = raw.exchange.is_fresh  # type: ignore[method-assign]

    def reset(self, raw: HTTPLoan, error: BaseException | None) -> bool:
        """The exchange's own state decides: an error after a whole reply has harmed nothing."""
        raw.timeout = seconds = self._read_timeout
        if self._channel.timeout != seconds:
            self._channel.set_timeout(seconds)
        return self._exchange.finish()

    def outcome(self, raw: HTTPLoan, error: BaseException | None) -> Outcome:
        return self._exchange.outcome()

    def move(self) -> None:
        self._channel.move()

    def fileno(self) -> int:
        return int(self._channel.sock.fileno())

    def close(self) -> None:
        self.raw.close()


class Urllib3Maker(HTTPMaker):
    """Makes HTTP/1.1 connections for ``http://`` and ``https://`` URIs."""

    def make_connection(self, uri: str) -> Connection[HTTPLoan]:
        origin = origin_of(uri)
        proxy = self._proxy_for(origin)
        return self._over(self._dial(origin, proxy, HTTP1_ONLY)[0], origin, proxy)

    def _over(self, channel: Channel, origin: Origin, proxy: Origin | None) -> Http1Connection:
        prefix = login = ""
        if proxy is not None and origin.scheme == "http":
            prefix = origin.key
            login = (
                field_line("Proxy-Authorization", proxy.credentials) if proxy.credentials else ""
            )
        exchange = Http1(channel, self._max_header_size, prefix, login)
        verified = origin.scheme == "https" and self._tls.verifies
        return Http1Connection(PooledHTTPConnection(origin, exchange, verified))
