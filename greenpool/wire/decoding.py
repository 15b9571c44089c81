"""Undoing ``Content-Encoding``, in bounded steps and to the very end."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Protocol

from urllib3 import HTTPResponse, response
from urllib3.exceptions import DecodeError
from zlib_ng import zlib_ng as zlib

from greenpool.wire.errors import BadReply
from greenpool.wire.private.urllib3 import DECODERS
from greenpool.wire.waiting import Turn

#: The most that one step takes in and gives out, whatever the compression ratio.
_INPUT = 128 * 1024
_OUTPUT = 1024 * 1024
#: One step of zstd goes through every frame that it is given, and a frame can be nine bytes.
_ZSTD_INPUT = 16 * 1024
_MAX_LAYERS = 5
_ERRORS: tuple[Any, ...] = (
    *HTTPResponse.DECODER_ERROR_CLASSES,
    DecodeError,
    zlib.error,
)


class Timed(Protocol):
    #: When the work in hand must end. It is read afresh at each step.
    deadline: float


def decoded(pieces: Iterable[bytes], encodings: list[str], clock: Timed) -> Iterable[bytes]:
    """Decode a body. One with an encoding that is not installed is left as it came.

    A few bytes can stand for hours of work, so this yields and keeps time between steps.
    """
    for name in _layers(",".join(encodings)):
        pieces = _undo(name, pieces, clock)
    return pieces


@lru_cache(maxsize=16)
def _layers(header: str) -> tuple[str, ...]:
    """Return the encodings to undo, the outermost first."""
    names = [name.strip() for name in header.lower().split(",")]
    names = [name for name in names if name not in ("", "identity")]
    if len(names) > _MAX_LAYERS:
        raise BadReply(f"the body is encoded {len(names)} times over")
    known = all(name in HTTPResponse.CONTENT_DECODERS for name in names)
    return tuple(reversed(names)) if known else ()


def _undo(name: str, pieces: Iterable[bytes], clock: Timed) -> Iterator[bytes]:
    decoder = _decoder_for(name)
    step = _ZSTD_INPUT if name == "zstd" else _INPUT
    started = False
    turn = Turn()
    for piece in pieces:
        for start in range(0, len(piece), step):
            started = True
            data = piece[start : start + step]
            while True:
                turn.share(clock.deadline)
                try:
                    output = decoder.decompress(data, _OUTPUT)
                except _ERRORS as error:
                    raise BadReply(f"the body is not valid {name}: {error}") from None
                if output:
                    yield output
                if len(output) < _OUTPUT and not decoder.has_unconsumed_tail:
                    break
                data = b""
    # urllib3 does not ask this, and so returns what there is of a truncated body.
    inner = decoder._obj
    if started and not (inner.is_finished() if name == "br" else inner.eof):
        raise BadReply(f"the {name} body was cut short")


def _decoder_for(name: str) -> Any:
    if name in _OWN_DECODERS:
        return _OWN_DECODERS[name]()
    DECODERS.require()
    return response._get_decoder(name)


class _Gzip:
    """Like urllib3's decoder, which cannot tell a damaged later member from trailing junk."""

    def __init__(self) -> None:
        self._obj = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self._tail = b""
        self._junk = False

    @property
    def has_unconsumed_tail(self) -> bool:
        return bool(self._tail)

    def decompress(self, data: bytes, limit: int) -> bytes:
        data, self._tail = self._tail + data, b""
        if self._obj.eof:
            self._junk |= bool(data) and data[0] != 0x1F  # a read may end after one byte
            if self._junk or not data:
                return b""
            self._obj = zlib.decompressobj(16 + zlib.MAX_WBITS)
        output = self._obj.decompress(data, limit)
        self._tail = self._obj.unused_data if self._obj.eof else self._obj.unconsumed_tail
        return output


class _Deflate:
    """Like urllib3's decoder, which keeps the end of a bare stream back when output is limited."""

    def __init__(self) -> None:
        self._obj = zlib.decompressobj()
        self._start: bytes | None = b""

    @property
    def has_unconsumed_tail(self) -> bool:
        return bool(self._obj.unconsumed_tail) and not self._obj.eof

    def decompress(self, data: bytes, limit: int) -> bytes:
        if self._start is not None:
            data = self._start = self._start + data
            if len(data) < 2:
                return b""
            self._start = None
            if data[0] & 0x0F != zlib.DEFLATED or int.from_bytes(data[:2]) % 31:
                self._obj = zlib.decompressobj(-zlib.MAX_WBITS)  # some servers omit zlib's header
        if self._obj.eof:
            return b""
        return self._obj.decompress(self._obj.unconsumed_tail + data, limit)


_OWN_DECODERS = {"gzip": _Gzip, "x-gzip": _Gzip, "deflate": _Deflate}
