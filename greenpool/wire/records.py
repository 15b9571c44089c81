"""Two ways to read TLS that Python lacks. Both are non-blocking, and look like its SSL object."""

import ssl
from collections.abc import Callable
from typing import Any

from urllib3.util.ssltransport import SSLTransport

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
TLS_ENDED = (ssl.SSLEOFError, ssl.SSLZeroReturnError)

_STEP = 96 * 1024


class WholeRecords:
    """Tells a clean end from a cut, for a body that ends with its connection.

    Python reports a reset, half a record and a close with no alert as the same error. Only the
    last is an ordinary end, so this looks at the transport before OpenSSL does. ``peek`` says
    whether the transport has more, and raises if it was reset or if it would block.
    """

    def __init__(self, tls: Any, peek: Callable[[], object]) -> None:
        self._tls = tls
        self._peek = peek
        self._in_a_record = False

    def read(self, size: int) -> bytes:
        if self._tls.pending() or self._peek():
            self._in_a_record = True
            try:
                data: bytes = self._tls.read(size)
            except ssl.SSLEOFError:
                pass
            else:
                self._in_a_record = False
                return data
        if self._in_a_record:
            raise ConnectionAbortedError("the connection ended in the middle of a TLS record")
        return b""


class InnerTLS:
    """TLS inside a proxy's TLS, over the memory buffers that urllib3 did the handshake on."""

    def __init__(self, transport: SSLTransport, outer: Any, peek: Callable[[], object]) -> None:
        self._transport = transport
        self._outer = outer
        self._read_outer = WholeRecords(outer, peek).read
        self._unsent = b""
        self._accepted = 0

    def pending(self) -> int:
        transport = self._transport
        return int(transport.sslobj.pending() + transport.incoming.pending + self._outer.pending())

    def peek(self) -> bool:
        """Take in more from the proxy, and say whether there was any."""
        if data := self._read_outer(_STEP):
            self._transport.incoming.write(data)
        else:
            self._transport.incoming.write_eof()
        return bool(data)

    def read(self, size: int, *buffer: Any) -> Any:
        while True:
            try:
                return self._transport.sslobj.read(size, *buffer)
            except ssl.SSLWantReadError:
                pass
            if not self._accepted:  # reading may have made an answer, such as a certificate
                self._flush()
            self.peek()

    def write(self, data: bytes | memoryview) -> int:
        if not self._accepted:
            self._accepted = self._transport.sslobj.write(data[:_STEP])
        self._flush()
        count, self._accepted = self._accepted, 0
        return count

    def _flush(self) -> None:
        while unsent := self._unsent or self._transport.outgoing.read():
            self._unsent = unsent
            self._unsent = unsent[self._outer.write(unsent) :]
