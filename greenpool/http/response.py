"""What a call returns."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from email.message import Message
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from urllib3 import HTTPHeaderDict

from greenpool.http.cookies import Cookies
from greenpool.http.errors import HTTPError, LimitExceeded
from greenpool.http.request import REDIRECTS, Request
from greenpool.wire.messages import Reply, split_fields

if TYPE_CHECKING:
    from typing_extensions import Self

    from greenpool.http.download import Download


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


class Response:
    """A reply. Everything but the status and the body is worked out when it is first asked for."""

    # Defaults stand on the class so that making a response sets as little as it can.
    _history: tuple[Response, ...] = ()
    _headers: HTTPHeaderDict | None = None
    _encoding: str | None = None
    _download: Download | None = None

    def __init__(
        self,
        request: Request,
        reply: Reply,
        content: bytes | None,
        times: tuple[float, float, float],
    ) -> None:
        self.status_code = reply.status
        self._request = request
        self._reply = reply
        self._content = content
        self._times = times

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
        return self._request.url

    @property
    def method(self) -> str:
        return self._request.method

    @property
    def headers(self) -> HTTPHeaderDict:
        """Case-insensitive. Repeats are joined by commas, and ``getlist`` gives them apart."""
        if self._headers is None:
            self._headers = HTTPHeaderDict(self._reply.fields())
        return self._headers

    @property
    def trailers(self) -> HTTPHeaderDict:
        """The fields that followed the body, once that has been read."""
        return HTTPHeaderDict(split_fields(self._reply.trailers))

    @property
    def cookies(self) -> Cookies:
        """The cookies that this reply set."""
        jar = Cookies()
        jar.store(self._request.origin, self._request.target, self._reply.values("set-cookie"))
        return jar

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
        """The charset for ``text``: that of ``Content-Type``, or else UTF-8. It can be set."""
        if self._encoding is None:
            self._encoding = _text_encoding("".join(self._reply.values("content-type")[-1:]))
        return self._encoding

    @encoding.setter
    def encoding(self, name: str) -> None:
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
            request = self._request
            path = request.target.partition("?")[0]  # a query may hold secrets
            status = f"{self.status_code} {self.reason}".strip()
            error = HTTPError(
                f"{status!r} for {request.method} {path}", request.origin.key, "status"
            )
            error.response = self
            error.waited = sum(hop.timings.wait for hop in (*self._history, self))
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
    def iter_content(self, chunk_size: int | None, decode_unicode: bool) -> Iterator[Any]: ...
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
    def iter_lines(
        self, chunk_size: int | None = None, decode_unicode: bool = False, delimiter: Any = None
    ) -> Iterator[Any]:
        """Give each line as soon as it is whole, without its LF or CRLF. Yields."""
        newline: Any = "\n" if decode_unicode else b"\n"
        pieces = self.iter_content(chunk_size, decode_unicode)
        lines = self._split(pieces, delimiter or newline)
        if delimiter:
            return lines
        carriage_return = "\r" if decode_unicode else b"\r"
        return (line.removesuffix(carriage_return) for line in lines)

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

    def __repr__(self) -> str:
        return f"<Response [{self.status_code}]>"

    def _location(self) -> str:
        """Where a redirect leads, or ``""`` if this is none."""
        return "".join(self._reply.values("location")[:1]) if self.status_code in REDIRECTS else ""

    def _pieces(self, size: int | None) -> Iterator[bytes]:
        if self._content is None:
            assert self._download is not None
            while piece := self._download.read(size):
                yield piece
        elif content := self._content:
            size = size or len(content)
            yield from (content[start : start + size] for start in range(0, len(content), size))

    def _split(self, pieces: Iterable[Any], delimiter: Any) -> Iterator[Any]:
        limit = self._download.max_body_size if self._download else float("inf")
        join = delimiter[:0].join
        held: list[Any] = []  # the start of a line, in pieces so that a long one stays linear
        size = 0
        tail = delimiter[:0]  # the last of it, in which a delimiter may have begun
        for piece in pieces:
            *lines, rest = (tail + piece).split(delimiter)
            if lines:
                lines[0] = join([*held, lines[0]])
                held, size = [], 0
                yield from lines
            cut = max(len(rest) - len(delimiter) + 1, 0)
            held.append(rest[:cut])
            tail = rest[cut:]
            if (size := size + cut) > limit:
                self.close()
                message = f"a line is over max_body_size, {limit} bytes"
                raise LimitExceeded(message, self._request.origin.key, "body")
        if last := join([*held, tail]):
            yield last


@lru_cache(maxsize=64)
def _text_encoding(content_type: str) -> str:
    """A server may name a charset that does not exist, or a codec that is not one."""
    message = Message()
    message["Content-Type"] = content_type
    try:
        name = message.get_content_charset("utf-8")
        b"\xff".decode(name, "replace")
    except (LookupError, ValueError):
        return "utf-8"
    return codecs.lookup(name).name
