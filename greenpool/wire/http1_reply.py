"""Reading HTTP/1 replies. llhttp checks every head."""

import io
import math
import re
from collections.abc import Iterator
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from greenpool.wire.channel import READ_SIZE, Channel
from greenpool.wire.chunks import ChunkDecoder
from greenpool.wire.errors import BadReply, TooLarge
from greenpool.wire.messages import (
    MAX_FIELDS,
    Reply,
    body_too_large,
    head_too_large,
    join_within,
    too_many_fields,
)
from greenpool.wire.tidy import tidy

_find_blank_line = re.compile(rb"\n\r?\n").search
is_interim = re.compile(rb"HTTP/\S+\s+1(?!01)\d\d\s").match
_BODILESS = frozenset({101, 204, 304})
_LAST_CHUNK = b"0\r\n\r\n"
_UNTIL_CLOSE = -1
_TLS_RECORD = 16 * 1024
#: A body up to this size is joined once, at its end.
_BATCH = 256 * 1024
#: An interim reply uses up its share of ``max_header_size``, however short it is.
_MAX_INTERIM_REPLIES = 256
#: The most that is allocated on a server's word alone.
TRUSTED_SIZE = 1 << 30


class HeadReader:
    """Turns one connection's bytes into replies, a head at a time.

    It and its parser refer to each other, so it must not hold the channel: an abandoned socket
    would then stay open until the next collection.
    """

    __slots__ = (
        "_buffer",
        "_chunks",
        "_keep_alive",
        "_limit",
        "_parser",
        "_room",
        "_sloppy",
        "started",
    )

    def __init__(self, max_header_size: int) -> None:
        self._limit = self._room = min(max_header_size, TRUSTED_SIZE)
        #: What has come of a head. ``None`` unless the awaited reply is being read slowly.
        self._buffer: bytearray | None = None
        #: ``None`` when the last reply left it in the middle of a message.
        self._parser: Any = None
        self._keep_alive: bool | None = None
        self._sloppy = False
        self._chunks: ChunkDecoder | None = None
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
        parser, self._parser = self._parser, None
        ending = reply.begin(channel, method, head, data, end, self)
        if ending is not None and reply.keep_alive:
            parser.feed_data(ending)  # llhttp is then ready for the next head
            self._parser = parser
        return reply

    def chunk_decoder(self) -> ChunkDecoder:
        """Return a decoder at the start of a body: the last one, if its body ended cleanly."""
        chunks = self._chunks
        if chunks is None or chunks.surplus or not chunks.done:
            chunks = self._chunks = ChunkDecoder(self._limit)
        chunks.begin()
        return chunks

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
        self, channel: Channel, method: str, head: bytes, data: bytes, at: int, heads: HeadReader
    ) -> bytes | None:
        """Settle the framing and take ``data`` from ``at`` on.

        It returns what would end the message for the head's parser, if that is at hand.
        """
        self.head = text = head.decode("latin-1")
        self.lowered = lowered = text.lower()
        self.trailers = ""
        self.broken = False
        status = self.status
        _, counted, rest = lowered.partition("\ncontent-length:")
        try:
            length = int(rest.partition("\r")[0]) if counted else _UNTIL_CLOSE
        except ValueError:  # thousands of digits
            raise BadReply("unusable Content-Length") from None
        if status in _BODILESS or method == "HEAD" or (method == "CONNECT" and status < 300):
            self.pieces = []
            self.complete = True
            if data[at:] or status == 101 or method == "CONNECT" or (status == 204 and length > 0):
                self.keep_alive = False
            return None
        if len(data) - at == length:
            self.pieces = [body := data[at:]]
            self.complete = True
            return body
        self.pieces = []
        self.complete = False
        self._channel = channel
        self._chunks: ChunkDecoder | None = None
        self._left = length
        codings = (self.value("transfer-encoding") or "").lower() if length < 0 else ""
        if "," in codings and {*map(str.lower, self.values("transfer-encoding"))} == {"chunked"}:
            codings, self.keep_alive = "chunked", False  # a proxy repeated it
        if codings == "chunked":
            self._chunks = heads.chunk_decoder()
            self.keep_alive &= not lowered.startswith("http/1.0")
        elif codings not in ("", "identity"):
            raise BadReply(f"unsupported Transfer-Encoding: {codings[:80]!r}")
        elif length < 0:
            self.keep_alive = False
            channel.expect_end()
        if len(data) > at:  # llhttp makes its own copies of chunks
            self.feed(memoryview(data)[at:] if self._chunks else data[at:])  # type: ignore[arg-type]
        return _LAST_CHUNK if codings == "chunked" else None

    def feed(self, data: bytes) -> None:
        """Take more of the body, or ``b""`` for the end of the connection."""
        chunks = self._chunks
        if chunks is not None:
            if data:
                chunks.feed(data, self.pieces)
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
        self._channel.deadline = deadline
        size = sum(map(len, self.pieces)) + max(self._left, 0)
        if size > limit:
            raise body_too_large(limit)
        if _TLS_RECORD < self._left < TRUSTED_SIZE:  # enough to gain by, and not too much to trust
            # Only a buffered reader can fill a new ``bytes`` in place, with no copy and no zeroing.
            return io.BufferedReader(_Filler(self), 1).read(size)
        return join_within(self._batches(limit), limit)

    def _batches(self, room: float) -> Iterator[bytes]:
        """Give the body in a few large pieces, and as soon as it may have outgrown ``room``."""
        channel = self._channel
        held = count = sum(map(len, self.pieces))
        try:
            while not self.complete:
                if held > _BATCH or held > room:
                    batch = b"".join(self.pieces)
                    self.pieces.clear()
                    held, room = 0, room - len(batch)
                    yield batch
                # A short read has emptied the socket, unless TLS cut it at the end of a record.
                if count < READ_SIZE and channel.tls is None:
                    channel.wait()
                self.feed(data := channel.recv())
                held += (count := len(data))
        except Exception:
            self.broken = True
            raise
        yield self.read()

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
