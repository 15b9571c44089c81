"""What the HTTP makers share: their settings, and urllib3's interface over an exchange."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from http.client import ResponseNotReady
from typing import Any, cast

from urllib3 import HTTPResponse
from urllib3.util import SKIP_HEADER
from urllib3.util.request import body_to_chunks

from greenpool.core.options import check_count, check_seconds
from greenpool.core.redact import redact
from greenpool.wire.channel import Channel
from greenpool.wire.dial import dial
from greenpool.wire.messages import (
    MAX_HEADER_SIZE,
    Exchange,
    declared_length,
    field_line,
    token,
)
from greenpool.wire.origins import Origin, origin_of
from greenpool.wire.private.urllib3 import DIALING, RESPONSES
from greenpool.wire.tls import Cert, TLSSettings, Verify
from greenpool.wire.urllib3_reply import Urllib3Response

#: A proxy's URL, or a function that gives one, or ``None``, for an origin.
Proxy = str | Callable[[str], str | None] | None

BLOCK_SIZE = 256 * 1024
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
        read_timeout: float = 60,
        max_header_size: int | float = MAX_HEADER_SIZE,
    ) -> None:
        DIALING.require()
        check_count("max_header_size", max_header_size, least=1)
        self._tls = TLSSettings(verify, cert)
        self._proxy_tls = self._tls if cert is None else TLSSettings(verify)
        self._proxy = proxy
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
        sock = dial(origin, self._tls, proxy, self._proxy_tls, self._read_timeout, protocols)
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
        lines = []
        given = {}
        for name, value in (headers or {}).items():
            line = "" if value == SKIP_HEADER else field_line(name, value)
            lowered = token(name).lower()
            given[lowered] = line
            if lowered not in ("content-length", "transfer-encoding"):
                lines.append(line)
        fields = self._default_fields(given) + "".join(lines)
        chunks, length = body_to_chunks(body, method, BLOCK_SIZE)
        if chunked or given.get("transfer-encoding"):
            chunks, length = chunks or (), None
        elif given.get("content-length"):
            length = declared_length(given["content-length"])
        payload: Any = None if chunks is None and length is None else as_bytes(chunks or ())
        if type(body) is bytes and len(body) == length:
            payload = body
        self._apply_timeout()
        self.exchange.send(method, url or "/", fields, payload, length, math.inf)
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


def as_bytes(chunks: Iterable[Any]) -> Iterator[bytes | memoryview]:
    """Give each chunk of a body in a form whose ``len`` counts bytes."""
    for chunk in chunks:
        if type(chunk) is bytes:
            yield chunk
        elif isinstance(chunk, str):
            yield chunk.encode()
        elif chunk:
            yield memoryview(chunk).cast("B")
