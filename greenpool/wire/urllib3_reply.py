"""A reply, presented as a urllib3 response."""

from __future__ import annotations

import io
import math
from collections import deque
from collections.abc import Callable, Generator
from functools import cached_property
from http.client import HTTPMessage, IncompleteRead
from types import SimpleNamespace
from typing import Any

from urllib3 import HTTPHeaderDict, HTTPResponse
from urllib3.exceptions import ResponseNotChunked

from greenpool.wire.channel import READ_SIZE
from greenpool.wire.errors import BadReply
from greenpool.wire.http1_reply import Http1Reply
from greenpool.wire.messages import Reply

_VERSIONS = {"HTTP/1.0": 10, "HTTP/1.1": 11, "HTTP/2": 20}


class ReplyFile(io.BufferedIOBase):
    """What urllib3 and requests expect of an ``http.client`` response."""

    #: What is left to read of an HTTP/1 body, if its length is known.
    length: int | None = None
    #: Even an empty body is open until it is read, since reading is what ends the loan.
    untouched = True
    _given_up = False
    #: Why no more will arrive. It is raised once what did arrive has been read.
    _failure: BadReply | None = None

    def __init__(self, reply: Reply, abort: Callable[[], None], sock: Any) -> None:
        self.reply = reply
        self._abort = abort
        self._sock = sock
        self._pieces: deque[bytes | memoryview] = deque()

    @cached_property
    def msg(self) -> HTTPMessage:
        message = HTTPMessage()
        for name, value in self.reply.fields():
            message.set_raw(name, value)
        return message

    @property
    def fp(self) -> Any:
        """Libraries find the socket at ``fp.raw._sock``, and take ``None`` for the body's end."""
        return None if self.isclosed() else SimpleNamespace(raw=SimpleNamespace(_sock=self._sock))

    status = property(lambda self: self.reply.status)
    reason = property(lambda self: self.reply.reason)
    version = property(lambda self: _VERSIONS.get(self.reply.version, 11))
    headers = property(lambda self: self.msg)

    def info(self) -> HTTPMessage:
        return self.msg

    def getheaders(self) -> list[tuple[str, str]]:
        return self.reply.fields()

    def getheader(self, name: str, default: str | None = None) -> str | None:
        return ", ".join(self.reply.values(name.lower())) or default

    def fileno(self) -> int:
        return super().fileno() if self._sock is None else int(self._sock.fileno())

    def readable(self) -> bool:
        return True

    def isclosed(self) -> bool:
        reply = self.reply
        if self._given_up or not reply.complete:
            return self._given_up
        return not (self.untouched or any(self._pieces) or any(reply.pieces))

    def close(self) -> None:
        if not (self.reply.complete or self._given_up):
            self._abort()
        self._given_up = True
        super().close()

    def __del__(self) -> None:
        """Do not close: a finalizer can run anywhere, and the connection is not ours."""

    def read(self, size: int | None = -1, /) -> bytes:
        self.untouched = False
        left = self.length
        if size is None or size < 0:
            data = self._read_up_to(left)
            if self.length and self._failure:
                raise IncompleteRead(data, self.length)
            return data
        return self._read_up_to(size if left is None or size < left else left)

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

    def _read_up_to(self, size: int | None) -> bytes:
        if self.length and size and READ_SIZE < size < 1 << 30:  # more is too much to trust
            # Only a buffered reader can fill a new ``bytes`` in place, with no copy.
            return io.BufferedReader(_Filler(self._fill), 1).read(size)
        parts = []
        while size != 0 and (part := self._next(size)) is not None:
            parts.append(part)
            size = size and size - len(part)
        return b"".join(parts)

    def _fill(self, view: memoryview) -> int:
        reply = self.reply
        assert isinstance(reply, Http1Reply) and self.length is not None
        if self._pieces or reply.pieces or self._given_up or self._failure:
            part = self._next(len(view)) or b""
            view[: len(part)] = part
            return len(part)
        try:
            count = reply.read_into(view)
        except BadReply as error:
            self._failure = error.with_traceback(None)
            return 0
        self.length -= count
        return count

    def _next(self, size: int | None) -> bytes | memoryview | None:
        """Return up to ``size`` bytes, which are none at a chunk's end. ``None`` ends the body."""
        self.untouched = False
        pieces = self._pieces
        if self._given_up or not (pieces or self._receive()):
            return None
        piece = pieces.popleft()
        if size is not None and 0 <= size < len(piece):
            piece = memoryview(piece)
            pieces.appendleft(piece[size:])
            piece = piece[:size]
        if self.length:
            self.length -= len(piece)
        return piece

    def _receive(self) -> bool:
        """Wait for more pieces. False: there are none to come. May yield."""
        reply = self.reply
        while not reply.pieces:
            # urllib3 compares a counted body with its length, unless it was told not to.
            if reply.complete or (self._failure and self.length):
                return False
            if self._failure:
                raise BadReply(*self._failure.args)
            try:
                reply.receive(math.inf)
            except BadReply as error:
                self._failure = error.with_traceback(None)
        self._pieces.extend(reply.pieces)
        reply.pieces.clear()
        return True


class _Filler(io.RawIOBase):
    def __init__(self, fill: Callable[[memoryview], int]) -> None:
        self.readinto = fill  # type: ignore[assignment, method-assign]

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return 0


class Urllib3Response(HTTPResponse):
    """urllib3's response. Its own chunk reader would bypass the parser, so that is replaced."""

    @classmethod
    def of(
        cls,
        reply: Reply,
        abort: Callable[[], None],
        sock: Any = None,
        *,
        preload_content: bool = True,
        version_string: str | None = None,
        **options: Any,
    ) -> Urllib3Response:
        """Return the response for ``reply``, whose socket, if it has its own, is ``sock``."""
        file: Any = ReplyFile(reply, abort, sock)
        headers = HTTPHeaderDict()
        for name, value in reply.fields():
            headers.add(name, value)
        version = reply.version
        response = cls(
            file,
            headers,
            reply.status,
            _VERSIONS.get(version, 11),
            version_string or version,
            reply.reason,
            preload_content=False,
            original_response=file,
            sock_shutdown=sock and sock.shutdown,
            **options,
        )
        if version != "HTTP/2":
            file.length = response.length_remaining
        if not preload_content:
            return response
        if file.length is None or not reply.complete or "\ncontent-encoding:" in reply.lowered:
            response._body = response.read()
        else:  # the same, for a body that is here already and needs no decoding
            response._body = body = reply.read_all()
            response._fp_bytes_read = len(body)
            response.length_remaining = file.length = 0
            file.untouched = False
        return response

    def supports_chunked_reads(self) -> bool:
        return type(self._fp) is ReplyFile  # type: ignore[comparison-overlap]  # caches wrap it

    def read_chunked(
        self, amt: int | None = None, decode_content: bool | None = None
    ) -> Generator[bytes]:
        if not self.chunked:
            raise ResponseNotChunked("the response has no Transfer-Encoding: chunked")
        self._init_decoder()
        file: Any = self._fp
        size = amt if amt is None or amt >= 0 else None
        with self._error_catcher():
            while size != 0:
                pending = self._decoder is not None and self._decoder.has_unconsumed_tail
                chunk = b"" if pending else file.read_chunk(size)
                if not (chunk or pending):
                    break
                if data := self._decode(chunk, decode_content, False, size):
                    yield data
            if decode_content and (data := self._flush_decoder()):
                yield data
