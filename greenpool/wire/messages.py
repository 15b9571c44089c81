"""Requests and replies as every version of HTTP sees them.

Header fields travel as text, one ``"Name: value\\r\\n"`` per field, each character one byte.
That is what HTTP/1.1 sends, and it lets a field that nobody asks for cost nothing.
"""

import io
import math
import re
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Literal, Protocol

from greenpool.wire.errors import TooLarge
from greenpool.wire.framing import Body

#: The default limit on a reply's head, interim replies included, and on its trailers.
MAX_HEADER_SIZE = 256 * 1024
#: The most fields in one head. Each costs the event loop time, however short it is.
MAX_FIELDS = 10_000

#: How much a server may answer while it is still being sent the request.
EARLY_LIMIT = 256 * 1024 * 1024

#: Methods that can be sent twice without harm (RFC 9110, section 9.2.2).
IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})

#: How a server did in one exchange. ``None``: it was not put to the test.
type Outcome = Literal["answered", "failed", "abandoned"] | None

_is_token = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+").fullmatch
_find_unsendable = re.compile(r"[^\x01-\x09\x0b\x0c\x0e-\xff]").search


@lru_cache(maxsize=1024)
def token(text: str | bytes, what: str = "header name") -> str:
    """Return a method or a field's name as text, if it is a legal one."""
    if isinstance(text, bytes):
        text = text.decode("latin-1")
    if not isinstance(text, str) or not _is_token(text):
        raise ValueError(f"{text!r} is not a legal {what}")
    return text


def field_line(name: str | bytes, value: object) -> str:
    """Return one field as text. The error never shows the value, which may be a secret."""
    if type(value) is not str:
        value = _as_text(name, value)
    if not (value.isascii() and value.isprintable()) and (bad := _find_unsendable(value)):
        raise ValueError(f"header {name!r} cannot hold {bad[0]!r}: encode the value first")
    return f"{token(name)}: {value}\r\n"


def _as_text(name: str | bytes, value: object) -> str:
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, str):
        return str.__str__(value)  # an enum member's text, not its name
    if isinstance(value, (int, float)):
        return str(value)
    raise TypeError(f"header {name!r} must be text, not {type(value).__name__}")


def split_fields(text: str) -> list[tuple[str, str]]:
    """Return the names and values in checked text."""
    lines = (line.partition(":") for line in text.split("\r\n") if line)
    return [(name, value.strip(" \t")) for name, _, value in lines]


def outcome_of(status: int) -> Outcome:
    """Three statuses say that the server is unwell. Other errors say nothing, however quick."""
    return "answered" if status < 400 else "failed" if 502 <= status <= 504 else None


class Reply:
    """A reply whose head has arrived. Once ``complete``, it no longer touches its connection."""

    __slots__ = ("complete", "head", "lowered", "pieces", "status", "trailers")

    status: int
    #: The status line and the fields, and the same in lower case for searching.
    head: str
    lowered: str
    #: What has arrived of the body and has not been read. An empty piece ends a chunk.
    pieces: list[bytes]
    #: The whole body has arrived.
    complete: bool
    trailers: str

    @property
    def version(self) -> str:
        return self.head.partition(" ")[0]

    @property
    def reason(self) -> str:
        return "".join(self.head.partition("\r\n")[0].split(" ", 2)[2:]).strip()

    def fields(self) -> list[tuple[str, str]]:
        return split_fields(self.head.partition("\r\n")[2])

    def value(self, name: str) -> str | None:
        """Return the field ``name``, which is in lower case. Repeats are joined by commas."""
        marker = f"\n{name}:"
        _, found, rest = self.lowered.partition(marker)
        if not found:
            return None
        if marker in rest:
            return ", ".join(self.values(name))
        return self.head[-len(rest) :].partition("\r")[0].strip(" \t")

    def values(self, name: str) -> list[str]:
        """Return each value of the field ``name``, which is in lower case."""
        marker = f"\n{name}:"
        found, end = [], 0
        while (start := self.lowered.find(marker, end)) >= 0:
            end = self.head.index("\r", start)
            found.append(self.head[start + len(marker) : end].strip(" \t"))
        return found

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the message without its connection."""
        return Reply, (), (None, {name: getattr(self, name) for name in Reply.__slots__})

    def receive(self, deadline: float) -> None:
        """Wait for more of a body that is not complete. Yields."""
        raise NotImplementedError

    def read(self, deadline: float = math.inf) -> bytes:
        """Return the next of the body, or ``b""`` at its end. May yield."""
        while True:
            data = b"".join(self.pieces)
            self.pieces.clear()
            if data or self.complete:
                return data
            self.receive(deadline)

    def read_all(self, limit: float = math.inf, deadline: float = math.inf) -> bytes:
        """Return the rest of the body. May yield."""
        if not self.complete:
            return self._gather(limit, deadline)
        data = b"".join(self.pieces)
        self.pieces = []
        if len(data) > limit:
            raise body_too_large(limit)
        return data

    def _gather(self, limit: float, deadline: float) -> bytes:
        return join_within(iter(partial(self.read, deadline), b""), limit)


def join_within(pieces: Iterable[bytes], limit: float) -> bytes:
    """Join a body, refusing it as soon as it passes ``limit``."""
    # A list would hold the body twice over at the end. This grows in place, and copies neither
    # a lone piece nor its result.
    rest = iter(pieces)
    body = io.BytesIO(next(rest, b""))
    size = body.seek(0, io.SEEK_END)
    while size <= limit and (piece := next(rest, None)) is not None:
        size += body.write(piece)
    if size > limit:
        raise body_too_large(limit)
    return body.getvalue()


def body_too_large(limit: float) -> TooLarge:
    return TooLarge(f"the body is over max_body_size, {limit} bytes: raise that, or stream it")


def head_too_large(limit: float) -> TooLarge:
    return TooLarge(f"the headers are over max_header_size, {limit} bytes")


def too_many_fields() -> TooLarge:
    return TooLarge(f"the reply has over {MAX_FIELDS} headers")


def answered_too_much() -> TooLarge:
    return TooLarge(f"the server sent over {EARLY_LIMIT} bytes before reading the request")


class Exchange(Protocol):
    """Carries one request and its reply at a time."""

    def set_timeout(self, seconds: float) -> None:
        """Bound each wait, until the loan ends."""

    def send(
        self, method: str, target: str, fields: str, body: Body, length: int | None, deadline: float
    ) -> None:
        """Send a request. May yield.

        ``fields`` has ``Host`` but no framing. ``length`` is that of an iterable body, if known.
        """

    def flush(self) -> None:
        """Let the request go out even if ``receive`` is not called. Never yields."""

    def receive(self) -> Reply:
        """Wait for the final reply's head. Yields."""

    def outcome(self) -> Outcome:
        """Say how the server did in the last exchange."""

    def abort(self) -> None:
        """Give up on the exchange, failing whoever is waiting on it."""
