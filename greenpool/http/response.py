"""What a call returns."""

import codecs
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from http.client import responses
from typing import Any, Literal, NamedTuple, Self, cast, overload

from urllib3 import HTTPHeaderDict

from greenpool.http.bodies import encode_body
from greenpool.http.cookies import Cookies, cookie_origin
from greenpool.http.download import Download, IterableSource
from greenpool.http.errors import LimitExceeded, RequestError, TransferError
from greenpool.http.events import Event, parse_events
from greenpool.http.headers import Headers, HeaderValues, ResponseHeaders
from greenpool.http.lines import split
from greenpool.http.links import parse_links
from greenpool.http.request import Request
from greenpool.wire.errors import TooLarge
from greenpool.wire.messages import Reply, field_line, split_fields

REDIRECTS = frozenset({301, 302, 303, 307, 308})

# The standard library's parser takes quadratic time: 40 s for a header within the limit.
_find_charset = re.compile(r"""(?i);\s*charset\s*=\s*["']?([^\s;,"']{1,40})""").search


class Timings(NamedTuple):
    """Where one request's time went, in seconds. Each redirect has its own."""

    #: Waiting for a connection: the queue, and any connect.
    wait: float
    #: From the start of sending until the headers came.
    server: float
    #: Receiving the body. 0 for a streamed one.
    body: float

    @property
    def total(self) -> float:
        return self.wait + self.server + self.body


class HTTPError(RequestError):
    """From ``raise_for_status()``: the status was 400 or above."""

    response: Response


class Response:
    """A reply. Everything but the status and the body is worked out when it is first asked for."""

    # Defaults stand on the class so that receiving a response sets as little as it can.
    #: The address of the server that answered, or ``None`` if none did.
    peer: str | None = None
    #: Seconds that the whole call, with its redirects and retries, waited for connections.
    waited = 0.0

    _times = (0.0, 0.0, 0.0)
    _history: tuple[Response, ...] = ()
    _headers: ResponseHeaders | None = None
    _encoding: str | None = None
    _download: Download | None = None
    #: It is a 408 that a reused connection was closed with.
    _stale = False

    def __init__(
        self,
        status_code: int = 200,
        *,
        headers: HeaderValues | None = None,
        content: bytes | str | Iterable[bytes] = b"",
        json: Any = None,
        reason: str | None = None,
        request: Request | None = None,
    ) -> None:
        """Make a response, as middleware or a mock does. An iterable ``content`` is streamed."""
        if not (isinstance(status_code, int) and 100 <= status_code <= 999):
            raise ValueError(f"status_code must be from 100 to 999, not {status_code!r}")
        fields = Headers(headers or ())
        if json is not None:
            if content:
                raise ValueError("json cannot be combined with content")
            content, kind = cast("tuple[bytes, str]", encode_body(None, json, None))
            fields.setdefault("Content-Type", kind)
        self.status_code = int(status_code)
        self._request = request
        self._reply = _made_reply(self.status_code, reason, fields)
        self._content: bytes | None = None
        if isinstance(content, (str, bytes, bytearray, memoryview)):
            self._content = content.encode() if isinstance(content, str) else bytes(content)
        elif isinstance(content, Iterable) and not isinstance(content, Mapping):
            self._download = Download(IterableSource(content), "", math.inf, math.inf)
        else:
            raise TypeError(f"content cannot be a {type(content).__name__}: use json")

    @property
    def request(self) -> Request:
        """The request that this answers, as it was sent."""
        if self._request is None:
            raise AttributeError("this response answers no request: make it with request=")
        return self._request

    @property
    def ok(self) -> bool:
        return self.status_code < 400

    @property
    def reason(self) -> str:
        return self._reply.reason

    @property
    def http_version(self) -> str:
        return self._reply.version

    @property
    def url(self) -> str:
        """The URL that answered, without credentials."""
        return self.request.url

    @property
    def method(self) -> str:
        return self.request.method

    @property
    def headers(self) -> ResponseHeaders:
        """Case-insensitive. Repeats are joined by commas, and ``getlist`` gives them apart."""
        if self._headers is None:
            self._headers = ResponseHeaders(self._reply)
        return self._headers

    @property
    def trailers(self) -> HTTPHeaderDict:
        """The fields that followed the body, once that has been read."""
        return HTTPHeaderDict(split_fields(self._reply.trailers))

    @property
    def cookies(self) -> Cookies:
        """The cookies that this reply set."""
        jar, request = Cookies(), self.request
        origin = cookie_origin(request.origin, request._lines)
        jar.store(origin, request._target, self._reply.values("set-cookie"))
        return jar

    @property
    def links(self) -> dict[str, dict[str, str]]:
        """The ``Link`` header's entries by their ``rel``, each with its ``url`` and parameters."""
        return parse_links(self.headers.get("link", ""))

    @property
    def is_redirect(self) -> bool:
        return bool(self._location())

    @property
    def history(self) -> list[Response]:
        """The redirects that led here, oldest first."""
        return list(self._history)

    @property
    def timings(self) -> Timings:
        return Timings(*self._times)

    @property
    def elapsed(self) -> timedelta:
        """From asking for a connection until the headers came."""
        return timedelta(seconds=self._times[0] + self._times[1])

    @property
    def content(self) -> bytes:
        """The whole body, decoded. On a streamed response, this reads it and may yield."""
        if self._content is None:
            assert self._download is not None
            self._content = self._download.read_all()
        return self._content

    @property
    def encoding(self) -> str:
        """The charset for ``text``: that of ``Content-Type``, or else UTF-8.

        It can be set, and ``None`` goes back to that rule.
        """
        if self._encoding is None:
            self._encoding = _text_encoding("".join(self._reply.values("content-type")[-1:]))
        return self._encoding

    @encoding.setter
    def encoding(self, name: str | None) -> None:
        self._encoding = codecs.lookup(name).name if name else None

    @property
    def text(self) -> str:
        return self.content.decode(self.encoding, "replace")

    def json(self, **options: Any) -> Any:
        """Parse the body with ``json.loads``, which finds a Unicode encoding by itself."""
        declared = self._encoding or "charset" in self._reply.lowered
        legacy = declared and not self.encoding.startswith(("utf-8", "utf-16", "utf-32"))
        try:
            return json.loads(self.text if legacy else self.content, **options)
        except UnicodeDecodeError as error:
            document = self.content.decode("latin-1")
            raise json.JSONDecodeError(f"Not {error.encoding}", document, error.start) from None

    def raise_for_status(self) -> None:
        """Raise :class:`HTTPError` if the status is 400 or above."""
        if not self.ok:
            message = repr(f"{self.status_code} {self.reason}".strip())
            if (request := self._request) is not None:
                path = request._target.partition("?")[0]  # a query may hold secrets
                message += f" for {request.method} {path}"
            error = HTTPError(message, self._origin(), "status")
            error.response, error.waited, error.peer = self, self.waited, self.peer
            raise error

    @overload
    def iter_content(
        self, chunk_size: int | None = None, decode_unicode: Literal[False] = False
    ) -> Iterator[bytes]: ...
    @overload
    def iter_content(
        self, chunk_size: int | None = None, *, decode_unicode: Literal[True]
    ) -> Iterator[str]: ...
    @overload
    def iter_content(
        self, chunk_size: int | None = None, decode_unicode: bool = False
    ) -> Iterator[Any]: ...
    def iter_content(
        self, chunk_size: int | None = None, decode_unicode: bool = False
    ) -> Iterator[Any]:
        """Give the body as it arrives, in pieces of at most ``chunk_size`` bytes. Yields."""
        if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
            raise ValueError(f"chunk_size must be a positive whole number, not {chunk_size!r}")
        pieces = self._pieces(chunk_size)
        return codecs.iterdecode(pieces, self.encoding, "replace") if decode_unicode else pieces

    @overload
    def iter_lines(
        self,
        chunk_size: int | None = None,
        decode_unicode: Literal[False] = False,
        delimiter: bytes | None = None,
    ) -> Iterator[bytes]: ...
    @overload
    def iter_lines(
        self,
        chunk_size: int | None = None,
        *,
        decode_unicode: Literal[True],
        delimiter: str | None = None,
    ) -> Iterator[str]: ...
    @overload
    def iter_lines(
        self, chunk_size: int | None = None, decode_unicode: bool = False, delimiter: Any = None
    ) -> Iterator[Any]: ...
    def iter_lines(
        self, chunk_size: int | None = None, decode_unicode: bool = False, delimiter: Any = None
    ) -> Iterator[Any]:
        """Give each line as soon as it is whole, without its LF or CRLF. Yields."""
        return self._lines(self.iter_content(chunk_size, decode_unicode), decode_unicode, delimiter)

    def iter_events(self) -> Iterator[Event]:
        """Give each server-sent event as soon as it is whole. Yields.

        Another kind of reply is an error, or it would pass for a stream in which nothing happened.
        """
        if not self.ok:
            self._let_go()
            self.raise_for_status()
        event = None
        with self._limit_enforced():
            for event in parse_events(self._pieces(None), self._limit()):
                yield event
        kind = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if event is None and kind != "text/event-stream" and self.status_code != 204:
            message = f"the reply is no stream of events: it is a {self.status_code} of {kind!r}"
            raise TransferError(message, self._origin(), "body")

    def close(self) -> None:
        """Give a streamed response's connection back. What was not read of it is dropped."""
        if self._download is not None:
            self._download.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        """As in requests, the same as ``ok``."""
        return self.ok

    def __iter__(self) -> Iterator[bytes]:
        return self.iter_content()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle may go to a shared cache, so it has neither the request's headers nor body."""
        if request := self._request:  # ``cookies`` goes by its ``Host``
            request = Request(request.method, request.url, {"Host": request.headers.get("host")})
        return {**self.__dict__, "_request": request}

    def __repr__(self) -> str:
        return f"<Response [{self.status_code}]>"

    def _location(self) -> str:
        """Where a redirect leads, or ``""`` if this is none."""
        found = self.status_code in REDIRECTS and self._reply.values("location")
        return found[0] if found else ""

    def _pieces(self, size: int | None) -> Iterator[bytes]:
        if self._content is None:
            assert self._download is not None
            while piece := self._download.read(size):
                yield piece
        elif content := self._content:
            size = size or len(content)
            yield from (content[start : start + size] for start in range(0, len(content), size))

    def _lines(self, pieces: Iterator[Any], text: bool, delimiter: Any) -> Iterator[Any]:
        carriage_return, newline = ("\r", "\n") if text else (b"\r", b"\n")
        with self._limit_enforced():
            for lines in split(pieces, delimiter or newline, self._limit()):
                if delimiter:
                    yield from lines
                else:
                    for line in lines:
                        yield line.removesuffix(carriage_return)

    def _origin(self) -> str:
        return "" if self._request is None else self._request.origin.key

    def _limit(self) -> float:
        return math.inf if self._download is None else self._download.max_body_size

    @contextmanager
    def _limit_enforced(self) -> Iterator[None]:
        try:
            yield
        except TooLarge as error:
            self.close()
            raise LimitExceeded(str(error), self._origin(), "body") from None

    def _let_go(self) -> None:
        if self._download is not None:
            self._download.let_go()


def _made_reply(status: int, reason: str | None, headers: Headers) -> Reply:
    reason = responses.get(status, "") if reason is None else reason
    field_line("reason", reason)  # a line break in it would read as a header
    reply = Reply()
    reply.status, reply.pieces, reply.complete, reply.trailers = status, [], True, ""
    reply.head = f"HTTP/1.1 {status} {reason}\r\n{''.join(headers.lines.values())}\r\n"
    reply.lowered = reply.head.lower()
    return reply


@lru_cache(maxsize=64)
def _text_encoding(content_type: str) -> str:
    """A server may name a charset that does not exist, or a codec that is not one."""
    declared = _find_charset(content_type)
    name = declared[1] if declared else "utf-8"
    try:
        b"\xff".decode(name, "replace")
    except LookupError, ValueError:
        return "utf-8"
    return codecs.lookup(name).name
