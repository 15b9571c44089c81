"""HTTP/1.1 on one connection."""

from __future__ import annotations

import re
import ssl
from time import monotonic

from greenpool.wire.channel import Channel
from greenpool.wire.errors import BadReply, NoReply
from greenpool.wire.framing import Body, in_chunks, measured
from greenpool.wire.http1_reply import HeadReader, Http1Reply
from greenpool.wire.messages import EARLY_LIMIT, answered_too_much

#: Up to this size, copying a body onto its head is cheaper than a second system call.
JOIN_LIMIT = 64 * 1024

PEER_GONE = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
asks_to_close = re.compile(r"^connection:.*\bclose\b", re.IGNORECASE | re.MULTILINE).search
_promises_to_stay = re.compile(r"\n(?:proxy-)?connection:.*\bkeep-alive\b").search


class Http1:
    """An :class:`~greenpool.wire.messages.Exchange` that has its connection to itself.

    Through a forwarding proxy, ``prefix`` makes targets absolute and ``proxy_fields`` logs in.
    """

    __slots__ = (
        "_early",
        "_heads",
        "_method",
        "_prefix",
        "_proxy_fields",
        "_reply",
        "channel",
        "sent",
        "set_timeout",
    )

    def __init__(
        self, channel: Channel, max_header_size: int, prefix: str = "", proxy_fields: str = ""
    ) -> None:
        self.channel = channel
        self.set_timeout = channel.set_timeout
        self._heads = HeadReader(max_header_size)
        self._prefix = prefix
        self._proxy_fields = proxy_fields
        #: The request in progress, if any, and its reply once the head has come.
        self._method: str | None = None
        self._reply: Http1Reply | None = None
        #: The request went out whole, and did not ask for the connection to be closed.
        self.sent = False
        #: Bytes that were read while the request was being sent.
        self._early = 0

    def finish(self) -> bool:
        """Forget the last exchange, and say whether the connection is fit for another."""
        if self._method is not None:
            reply = self._reply
            if reply is None or not (self.sent and reply.complete and reply.keep_alive):
                return False
            # Some proxies, such as Tinyproxy, close after each reply without saying so. A POST
            # that raced that close would fail, so a proxy has to promise to stay.
            if self._prefix and not _promises_to_stay(reply.lowered):
                return False
            self._method = self._reply = None
            self._early = 0
        return not self.channel.closed

    def send(
        self, method: str, target: str, fields: str, body: Body, length: int | None, deadline: float
    ) -> None:
        """Send a request, stopping early if the server turns it down or hangs up. May yield."""
        if body is None:
            whole = self.write(self.begin(method, target, fields, deadline))
        elif type(body) is bytes:
            head = self.begin(method, target, f"{fields}Content-Length: {len(body)}\r\n", deadline)
            small = len(body) <= JOIN_LIMIT
            whole = self.write(head + body) if small else self.write(head) and self.write(body)
        else:
            framing = (
                "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
            )
            head = self.begin(method, target, f"{fields}{framing}\r\n", deadline)
            pieces = measured(body, length)  # type: ignore[arg-type]
            if length is None:
                pieces = in_chunks(pieces)
            whole = self.write(head) and all(map(self._write_in_time, pieces))
        self.sent = whole and not ("lose" in fields and asks_to_close(fields))

    def begin(self, method: str, target: str, fields: str, deadline: float) -> bytes:
        """Start an exchange whose fields include its framing, and return the head to write."""
        if self._method is not None and not self.finish():
            raise ConnectionError("the last exchange on this connection did not end cleanly")
        if self._prefix:
            target = self._prefix + target if target.startswith("/") else target
            fields += self._proxy_fields
        head = f"{method} {target} HTTP/1.1\r\n{fields}\r\n".encode("latin-1")
        self._method = method
        self.sent = False
        self.channel.deadline = deadline
        return head

    def write(self, data: bytes | memoryview) -> bool:
        """Send all of ``data``. False: the server wants no more of it. May yield."""
        channel = self.channel
        try:
            while (count := channel.send_nowait(data)) < len(data):
                if monotonic() > channel.deadline:
                    raise TimeoutError("timed out")
                if count:
                    data = memoryview(data)[count:]
                elif not self._wait_for_room():
                    return False
        except PEER_GONE:
            return False
        return True

    def receive(self) -> Http1Reply:
        """Wait for the final reply's head. Yields."""
        channel = self.channel
        try:
            if not self._early:
                channel.wait()  # the reply cannot be here yet, and a failed read costs more
            while self._reply is None:
                data = channel.recv_nowait() or channel.recv()
                if not data:
                    raise self._hung_up()
                self._reply = self._heads.feed(data, self._method or "", channel)
                if self._reply is None and monotonic() > channel.deadline:
                    raise TimeoutError("timed out")
        except ConnectionResetError as error:
            if isinstance(error, NoReply):
                raise
            raise self._hung_up() from error
        return self._reply

    def abort(self) -> None:
        self.channel.close()

    def _write_in_time(self, piece: bytes | memoryview) -> bool:
        if monotonic() > self.channel.deadline:  # a fast reader never makes us wait
            raise TimeoutError("timed out")
        return self.write(piece)

    def _hung_up(self) -> Exception:
        if self._heads.started:
            return BadReply("the connection ended in the middle of the headers")
        return NoReply("the server closed the connection without replying")

    def _wait_for_room(self) -> bool:
        """Listen while waiting to send: a server that is answering may have stopped reading."""
        channel, reply = self.channel, self._reply
        if channel.wait_to_send(or_read=reply is None or not reply.complete):
            return True
        while (data := channel.recv_nowait()) and self._early <= EARLY_LIMIT:
            self._early += len(data)
            if reply is None:
                self._reply = reply = self._heads.feed(data, self._method or "", channel)
            else:
                reply.feed(data)
            if reply is not None and (reply.status >= 300 or reply.complete):
                return reply.status < 300
        if data:
            raise answered_too_much()
        return data is None
