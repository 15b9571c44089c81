"""A reply's body, as the ``http.client`` response that urllib3 and its users expect to find."""

import io
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from http.client import HTTPMessage, IncompleteRead
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from greenpool.wire.errors import BadReply
from greenpool.wire.http1_reply import TRUSTED_SIZE, Http1Reply
from greenpool.wire.messages import Reply
from greenpool.wire.waiting import Turn

VERSIONS = {"HTTP/1.0": 10, "HTTP/1.1": 11, "HTTP/2": 20}

#: Smaller reads are served from a buffer of this size, and larger ones straight from the socket.
_BUFFER_SIZE = 64 * 1024
#: One read can bring thousands of tiny chunks, and the caller's code runs for each.
_MANY_PIECES = 256


class ReplyFile(io.BufferedIOBase):
    """What both kinds share. Even an empty body is open until it is read, which ends the loan."""

    #: What is left to read, if that is known.
    length: int | None = None
    #: It was read to its end, or given up.
    ended = False
    chunked = False

    def __init__(self, reply: Reply, abort: Callable[[], None], sock: Any) -> None:
        self.reply = reply
        self._abort = abort
        self._sock = sock

    @cached_property
    def msg(self) -> HTTPMessage:
        message = HTTPMessage()
        for name, value in self.reply.fields():
            message.set_raw(name, value)
        return message

    @property
    def fp(self) -> Any:
        """Libraries read from this, find the socket in it, and take ``None`` for the end."""
        if self.ended:
            return None
        raw = SimpleNamespace(_sock=self._sock)
        return SimpleNamespace(raw=raw, read=self.read, read1=self.read1, readline=self.readline)

    status = code = property(lambda self: self.reply.status)
    reason = property(lambda self: self.reply.reason)
    version = property(lambda self: VERSIONS.get(self.reply.version, 11))
    headers = property(lambda self: self.msg)

    def info(self) -> HTTPMessage:
        return self.msg

    def getcode(self) -> int:
        return self.reply.status

    def getheaders(self) -> list[tuple[str, str]]:
        return self.reply.fields()

    def getheader(self, name: str, default: str | None = None) -> str | None:
        return ", ".join(self.reply.values(name.lower())) or default

    def fileno(self) -> int:
        return super().fileno() if self._sock is None else int(self._sock.fileno())

    def readable(self) -> bool:
        return True

    def isclosed(self) -> bool:
        return self.ended

    def close(self) -> None:
        if not (self.reply.complete or self.ended):
            self._abort()
        self.ended = True
        super().close()

    def __del__(self) -> None:
        """Do not close: a finalizer can run anywhere, and the connection is not ours."""


class CountedFile(ReplyFile):
    """An HTTP/1 body of known length. If it is cut short, urllib3 decides whether that matters."""

    length: int
    reply: Http1Reply
    _reader: io.BufferedIOBase | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        if self.ended:
            return b""
        left = self.length
        whole = size is None or size < 0
        if size is None or not 0 <= size <= left:
            size = left
        if whole and self._reader is None and self.reply.complete:
            data = self.reply.read_all()
        elif whole and size > TRUSTED_SIZE:
            data = b"".join(iter(lambda: self.read(_BUFFER_SIZE * 16), b""))
        else:
            data = (self._reader or self._open(size)).read(size)
        self.length = left = left - len(data)
        self.ended = not left
        if whole and left:
            raise IncompleteRead(data, left)
        return data

    def read1(self, size: int | None = -1, /) -> bytes:
        if self.ended:
            return b""
        size = _BUFFER_SIZE if size is None or size < 0 else size
        data = (self._reader or self._open(size)).read1(min(size, self.length, TRUSTED_SIZE))
        self.length -= len(data)
        self.ended = not self.length
        return data

    def _open(self, size: int) -> io.BufferedIOBase:
        if self.reply.complete:
            self._reader = io.BytesIO(self.reply.read_all())
        else:  # only a buffered reader can fill a new ``bytes`` in place, with no copy
            buffer_size = _BUFFER_SIZE if size < min(_BUFFER_SIZE // 2, self.length) else 1
            self._reader = io.BufferedReader(_Source(self.reply, self.length), buffer_size)
        return self._reader


class _Source(io.RawIOBase):
    def __init__(self, reply: Http1Reply, length: int) -> None:
        self._reply = reply
        self._arrived = memoryview(b"".join(reply.pieces))
        self._to_come = length - len(self._arrived)
        reply.pieces.clear()

    def readinto(self, view: Any) -> int:
        if self._arrived:
            count = min(len(view), len(self._arrived))
            view[:count] = self._arrived[:count]
            self._arrived = self._arrived[count:]
            return count
        try:
            count = self._to_come and self._reply.read_into(view[: self._to_come])
        except BadReply:
            return 0
        self._to_come -= count
        return count

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return 0


class PiecemealFile(ReplyFile):
    """Any other body: in chunks, in HTTP/2 frames, or until the connection ends."""

    #: Why no more will arrive. It is raised once what did arrive has been read.
    _failure: tuple[object, ...] | None = None

    @cached_property
    def _pieces(self) -> deque[bytes | memoryview]:
        return deque()

    @cached_property
    def _turn(self) -> Turn:
        return Turn()

    @property
    def chunk_left(self) -> int | None:
        """Docker's SDK reads a message as one byte and then this many. May yield."""
        if not self.chunked or self.ended:
            return None
        with suppress(BadReply):  # the next read will raise it
            while all(self._pieces) and self._receive():
                pass
        return sum(map(len, takewhile(len, self._pieces)))

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            if self._failure is not None:
                raise BadReply(*self._failure)
            rest = b"" if self.ended else b"".join([*self._pieces, self.reply.read_all()])
            self.ended = True
            return rest
        parts = []
        while size and (part := self._next(size)) is not None:
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def read1(self, size: int | None = -1, /) -> bytes:
        while size != 0 and (part := self._next(size)) is not None:
            if part:
                return bytes(part)
        return b""

    def read_chunk(self, size: int | None) -> bytes:
        """Return the rest of the current chunk, up to ``size`` bytes: ``b""`` at the end."""
        parts: list[bytes | memoryview] = []
        while size != 0 and (part := self._next(size)) is not None and (part or not parts):
            if part:
                parts.append(part)
                size = size and size - len(part)
        return b"".join(parts)

    def _next(self, size: int | None) -> bytes | memoryview | None:
        """Return up to ``size`` bytes, which are none at a chunk's end. ``None`` ends the body."""
        pieces = self._pieces
        if self.ended or not (pieces or self._receive()):
            self.ended = True
            return None
        if len(pieces) > _MANY_PIECES:
            self._turn.share()
        piece = pieces.popleft()
        if size is not None and 0 <= size < len(piece):
            piece = memoryview(piece)
            pieces.appendleft(piece[size:])
            return piece[:size]
        return piece

    def _receive(self) -> bool:
        """Wait for more pieces. False: there are none to come. May yield."""
        reply = self.reply
        while not reply.pieces:
            if reply.complete:
                return False
            if self._failure is not None:
                raise BadReply(*self._failure)
            try:
                reply.receive(math.inf)
            except BadReply as error:
                self._failure = error.args
        self._pieces.extend(reply.pieces)
        reply.pieces.clear()
        return True
