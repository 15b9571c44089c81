"""Request bodies: their pieces, their length, and how the two go on the wire."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

type Piece = bytes | memoryview
type Body = bytes | Iterable[Piece] | None

#: How much of a file is read at a time.
BLOCK_SIZE = 256 * 1024


def frame_as_told(lines: dict[str, str], body: Body, length: int | None) -> tuple[Body, int | None]:
    """Obey the caller's own framing headers, and return the body and the length to send.

    ``lines`` has each header's text by its name in lower case. The framing headers are taken out
    of it, because each protocol writes its own. A length of ``None`` sends an iterable in chunks.
    """
    counted = lines.pop("content-length", None)
    coding = lines.pop("transfer-encoding", None)
    if coding:
        if _value(coding).lower() != "chunked":
            raise ValueError("the only Transfer-Encoding that can be sent is chunked")
        return (body or b"",) if body is None or isinstance(body, bytes) else body, None
    if not counted:
        return body, length
    if not ((value := _value(counted)).isascii() and value.isdigit()):
        raise ValueError(f"Content-Length must be a whole number, not {value!r}")
    if body is None:
        body = b""
    if isinstance(body, bytes) and len(body) != int(value):
        raise ValueError(f"Content-Length is {value}, but the body has {len(body)} bytes")
    return body, int(value)


def pieces_of(source: Any, length: int | None = None) -> Iterator[Piece]:
    """Give a file, a buffer, text, or an iterable of buffers or text, as bytes. May yield.

    A file is read only as far as ``length``, since it may have grown since that was measured.
    """
    if hasattr(source, "read"):
        left = math.inf if length is None else length
        while left > 0 and (block := source.read(min(left, BLOCK_SIZE))):
            piece = _as_bytes(block)
            left -= len(piece)
            yield piece
        return
    try:
        whole = _as_bytes(source)
    except TypeError:
        yield from as_bytes(source)
    else:
        yield whole


def as_bytes(chunks: Iterable[Any]) -> Iterator[Piece]:
    """Give each chunk of a body in a form whose ``len`` counts bytes."""
    return (_as_bytes(chunk) for chunk in chunks if chunk)


def measured(body: Iterable[Piece], length: int | None) -> Iterator[Piece]:
    """Give a body's non-empty pieces. Surplus bytes would be taken for the next request."""
    left = math.inf if length is None else length
    for piece in body:
        left -= len(piece)
        if left < 0:
            raise ValueError(f"the body is longer than its Content-Length, {length}")
        if piece:
            yield piece
    if length is not None and left:
        raise ValueError(f"the body is {left} bytes short of its Content-Length, {length}")


def in_chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Give non-empty pieces in HTTP/1.1's chunked coding, and then its end."""
    for piece in pieces:
        yield b"".join((b"%x\r\n" % len(piece), piece, b"\r\n"))
    yield b"0\r\n\r\n"


def _as_bytes(chunk: Any) -> Piece:
    if type(chunk) is bytes:
        return chunk
    return chunk.encode() if isinstance(chunk, str) else memoryview(chunk).cast("B")


def _value(line: str) -> str:
    return line.partition(":")[2].strip()
