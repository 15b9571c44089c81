"""Undoing ``Content-Encoding``, in bounded steps and to the very end."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from urllib3.exceptions import DecodeError
from urllib3.response import HTTPResponse, _get_decoder
from urllib3.util.request import ACCEPT_ENCODING

from greenpool.wire.errors import BadReply

__all__ = ["ACCEPT_ENCODING", "decoded"]

#: The most that one step takes in and gives out, whatever the compression ratio.
_INPUT = 128 * 1024
_OUTPUT = 1024 * 1024
_MAX_LAYERS = 5
_ERRORS: tuple[type[Exception], ...] = (*HTTPResponse.DECODER_ERROR_CLASSES, DecodeError)


def decoded(pieces: Iterable[bytes], encodings: list[str]) -> Iterable[bytes]:
    """Decode a body. One with an encoding that is not installed is left as it came."""
    names = [name.strip() for name in ",".join(encodings).lower().split(",")]
    names = [name for name in names if name not in ("", "identity")]
    if len(names) > _MAX_LAYERS:
        raise BadReply(f"the body is encoded {len(names)} times over")
    if all(name in HTTPResponse.CONTENT_DECODERS for name in names):
        for name in reversed(names):
            pieces = _undo(name, pieces)
    return pieces


def _undo(name: str, pieces: Iterable[bytes]) -> Iterator[bytes]:
    decoder: Any = _Gzip() if name.endswith("gzip") else _get_decoder(name)
    started = False
    for piece in pieces:
        for start in range(0, len(piece), _INPUT):
            started = True
            data = piece[start : start + _INPUT]
            while True:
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
            self._junk |= bool(data) and not b"\x1f\x8b".startswith(data[:2])
            if self._junk or not data:
                return b""
            self._obj = zlib.decompressobj(16 + zlib.MAX_WBITS)
        output = self._obj.decompress(data, limit)
        self._tail = self._obj.unused_data if self._obj.eof else self._obj.unconsumed_tail
        return output
