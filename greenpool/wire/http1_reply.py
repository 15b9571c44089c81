"""Reading HTTP/1 replies. llhttp checks every head and decodes chunks."""

from __future__ import annotations

import io
import math
import re
from contextlib import suppress
from functools import partial
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from greenpool.wire.channel import Channel
from greenpool.wire.errors import BadReply, TooLarge
from greenpool.wire.messages import (
    MAX_FIELDS,
    Reply,
    body_too_large,
    head_too_large,
    too_many_fields,
)
from greenpool.wire.tidy import tidy

_find_blank_line = re.compile(rb"\n\r?\n").search
is_interim = re.compile(rb"HTTP/\S+\s+1(?!01)\d\d\s").match
_BODILESS = frozenset({101, 204, 304})
_CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
_UNTIL_CLOSE = -1
_TLS_RECORD = 16 * 1024
#: An interim reply uses up its share of ``max_header_size``, however short it is.
_MAX_INTERIM_REPLIES = 256
#: The most that is allocated on a server's word alone.
TRUSTED_SIZE = 1 << 30


class HeadReader:
    """Turns one connection's bytes into replies, a head at a time.

    It and its parser refer to each other, so it must not hold the channel: an abandoned socket
    would then stay open until the next collection.
    """

    __slots__ = ("_buffer", "_keep_alive", "_limit", "_parser", "_room", "_sloppy", "started")

    def __init__(self, max_header_size: int) -> None:
        self._limit = self._room = min(max_header_size, TRUSTED_SIZE)
        #: What has come of a head. ``None`` unless the awaited reply is being read slowly.
        self._buffer: bytearray | None = None
        #: ``None`` when the last reply left it in the middle of a message.
        self._parser: Any = None
        self._keep_alive: bool | None = None
        self._sloppy = False
        #: Some of the awaited reply has arrived.
        self.started = False

    def feed(self, data: bytes, method: str, channel: Channel) -> Http1Reply | None:
        """Take more bytes, and return the final reply once its head is whole."""
        end = data.find(b"\r\n\r\n") + 4
        head = data[:end]
        if not (
            self._buffer is None
            and 4 <= end <= self._limit
            and self._accepts(head)
            and (status := self._parser.get_status_code()) >= 200
        ):
            if (found := self._feed_slowly(data)) is None:
                return None
            (status, head, data), end = found, 0
        reply = Http1Reply()
        reply.status = status
        reply.keep_alive = self._keep_alive is True
        if reply.begin(channel, method, head, data, end, self._limit):
            self._parser.feed_data(reply.pieces[0])  # llhttp is then ready for the next head
        else:
            self._parser = None
        return reply

    def on_headers_complete(self) -> None:
        self._keep_alive = self._parser.should_keep_alive()

    def _accepts(self, head: bytes, *, lenient: bool = False) -> bool:
        if self._parser is None:
            self._parser = HttpResponseParser(self)
            if lenient:
                self._parser.set_dangerous_leniencies(lenient_headers=True)
        self._keep_alive = None
        try:
            self._parser.feed_data(head)
        except HttpParserUpgrade:
            self._keep_alive = False
        except HttpParserError:
            self._keep_alive = None
        if self._keep_alive is None or head[:7] != b"HTTP/1.":
            self._parser = None
            return False
        return True

    def _feed_slowly(self, data: bytes) -> tuple[int, bytes, bytes] | None:
        """Take partial, sloppy and interim heads. Return the final status, head and remainder."""
        if (buffer := self._buffer) is None:
            buffer = self._buffer = bytearray()
        while end := self._gather(buffer, data):
            head, data = self._mended(bytes(buffer[:end])), bytes(buffer[end:])
            buffer.clear()
            status = self._parser.get_status_code()
            if status >= 200 or status == 101:
                self._keep_alive = self._keep_alive and not self._sloppy
                self._buffer, self._room, self.started = None, self._limit, False
                return status, head, data
            if status < 100:
                raise BadReply(f"no such status: {status:03}")
            self._room -= max(end, math.ceil(self._limit / _MAX_INTERIM_REPLIES))
            if self._room <= 0:
                raise TooLarge(
                    f"too many interim replies: each uses up at least 1/{_MAX_INTERIM_REPLIES} "
                    f"of max_header_size, {self._limit} bytes"
                )
        return None

    def _gather(self, buffer: bytearray, data: bytes) -> int:
        """Add to a head. Return where it ends, or 0 if it has not."""
        if not buffer:  # line ends may be left over from a miscounted body
            stripped = data.lstrip(b"\r\n")
            self._room -= len(data) - len(stripped)
            data = stripped
        searched = max(len(buffer) - 2, 0)
        buffer += data
        self.started |= bool(buffer)
        if not b"HTTP/".startswith(buffer[:5]):
            raise BadReply(f"not an HTTP reply: {bytes(buffer[:80])!r}")
        blank = _find_blank_line(buffer, searched)
        if (blank.end() if blank else len(buffer)) > self._room:
            raise head_too_large(self._limit)
        return blank.end() if blank else 0

    def _mended(self, head: bytes) -> bytes:
        self._parser = None  # it may have seen this head already
        if head.count(b"\n") > MAX_FIELDS:
            raise too_many_fields()
        if not self._accepts(head):
            if is_interim(head):  # nobody reads its fields, and mending a flood of them is slow
                head = head.partition(b"\n")[0]
            head = tidy(head)
            if not self._accepts(head, lenient=True):
                raise BadReply(f"a malformed head: {head.splitlines()[0][:80]!r}")
            self._sloppy = True
        return head


class Http1Reply(Reply):
    """A reply and the framing of its body."""

    __slots__ = ("_channel", "_chunks", "_left", "broken", "keep_alive")

    #: Nothing so far stands against using the connection again.
    keep_alive: bool
    #: Reading the body failed.
    broken: bool

    def begin(
        self, channel: Channel, method: str, head: bytes, data: bytes, at: int, max_trailers: int
    ) -> bool:
        """Settle the framing and take ``data`` from ``at`` on. True: that was exactly the body.

        It stands in for ``__init__``, which costs more to call.
        """
        self.head = text = head.decode("latin-1")
        self.lowered = lowered = text.lower()
        self.trailers = ""
        self.broken = False
        status = self.status
        start = lowered.find("\ncontent-length:") + 16
        try:
            length = (
                int(lowered[start : lowered.index("\r", start)]) if start > 15 else _UNTIL_CLOSE
            )
        except ValueError:  # thousands of digits
            raise BadReply("unusable Content-Length") from None
        if status in _BODILESS or method == "HEAD" or (method == "CONNECT" and status < 300):
            self.pieces = []
            self.complete = True
            if data[at:] or status == 101 or method == "CONNECT" or (status == 204 and length > 0):
                self.keep_alive = False
            return False
        if len(data) - at == length:
            self.pieces = [data[at:]]
            self.complete = True
            return self.keep_alive
        self.pieces = []
        self.complete = False
        self._channel = channel
        self._chunks: _Chunks | None = None
        self._left = length
        codings = (self.value("transfer-encoding") or "").lower() if length < 0 else ""
        if "," in codings and {*map(str.lower, self.values("transfer-encoding"))} == {"chunked"}:
            codings, self.keep_alive = "chunked", False  # a proxy repeated it
        if codings == "chunked":
            self._chunks = _Chunks(self.pieces, max_trailers)
            self.keep_alive &= not lowered.startswith("http/1.0")
        elif codings not in ("", "identity"):
            raise BadReply(f"unsupported Transfer-Encoding: {codings[:80]!r}")
        elif length < 0:
            self.keep_alive = False
            channel.expect_end()
        if len(data) > at:  # llhttp makes its own copies of chunks
            self.feed(memoryview(data)[at:] if self._chunks else data[at:])  # type: ignore[arg-type]
        return False

    def feed(self, data: bytes) -> None:
        """Take more of the body, or ``b""`` for the end of the connection."""
        chunks = self._chunks
        if chunks is not None:
            if data:
                chunks.feed(data)
            else:
                chunks.end()
            if chunks.done:
                self.keep_alive &= not chunks.surplus
                self.trailers = chunks.trailers
                self.complete = True
                self._chunks = None
        elif self._left == _UNTIL_CLOSE:
            self.pieces.append(data)
            self.complete = not data
        elif not data:
            raise self._cut_short()
        else:
            if len(data) > self._left:
                data = data[: self._left]
                self.keep_alive = False
            self.pieces.append(data)
            self._left -= len(data)
            self.complete = not self._left

    def receive(self, deadline: float) -> None:
        self._channel.deadline = deadline
        try:
            self.feed(self._channel.recv())
        except Exception:
            self.broken = True
            raise

    def _gather(self, limit: float, deadline: float) -> bytes:
        if self._left < 0:
            return super()._gather(limit, deadline)
        size = sum(map(len, self.pieces)) + self._left
        if size > limit:
            raise body_too_large(limit)
        if not _TLS_RECORD < self._left < TRUSTED_SIZE:  # too little to gain, or too much to trust
            return super()._gather(limit, deadline)
        self._channel.deadline = deadline
        # Only a buffered reader can fill a new ``bytes`` in place, with no copy and no zeroing.
        return io.BufferedReader(_Filler(self), 1).read(size)

    def read_into(self, view: memoryview) -> int:
        """Put the next of a counted body in ``view``, which has room for all of it. May yield."""
        if self.pieces:
            piece = self.pieces.pop(0)
            view[: len(piece)] = piece
            return len(piece)
        try:
            if not (count := self._channel.recv_into(view)):
                raise self._cut_short()
        except Exception:
            self.broken = True
            raise
        self._left -= count
        self.complete = not self._left
        return count

    def _cut_short(self) -> BadReply:
        return BadReply(f"the connection ended with {self._left} bytes of the body to come")


class _Filler(io.RawIOBase):
    def __init__(self, reply: Http1Reply) -> None:
        self.readinto = reply.read_into  # type: ignore[assignment, method-assign]

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return 0


class _Chunks:
    """Decodes one chunked body into ``pieces``."""

    def __init__(self, pieces: list[bytes], limit: int) -> None:
        self._pieces = pieces
        self._limit = limit
        self._overhead = 0
        self._fields: list[tuple[bytes, bytes]] = []
        self.trailers = ""
        self.done = self.surplus = False
        self.on_body = pieces.append
        self.on_chunk_complete = partial(pieces.append, b"")
        self._parser = HttpResponseParser(self)
        # Bare line feeds stay errors: told to allow them, llhttp can take a chunk's first byte
        # for the end of its size line.
        self._parser.set_dangerous_leniencies(
            lenient_spaces_after_chunk_size=True, lenient_chunked_length=True
        )
        self._parser.feed_data(_CHUNKED_HEAD)
        self._fields.clear()

    def feed(self, data: bytes) -> None:
        count = len(self._pieces)
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            if not self.done:
                raise BadReply(f"a malformed chunked body: {error}") from None
            self.surplus = True
        # Trailers and chunk extensions could go on for ever without giving any of the body.
        self._overhead = 0 if len(self._pieces) > count else self._overhead + len(data)
        if self.done and self._fields:
            self.trailers = b"".join([b"%b: %b\r\n" % f for f in self._fields]).decode("latin-1")
            self.surplus |= "\ncontent-length:" in f"\n{self.trailers.lower()}"  # that is suspect
        if self._overhead > self._limit or len(self.trailers) > self._limit:
            raise head_too_large(self._limit)
        if self.done:
            del self._parser  # it refers back to this object

    def end(self) -> None:
        """Take the end of the connection. After the last chunk, a blank line is all it can lack."""
        count = len(self._pieces)
        with suppress(BadReply):
            self.feed(b"\r\n")
        del self._pieces[count:]
        if not self.done:
            raise BadReply("the connection ended in the middle of a chunked body")
        self.surplus = True

    def on_message_begin(self) -> None:
        if self.done:
            raise BadReply("a reply that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_message_complete(self) -> None:
        self.done = True
