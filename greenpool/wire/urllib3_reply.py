"""A reply, presented as a urllib3 response."""

from collections.abc import Callable, Generator
from typing import Any

from urllib3 import HTTPHeaderDict, HTTPResponse, response
from urllib3.exceptions import ResponseNotChunked

from greenpool.wire.messages import Reply
from greenpool.wire.reply_files import VERSIONS, CountedFile, PiecemealFile

#: urllib3's constructor would take a fifth of a small exchange, mostly to work out the framing
#: that the parser knows already. So responses start as copies of a blank one.
_BLANK = vars(HTTPResponse(preload_content=False))


def _headers_of(lines: list[str]) -> HTTPHeaderDict:
    headers = HTTPHeaderDict.__new__(HTTPHeaderDict)
    entries: dict[str, list[str]] = {}
    headers._container = entries
    for line in filter(None, lines):
        name, _, value = line.partition(":")
        if (key := name.lower()) in entries:
            entries[key].append(value.strip(" \t"))
        else:
            entries[key] = [name, value.strip(" \t")]
    return headers


class Urllib3Response(HTTPResponse):
    """urllib3's response. Its own chunk reader would bypass the parser, so that is replaced."""

    @classmethod
    def of(
        cls,
        reply: Reply,
        abort: Callable[[], None],
        sock: Any = None,
        *,
        request_method: str,
        request_url: str,
        preload_content: bool = True,
        decode_content: bool = True,
        enforce_content_length: bool = True,
    ) -> Urllib3Response:
        """Return the response for ``reply``, whose socket, if it has its own, is ``sock``."""
        first, *lines = reply.head.split("\r\n")
        version, _, rest = first.partition(" ")
        headers = _headers_of(lines)
        entries = headers._container
        self = cls.__new__(cls)
        vars(self).update(_BLANK)
        self.headers = headers
        self.status = reply.status
        self.version = VERSIONS.get(version, 11)
        self.version_string = version
        self.reason = rest.partition(" ")[2].strip()
        self.decode_content = decode_content
        self.enforce_content_length = enforce_content_length
        self._request_url = request_url
        self._sock_shutdown = sock and sock.shutdown
        self._decoded_buffer = response.BytesQueueBuffer()
        if "transfer-encoding" in entries:
            self.chunked = "chunked" in headers["transfer-encoding"].lower()
        if reply.complete and not self.chunked and "content-length" in entries:
            length: int | None = sum(map(len, reply.pieces))
        else:
            length = self._init_length(request_method)
        counted = length is not None and self.version < 20
        file: Any = (CountedFile if counted else PiecemealFile)(reply, abort, sock)
        self._fp = self._original_response = file
        self.length_remaining = file.length = length
        file.chunked = self.chunked
        if preload_content:
            self._body = self.read()
        return self

    def read(
        self,
        amt: int | None = None,
        decode_content: bool | None = None,
        cache_content: bool = False,
    ) -> bytes:
        if amt is None and not cache_content and self._is_ready():
            return self._take_rest()
        if amt and 0 < amt < (self.length_remaining or 0) and self._is_plain():
            if len(data := self._take(amt)) == amt:
                return data
            # The body was cut short. When it is decoding, urllib3 holds such a piece back.
            if data and not (self.decode_content if decode_content is None else decode_content):
                return data
            self._decoded_buffer.put(data)
        return super().read(amt, decode_content, cache_content)

    def stream(
        self, amt: int | None = 2**16, decode_content: bool | None = None
    ) -> Generator[bytes]:
        fits = 0 < (self.length_remaining or 0) <= (amt or 0)
        if fits and self._is_ready() and "read" not in vars(self):
            yield self._take_rest()
        else:
            yield from super().stream(amt, decode_content)

    def _is_plain(self) -> bool:
        """Say whether what is left of the body comes from the file just as it is."""
        file: Any = self._fp
        return type(file) is CountedFile and not (
            file.ended
            or "content-encoding" in self.headers._container
            or self._decoder is not None
            or (self._fp_bytes_read and self._decoded_buffer)
        )

    def _is_ready(self) -> bool:
        """Say whether the body is plain, unread and all here."""
        file: Any = self._fp
        return not self._fp_bytes_read and self._is_plain() and file.reply.complete

    def _take_rest(self) -> bytes:
        data = self._take(None)
        self.release_conn()
        return data

    def _take(self, size: int | None) -> bytes:
        """Read from a plain body. urllib3's own way costs more than the read does. May yield."""
        file: Any = self._fp
        try:
            data: bytes = file.read(size)
        except BaseException:
            with self._error_catcher():
                raise
        self._fp_bytes_read += len(data)
        self.length_remaining = file.length
        self._uncached_read_occurred = self._decoder_initialized = True
        return data

    def supports_chunked_reads(self) -> bool:
        file: Any = self._fp
        return type(file) is PiecemealFile  # a cache may have wrapped it, to see every read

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
