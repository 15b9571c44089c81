"""HTTP/2 as one borrower sees it: an exchange on a stream of its own."""

from __future__ import annotations

import copy
import math
from functools import lru_cache
from time import monotonic

from greenpool.wire.framing import Body, measured
from greenpool.wire.http2.fields import Pair, to_pairs
from greenpool.wire.http2.flow import Flow
from greenpool.wire.http2.session import Session
from greenpool.wire.messages import EARLY_LIMIT, Reply, answered_too_much


class Http2:
    """An :class:`~greenpool.wire.messages.Exchange` that shares its connection."""

    __slots__ = ("_deadline", "_flow", "_requests", "_session", "_timeout")

    def __init__(self, session: Session, requests: RequestHeads, timeout: float) -> None:
        self._session = session
        self._requests = requests
        self._timeout = timeout
        self._deadline = math.inf
        self._flow: Flow | None = None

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
        if self._flow is not None:
            self.abort()
        if type(body) is bytes:
            length = len(body)
        headers = self._requests.build(method, target, fields, length)
        self._deadline = deadline
        self._flow = flow = Flow(session.hub, session.max_header_size, bodiless=method == "HEAD")
        flow.sending = body is not None and body != b""
        while not session.try_open(flow, headers):
            flow.wait(self._timeout, deadline)
            _raise_if_failed(flow)
        if not flow.sending:
            return
        if type(body) is bytes:
            self._upload(flow, body, last=True)
        elif all(self._upload(flow, p) for p in measured(body, length)):  # type: ignore[arg-type]
            self._upload(flow, b"", last=True)

    def receive(self) -> Reply:
        """Wait for the final reply's head. Yields."""
        flow = self._flow
        assert flow is not None
        while not flow.status:
            _raise_if_failed(flow)
            flow.wait(self._timeout, self._deadline)
        return Http2Reply(self, flow)

    def collect(self, flow: Flow, deadline: float) -> list[bytes]:
        """Return more of a reply's body, or nothing at its end. May yield."""
        while not (flow.inbox or flow.ended):
            _raise_if_failed(flow)
            self._session.acknowledge(flow)  # padding alone can use the window up
            flow.wait(self._timeout, deadline)
        pieces, flow.inbox = flow.inbox, []
        self._session.acknowledge(flow)
        return pieces

    def abort(self) -> None:
        """Reset the stream, if it is still open."""
        flow, self._flow = self._flow, None
        if flow is not None and (flow.sending or not flow.ended):
            self._session.cancel(flow, _given_up())

    def __del__(self) -> None:
        # A finalizer may run anywhere, so the reset is left to the hub.
        flow = self._flow
        if flow is not None and (loop := self._session.hub.loop) is not None:
            loop.run_callback_threadsafe(self._session.cancel, flow, _given_up())

    def _upload(self, flow: Flow, piece: bytes | memoryview, *, last: bool = False) -> bool:
        """Send one piece of the body. False: the server wants no more. Yields."""
        if flow.sending and flow.status < 300:
            flow.outbox, flow.last_piece = memoryview(piece), last
            self._session.upload(flow)
        while flow.outbox is not None and flow.status < 300:
            # A server that answers as it reads would stop reading once its window was full.
            self._session.acknowledge(flow)
            if flow.received > EARLY_LIMIT:
                raise answered_too_much()
            before = flow.outbox
            try:
                flow.wait(self._timeout, self._deadline)
            except TimeoutError:
                if flow.outbox is before or monotonic() >= self._deadline:
                    raise
        return flow.sending and flow.status < 300


def _raise_if_failed(flow: Flow) -> None:
    if flow.error is not None:
        raise copy.copy(flow.error)  # the flow must not hold a traceback, and so its borrower


def _given_up() -> Exception:
    return ConnectionAbortedError("the stream was given up")


class Http2Reply(Reply):
    __slots__ = ("_exchange", "_flow")

    def __init__(self, exchange: Http2, flow: Flow) -> None:
        self._exchange = exchange  # while the reply can be read, the stream is not dropped
        self._flow = flow
        self.status = flow.status
        self.head = flow.head
        self.lowered = flow.head.lower()
        self.pieces = []
        self.complete = False
        self.trailers = ""
        if flow.ended:
            self.receive(math.inf)

    def receive(self, deadline: float) -> None:
        flow = self._flow
        self.pieces += self._exchange.collect(flow, deadline)
        self.complete = flow.ended
        self.trailers = flow.trailers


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
