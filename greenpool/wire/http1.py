"""HTTP/1.1 on one connection."""

import math
import re
import ssl
from collections.abc import Iterable
from time import monotonic

from greenpool.wire.batching import send_soon
from greenpool.wire.channel import Channel
from greenpool.wire.errors import BadReply, NoReply, Unprocessed
from greenpool.wire.framing import Body, Piece, in_chunks, measured
from greenpool.wire.http1_reply import HeadReader, Http1Reply
from greenpool.wire.messages import EARLY_LIMIT, Outcome, answered_too_much, outcome_of
from greenpool.wire.threads import shut_down

#: Up to this size, copying a body onto its head is cheaper than a second system call.
JOIN_LIMIT = 64 * 1024

#: An idle connection takes a request of this size whole, even if the kernel is short of memory.
_SMALL = 4096
#: What an idle connection is offered before it is first asked whether it has room.
_FIRST_ROOM = 2 * JOIN_LIMIT
#: What each write uses up of the room, however small it is.
_WRITE_COST = 2048
#: Seconds after which a server that takes no more of a body is thought to have stopped reading.
_PATIENCE = 1.0

#: These ask for a login, which may belong to the connection, as NTLM's does.
_CHALLENGES = (401, 407)
#: The server has given up on the connection, or is the wrong one to ask.
_LAST_REPLIES = (408, 421)

PEER_GONE = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
asks_to_close = re.compile(r"^connection:.*\bclose\b", re.IGNORECASE | re.MULTILINE).search
_promises_to_stay = re.compile(r"\n(?:proxy-)?connection:.*\bkeep-alive\b").search
_find_idle_limit = re.compile(r"\nkeep-alive:.*?\btimeout *= *\"?(\d{1,9})").search


class Http1:
    """An :class:`~greenpool.wire.messages.Exchange` that has its connection to itself.

    Through a forwarding proxy, ``prefix`` makes targets absolute and ``proxy_fields`` logs in.
    """

    __slots__ = (
        "_early",
        "_fresh_until",
        "_heads",
        "_held",
        "_method",
        "_none_sent",
        "_outcome",
        "_prefix",
        "_proxy_fields",
        "_reply",
        "_room",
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
        #: How much more may be sent before waiting for the socket to have room.
        self._room = 0
        #: After this time the server may be closing the connection, as it said it would.
        self._fresh_until = math.inf
        self._outcome: Outcome = None
        #: The connection failed before it had taken a byte of the request.
        self._none_sent = False
        #: A small request that has yet to be sent.
        self._held: bytes | None = None

    def is_fresh(self) -> bool:
        """Say whether an idle connection can take a request. Never yields."""
        return monotonic() < self._fresh_until and self.channel.is_quiet()

    def outcome(self) -> Outcome:
        """Say how the server did in the exchange that is about to be finished."""
        if (reply := self._reply) is None:
            return self._outcome
        return "failed" if reply.broken else outcome_of(reply.status)

    def finish(self) -> bool:
        """Forget the last exchange, and say whether the connection is fit for another."""
        if self._method is not None:
            reply = self._reply
            if reply is None or not (self.sent and reply.complete and reply.keep_alive):
                return False
            if reply.status in _LAST_REPLIES:
                return False
            # Some proxies, such as Tinyproxy, close after each reply without saying so. A POST
            # that raced that close would fail, so a proxy has to promise to stay.
            if self._prefix and not _promises_to_stay(reply.lowered):
                return False
            self._method = self._reply = self._outcome = None
            self._early = 0
        return not self.channel.closed

    def send(
        self, method: str, target: str, fields: str, body: Body, length: int | None, deadline: float
    ) -> None:
        """Send a request, stopping early if the server turns it down or hangs up. May yield.

        A small one is left for ``receive`` or ``flush`` to send.
        """
        rest: Iterable[Piece] | None
        if body is None:
            start, rest = self.begin(method, target, fields, deadline), None
        elif type(body) is bytes:
            head = self.begin(method, target, f"{fields}Content-Length: {len(body)}\r\n", deadline)
            start, rest = (head + body, None) if len(body) <= JOIN_LIMIT else (head, (body,))
            if rest and self.channel.tls is None:  # only TLS must not be offered too much
                self._room = self.channel.room()
        else:
            framing = (
                "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
            )
            start = self.begin(method, target, f"{fields}{framing}\r\n", deadline)
            rest = measured(body, length)  # type: ignore[arg-type]
            if length is None:
                rest = in_chunks(rest)
        if rest is None and len(start) <= _SMALL:
            self._held = start
        elif not (self.write(start) and (rest is None or self._write_pieces(rest))):
            return
        self.sent = not ("close" in fields.lower() and asks_to_close(fields))

    def flush(self) -> None:
        """Send a small request now, for a caller who may not wait for its reply. Never yields."""
        self._send_held(False)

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
        self._room = _FIRST_ROOM
        self._outcome = "abandoned"
        self.channel.deadline = deadline
        return head

    def write(self, data: Piece) -> bool:
        """Send all of ``data``. False: the server wants no more of it. May yield."""
        channel = self.channel
        refused = 0  # TLS must be offered at least this much again
        try:
            while data:
                while self._room <= 0:
                    if not self._wait_for_room(mid_record=bool(refused and channel.tls)):
                        return False
                size = min(max(self._room, refused), len(data))
                count = channel.send_nowait(data if size == len(data) else memoryview(data)[:size])
                self._room = self._room - count - _WRITE_COST if count else 0
                refused = 0 if count else size
                data = b"" if count == len(data) else memoryview(data)[count:]
        except PEER_GONE:
            return False
        return True

    def receive(self) -> Http1Reply:
        """Wait for the final reply's head. Yields."""
        channel, reply = self.channel, self._reply
        try:
            if self._held is not None:
                send_soon(self._send_held)
            data = None
            if not self._early:
                channel.wait()  # the reply cannot be here yet, and a failed read costs more
                data = channel.recv_nowait()
            while reply is None:
                if not (data := data or channel.recv()):
                    raise self._hung_up()
                self._reply = reply = self._heads.feed(data, self._method or "", channel)
                data = None
        except Exception as error:
            self._outcome = "failed"
            if isinstance(error, ConnectionResetError) and not isinstance(error, NoReply):
                raise self._hung_up() from error
            raise
        self._fresh_until = _fresh_until(reply) if "\nkeep-alive:" in reply.lowered else math.inf
        return reply

    def abort(self) -> None:
        self.channel.close()

    def _send_held(self, late: bool) -> None:
        """Never yields, since the hub may call it. Whoever awaits the reply sees any failure."""
        data, self._held = self._held, None
        if data is None:
            return
        channel = self.channel
        try:
            # The server may have closed the connection since it was lent.
            count = 0 if late and not channel.is_quiet() else channel.send_nowait(data)
        except OSError:
            count = 0
        if count < len(data):
            self.sent, self._none_sent = False, not count
            shut_down(channel.sock)

    def _write_pieces(self, pieces: Iterable[Piece]) -> bool:
        """Between writes the caller's own code runs, and the server is not to blame for that."""
        self._outcome = None
        for piece in pieces:
            self._outcome = "abandoned"
            if monotonic() > self.channel.deadline:
                raise TimeoutError("timed out")
            if not self.write(piece):
                return False
            self._outcome = None
        self._outcome = "abandoned"
        return True

    def _hung_up(self) -> Exception:
        if self._heads.started:
            return BadReply("the connection ended in the middle of the headers")
        if self._none_sent:
            return Unprocessed("the server closed the connection before the request was sent")
        return NoReply("the server closed the connection without replying")

    def _wait_for_room(self, *, mid_record: bool) -> bool:
        """Listen while waiting to send: a server that is answering may have stopped reading.

        False: it wants no more.
        """
        channel, reply = self.channel, self._reply
        if reply is not None and reply.status >= 300:
            if not channel.has_room_within(_PATIENCE):
                return False
        elif reply is None and mid_record and channel.has_room_within(_PATIENCE):
            pass  # a server may ask for a certificate, which OpenSSL cannot send in mid-record
        elif not channel.wait_to_send(or_read=reply is None or not reply.complete):
            return self._listen()
        self._room = channel.room()
        return True

    def _listen(self) -> bool:
        """Take in some of an early reply. False: the server wants no more."""
        channel, reply = self.channel, self._reply
        if (data := channel.recv_nowait()) is None:
            return True
        if not data:
            return False
        self._early += len(data)
        if self._early > EARLY_LIMIT:
            raise answered_too_much()
        if reply is not None:
            reply.feed(data)
            return True
        self._reply = reply = self._heads.feed(data, self._method or "", channel)
        return (
            reply is None
            or reply.status < 300
            or (reply.status in _CHALLENGES and reply.keep_alive)
        )


def _fresh_until(reply: Http1Reply) -> float:
    """Stop a second before the server's idle limit, so that no request crosses its close."""
    if (found := _find_idle_limit(reply.lowered)) is None:
        return math.inf
    return monotonic() + max(int(found[1]) - 1, int(found[1]) / 2)
