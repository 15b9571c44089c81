"""HTTP/2 as one borrower sees it: an exchange on a stream of its own."""

import copy
import math
from functools import lru_cache
from time import monotonic

from greenpool.hubs import post
from greenpool.wire.errors import Unprocessed
from greenpool.wire.framing import Body, measured
from greenpool.wire.http2.fields import Pair, to_pairs
from greenpool.wire.http2.session import Session
from greenpool.wire.http2.stream import Stream
from greenpool.wire.messages import EARLY_LIMIT, Outcome, Reply, answered_too_much, outcome_of


class Http2:
    """An :class:`~greenpool.wire.messages.Exchange` that shares its connection."""

    __slots__ = ("_deadline", "_requests", "_session", "_stream", "_timeout")

    def __init__(self, session: Session, requests: RequestHeads, timeout: float) -> None:
        self._session = session
        self._requests = requests
        self._timeout = timeout
        self._deadline = math.inf
        self._stream: Stream | None = None

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        channel = self._session.channel
        if seconds > channel.timeout:  # or the kernel would give up on the connection sooner
            channel.set_timeout(seconds)

    def send(
        self, method: str, target: str, fields: str, body: Body, length: int | None, deadline: float
    ) -> None:
        """Send a request, stopping early if the server turns it down. May yield."""
        session = self._session
        if self._stream is not None:
            self.abort()
        if type(body) is bytes:
            length = len(body)
        headers = self._requests.build(method, target, fields, length)
        self._deadline = deadline
        self._stream = stream = Stream(
            session.hub, session.max_header_size, bodiless=method == "HEAD"
        )
        stream.sending = body is not None and body != b""
        while not session.try_open(stream, headers):
            stream.wait(self._timeout, deadline)
            _raise_if_failed(stream)
        if not stream.sending:
            return
        if type(body) is bytes:
            self._upload(stream, body, last=True)
        elif all(self._upload(stream, p) for p in measured(body, length)):  # type: ignore[arg-type]
            self._upload(stream, b"", last=True)

    def flush(self) -> None:
        """Nothing is held back: the loop sends each request in the turn that it was made."""

    def receive(self) -> Reply:
        """Wait for the final reply's head. Yields."""
        stream = self._stream
        assert stream is not None
        while not stream.status:
            _raise_if_failed(stream)
            stream.wait(self._timeout, self._deadline)
        return Http2Reply(self, stream)

    def collect(self, stream: Stream, deadline: float) -> list[bytes]:
        """Return more of a reply's body, or nothing at its end. May yield."""
        while not (stream.inbox or stream.ended):
            _raise_if_failed(stream)
            self._session.acknowledge(stream)  # padding alone can use the window up
            stream.wait(self._timeout, deadline)
        pieces, stream.inbox = stream.inbox, []
        self._session.acknowledge(stream)
        return pieces

    def outcome(self) -> Outcome:
        """Say how the server did in the last exchange."""
        if (stream := self._stream) is None:
            return None
        if stream.error is not None:
            return (
                None if isinstance(stream.error, Unprocessed) and stream.error.routine else "failed"
            )
        if stream.status:
            return outcome_of(stream.status)
        awaiting_the_caller = stream.sending and stream.outbox is None
        return "abandoned" if stream.id and not awaiting_the_caller else None

    def abort(self) -> None:
        """Reset the stream, if it is still open."""
        stream, self._stream = self._stream, None
        if stream is not None and (stream.sending or not stream.ended):
            self._session.cancel(stream, _given_up())

    def __del__(self) -> None:
        # A finalizer may run anywhere, so the reset is left to the hub.
        stream = self._stream
        if stream is not None:
            post(self._session.hub, self._session.cancel, stream, _given_up())

    def _upload(self, stream: Stream, piece: bytes | memoryview, *, last: bool = False) -> bool:
        """Send one piece of the body. False: the server wants no more. Yields."""
        if stream.sending and stream.status < 300:
            stream.outbox, stream.last_piece = memoryview(piece), last
            self._session.upload(stream)
        while stream.outbox is not None and stream.status < 300:
            # A server that answers as it reads would stop reading once its window was full.
            self._session.acknowledge(stream)
            if stream.received > EARLY_LIMIT:
                raise answered_too_much()
            before = stream.outbox
            try:
                stream.wait(self._timeout, self._deadline)
            except TimeoutError:
                if stream.outbox is before or monotonic() >= self._deadline:
                    raise
        return stream.sending and stream.status < 300


def _raise_if_failed(stream: Stream) -> None:
    if stream.error is not None:
        raise copy.copy(stream.error)  # the stream must not hold a traceback, and so its borrower


def _given_up() -> Exception:
    return ConnectionAbortedError("the stream was given up")


class Http2Reply(Reply):
    __slots__ = ("_exchange", "_stream")

    def __init__(self, exchange: Http2, stream: Stream) -> None:
        self._exchange = exchange  # while the reply can be read, the stream is not dropped
        self._stream = stream
        self.status = stream.status
        self.head = stream.head
        self.lowered = stream.head.lower()
        self.pieces = []
        self.complete = False
        self.trailers = ""
        if stream.ended:
            self.receive(math.inf)

    def receive(self, deadline: float) -> None:
        stream = self._stream
        self.pieces += self._exchange.collect(stream, deadline)
        self.complete = stream.ended
        self.trailers = stream.trailers


class RequestHeads:
    """Builds one connection's requests. Most repeat the fields of the one before."""

    def __init__(self, scheme: str) -> None:
        self._scheme = (b":scheme", scheme.encode())
        self._to_pairs = lru_cache(maxsize=1)(to_pairs)

    def build(self, method: str, target: str, fields: str, length: int | None) -> list[Pair]:
        start = ((b":method", method.encode()), self._scheme, (b":path", target.encode()))
        headers = [*start, *self._to_pairs(fields)]
        if length is not None:
            headers.append((b"content-length", b"%d" % length))
        return headers
