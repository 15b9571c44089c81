"""A reply, presented as a urllib3 response."""

from __future__ import annotations

import io
import math
from collections import deque
from collections.abc import Callable, Generator
from functools import cached_property
from http.client import HTTPMessage
from typing import Any

from urllib3 import HTTPHeaderDict, HTTPResponse
from urllib3.exceptions import ResponseNotChunked

from greenpool.wire.messages import Reply

_VERSIONS = {"HTTP/1.0": 10, "HTTP/1.1": 11, "HTTP/2": 20}


class ReplyFile(io.BufferedIOBase):
    """What urllib3 and requests expect of an ``http.client`` response."""

    def __init__(self, reply: Reply, abort: Callable[[], None]) -> None:
        self.reply = reply
        self._abort = abort
        self._pieces: deque[bytes | memoryview] = deque()
        self._given_up = False
        self.status = reply.status
        self.reason = reply.reason
        self.version = _VERSIONS.get(reply.version, 11)

    @cached_property
    def msg(self) -> HTTPMessage:
        message = HTTPMessage()
        for name, value in self.reply.fields():
            message.set_raw(name, value)
        return message

    def readable(self) -> bool:
        return True

    def isclosed(self) -> bool:
        reply = self.reply
        return self._given_up or (reply.complete and not (any(self._pieces) or any(reply.pieces)))

    def close(self) -> None:
        if not (self.reply.complete or self._given_up):
            self._abort()
        self._given_up = True
        super().close()

    def __del__(self) -> None:
        """Do not close: a finalizer can run anywhere, and the connection is not ours."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            if self._given_up:
                return b""
            rest = self.reply.read_all()
            rest = b"".join([*self._pieces, rest]) if self._pieces else rest
            self._pieces.clear()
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
        reply, pieces = self.reply, self._pieces
        while not pieces:
            if self._given_up or (reply.complete and not reply.pieces):
                return None
            if not reply.pieces:
                reply.receive(math.inf)
            pieces.extend(reply.pieces)
            reply.pieces.clear()
        piece = pieces.popleft()
        if size is not None and 0 <= size < len(piece):
            piece = memoryview(piece)
            pieces.appendleft(piece[size:])
            return piece[:size]
        return piece


class Urllib3Response(HTTPResponse):
    """urllib3's response. Its own chunk reader would bypass the parser, so that is replaced."""

    @classmethod
    def of(cls, reply: Reply, abort: Callable[[], None], **options: Any) -> Urllib3Response:
        file: Any = ReplyFile(reply, abort)
        headers = HTTPHeaderDict()
        for name, value in reply.fields():
            headers.add(name, value)
        return cls(
            body=file,
            headers=headers,
            status=file.status,
            version=file.version,
            version_string=reply.version,
            reason=file.reason,
            original_response=file,
            **options,
        )

    def supports_chunked_reads(self) -> bool:
        return True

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
