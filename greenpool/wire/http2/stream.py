"""The state of one HTTP/2 stream, which its session and its borrower share."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from gevent.exceptions import ConcurrentObjectUseError
from gevent.hub import Waiter

from greenpool.wire.errors import BadReply
from greenpool.wire.http2.fields import Pair, to_head, to_text
from greenpool.wire.messages import head_too_large
from greenpool.wire.waiting import Deadlines


class Stream:
    """The session fills it in and wakes the borrower. It refers to nothing of the borrower's,
    so a stream that its borrower drops can be noticed."""

    __slots__ = (
        "_expected",
        "_header_limit",
        "_header_size",
        "_hub",
        "_waiter",
        "bodiless",
        "ended",
        "error",
        "head",
        "id",
        "inbox",
        "last_piece",
        "outbox",
        "received",
        "sending",
        "status",
        "trailers",
        "unacknowledged",
        "waiting_since",
    )

    def __init__(self, hub: Any, max_header_size: int, *, bodiless: bool) -> None:
        self._hub = hub
        self._waiter: Any = None
        self._header_limit = max_header_size
        self._header_size = 0
        self._expected = -1
        self.bodiless = bodiless
        #: 0 until its headers are sent.
        self.id = 0
        #: The request has more to send. ``outbox`` is what is ready, and may be the last of it.
        self.sending = self.last_piece = False
        self.outbox: memoryview | None = None
        #: 0 until the final reply's head has come.
        self.status = 0
        self.head = self.trailers = ""
        self.inbox: list[bytes] = []
        self.received = 0
        #: Bytes of the stream's window that have been used and not yet given back.
        self.unacknowledged = 0
        #: The reply is whole. Or else ``error`` says why it never will be.
        self.ended = False
        self.error: Exception | None = None
        self.waiting_since = 0.0

    def take_head(self, pairs: Sequence[Pair]) -> None:
        status, head = to_head(pairs)
        self._count_headers(head)
        if status < 200:
            return
        if not (self.bodiless or status in (204, 304)):
            lengths = {value.strip() for name, value in pairs if name == b"content-length"}
            if lengths:
                length = lengths.pop()
                if lengths or not length.isdigit() or len(length) > 19:
                    raise BadReply("unusable Content-Length")
                self._expected = int(length)
        else:
            self._expected = 0
        self.status, self.head = status, head

    def take_data(self, data: bytes, charged: int) -> None:
        self.unacknowledged += charged
        self.received += len(data)
        if 0 <= self._expected < self.received:
            raise BadReply(f"the body is longer than its Content-Length, {self._expected}")
        if data:
            self.inbox.append(data)

    def take_trailers(self, pairs: Sequence[Pair]) -> None:
        self._header_size = 0
        self.trailers = self._count_headers(to_text(pairs))

    def take_end(self) -> None:
        if not self.status:
            raise BadReply("the stream ended with no reply")
        if self.received < self._expected:
            raise BadReply(f"the body ended {self._expected - self.received} bytes short")
        self.ended = True

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            self._hub.loop.run_callback(waiter.switch, True)

    def wait(self, seconds: float, deadline: float) -> None:
        """Yield until something has happened, or raise ``TimeoutError``."""
        if self._waiter is not None:
            raise ConcurrentObjectUseError("another greenlet is using this stream")
        self.waiting_since = now = monotonic()
        end = min(now + seconds, deadline)
        if end <= now:
            raise TimeoutError("timed out")
        waiter: Any = Waiter(self._hub)
        self._waiter = waiter
        try:
            woken = Deadlines.of(self._hub).wait(waiter.get, waiter.switch, end)
            if not woken and self._waiter is not None:
                raise TimeoutError("timed out")
        finally:
            self._waiter = None

    def _count_headers(self, text: str) -> str:
        self._header_size += len(text)
        if self._header_size > self._header_limit:
            raise head_too_large(self._header_limit)
        return text
