"""What the HTTP makers share: their settings, and urllib3's interface over an exchange."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from http.client import ResponseNotReady
from typing import Any, cast

from gevent.socket import socket
from urllib3 import HTTPResponse
from urllib3.util import SKIP_HEADER
from urllib3.util.request import body_to_chunks

from greenpool.core.options import check_count, check_seconds
from greenpool.core.redact import redact
from greenpool.makers.endpoints import Endpoints, EndpointsOption
from greenpool.wire import tcp
from greenpool.wire.channel import Channel
from greenpool.wire.dial import secure
from greenpool.wire.framing import BLOCK_SIZE, frame_as_told, pieces_of
from greenpool.wire.messages import (
    MAX_HEADER_SIZE,
    Exchange,
    field_line,
    token,
)
from greenpool.wire.origins import Origin, origin_of
from greenpool.wire.private.urllib3 import RESPONSES
from greenpool.wire.tls import Cert, TLSSettings, Verify
from greenpool.wire.urllib3_reply import Urllib3Response

#: A proxy's URL, or a function that gives one, or ``None``, for an origin.
type Proxy = str | Callable[[str], str | None] | None

USER_AGENT = "greenpool"

_find_unsendable = re.compile(r"[^\x21-\x7e]").search


class HTTPMaker:
    """The settings of an HTTP maker, and the way to an origin that they describe."""

    def __init__(
        self,
        *,
        verify: Verify = True,
        cert: Cert | None = None,
        proxy: Proxy = None,
        endpoints: EndpointsOption = None,
        unix_socket: str | os.PathLike[str] | None = None,
        read_timeout: float = 60,
        max_header_size: int | float = MAX_HEADER_SIZE,
    ) -> None:
        check_count("max_header_size", max_header_size, least=1)
        self._tls = TLSSettings(verify, cert)
        self._proxy_tls = self._tls if cert is None else TLSSettings(verify)
        self._endpoints = Endpoints(endpoints, unix_socket)
        self._proxy = proxy if unix_socket is None else None
        self._read_timeout = check_seconds("read_timeout", read_timeout)
        self._max_header_size = cast(int, max_header_size)
        if not callable(proxy):
            _parse_proxy(proxy)

    def origin(self, uri: str) -> str:
        try:
            return origin_of(uri).key
        except ValueError as error:
            raise ValueError(f"{redact(uri)!r}: {error}") from None

    def _proxy_for(self, origin: Origin) -> Origin | None:
        return _parse_proxy(self._proxy(origin.key) if callable(self._proxy) else self._proxy)

    def _dial(
        self, origin: Origin, proxy: Origin | None, protocols: Sequence[str]
    ) -> tuple[Channel, str | None]:
        """Return a channel, and the protocol that TLS agreed on. Yields."""
        if proxy is None:
            plain = self._endpoints.connect(origin.key, origin.host, origin.port, socket)
        else:
            plain = tcp.connect(proxy.host.strip("[]"), proxy.port, socket)
        tcp.detect_dead_peer(plain, self._read_timeout)
        sock = secure(plain, origin, self._tls, proxy, self._proxy_tls, protocols)
        agreed = sock.selected_alpn_protocol() if origin.scheme == "https" else None
        return Channel(sock, self._read_timeout), agreed


def _parse_proxy(url: str | None) -> Origin | None:
    if not url:
        return None
    if not isinstance(url, str):
        raise TypeError(f"proxy must be a URL or a function, not a {type(url).__name__}")
    try:
        return origin_of(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise ValueError(f"proxy {redact(url)!r}: {error}") from None


class HTTPLoan:
    """``request()`` and ``getresponse()`` as urllib3 has them, on either protocol."""

    exchange: Exchange
    #: Seconds that each read may take, for this loan. ``None`` is no limit.
    timeout: Any
    #: The address at the other end: the server's, a proxy's, or a Unix socket's path.
    peer: str | None
    close: Callable[[], None]
    _host_field: str
    _reply_options: dict[str, Any] | None = None

    def request(
        self,
        method: str,
        url: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        *,
        chunked: bool = False,
        preload_content: bool = True,
        decode_content: bool = True,
        enforce_content_length: bool = True,
    ) -> None:
        """Send a request for ``url``, which is a path and query. May yield."""
        self._check_start(method, url)
        lines: dict[str, str] = {}
        for name, value in (headers or {}).items():
            key = token(name).lower()
            lines[key] = lines.get(key, "") + (
                "" if value == SKIP_HEADER else field_line(name, value)
            )
        if chunked:
            lines["transfer-encoding"] = "Transfer-Encoding: chunked"
        source = body.encode() if isinstance(body, str) else body
        length = body_to_chunks(source, method, BLOCK_SIZE).content_length
        payload, length = frame_as_told(lines, b"" if length == 0 else source, length)
        if payload is not None and type(payload) is not bytes:
            payload = pieces_of(payload, length)
        fields = self._default_fields(lines) + "".join(lines.values())
        self._apply_timeout()
        self.exchange.send(method, url or "/", fields, payload, length, math.inf)
        self.exchange.flush()
        self._reply_options = {
            "request_method": method,
            "request_url": url,
            "preload_content": preload_content,
            "decode_content": decode_content,
            "enforce_content_length": enforce_content_length,
        }

    def getresponse(self) -> HTTPResponse:
        """Wait for the reply to the last request. Yields."""
        options, self._reply_options = self._reply_options, None
        if options is None:
            raise ResponseNotReady("no request has been sent")
        self._apply_timeout()
        return Urllib3Response.of(self.exchange.receive(), self.exchange.abort, **options)

    def _check_start(self, method: str, url: str) -> None:
        RESPONSES.require()
        token(method, "method")
        if bad := _find_unsendable(url):
            raise ValueError(f"a request target cannot hold {bad[0]!r}: percent-encode it")

    def _default_fields(self, given: Iterable[str]) -> str:
        defaults = {
            "host": self._host_field,
            "accept-encoding": "Accept-Encoding: identity\r\n",
            "user-agent": f"User-Agent: {USER_AGENT}\r\n",
        }
        return "".join([line for name, line in defaults.items() if name not in given])

    def _apply_timeout(self) -> None:
        seconds = math.inf if self.timeout is None else check_seconds("timeout", self.timeout)
        self.exchange.set_timeout(seconds)
