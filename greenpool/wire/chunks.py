"""Decoding HTTP/1.1's chunked bodies, with llhttp."""

from contextlib import suppress
from functools import partial

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from greenpool.wire.errors import BadReply
from greenpool.wire.messages import head_too_large

_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class ChunkDecoder:
    """Decodes one connection's chunked bodies, one after another."""

    def __init__(self, max_trailers: int) -> None:
        self._limit = max_trailers
        self._decoded: list[bytes] = []
        self._fields: list[tuple[bytes, bytes]] = []
        #: Something followed the body, or its end was suspect. The decoder is then spent.
        self.surplus = False
        self.on_body = self._decoded.append
        self.on_chunk_complete = partial(self._decoded.append, b"")
        self._parser = HttpResponseParser(self)
        # Bare line feeds stay errors: told to allow them, llhttp can take a chunk's first byte
        # for the end of its size line.
        self._parser.set_dangerous_leniencies(
            lenient_spaces_after_chunk_size=True, lenient_chunked_length=True
        )

    def begin(self) -> None:
        """Start on a body."""
        self.done = False
        self.trailers = ""
        self._overhead = 0
        self._parser.feed_data(_HEAD)
        self._fields.clear()

    def feed(self, data: bytes, pieces: list[bytes]) -> None:
        """Add what ``data`` holds to ``pieces``, with an empty piece at the end of each chunk."""
        decoded = self._decoded
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            if not self.done:
                raise BadReply(f"a malformed chunked body: {error}") from None
            self.surplus = True
        finally:
            # Trailers and chunk extensions could go on for ever without giving any of the body.
            self._overhead = 0 if decoded else self._overhead + len(data)
            pieces += decoded
            decoded.clear()
        if self.done and self._fields:
            self.trailers = b"".join([b"%b: %b\r\n" % f for f in self._fields]).decode("latin-1")
            self.surplus |= "\ncontent-length:" in f"\n{self.trailers.lower()}"
        if self._overhead > self._limit or len(self.trailers) > self._limit:
            raise head_too_large(self._limit)

    def end(self) -> None:
        """Take the end of the connection. After the last chunk, a blank line is all it can lack."""
        with suppress(BadReply):
            self.feed(b"\r\n", [])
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
