"""One request's trip through the pool: borrow, send, read, restore, and resend when it is safe."""

from __future__ import annotations

from time import monotonic

import gevent

from greenpool.core.errors import BorrowTimeout
from greenpool.core.hubs import FOREVER
from greenpool.core.router import ConnectionPool
from greenpool.http.bodies import Upload
from greenpool.http.download import Download
from greenpool.http.errors import FAILURES, InvalidRequest, Phase, RequestError, translate
from greenpool.http.request import REDIRECTS, Request
from greenpool.http.response import Response
from greenpool.makers.http_base import HTTPLoan
from greenpool.wire.decoding import decoded
from greenpool.wire.errors import NoReply, Unprocessed
from greenpool.wire.messages import IDEMPOTENT, Exchange, join_within

#: How often a request is offered again to a server that is refusing it for no routine reason.
MAX_REFUSALS = 8


class Call:
    """What stays the same through all the redirects of one call."""

    __slots__ = ("connect_timeout", "deadline", "follow", "stream", "timeout")

    timeout: float
    deadline: float
    connect_timeout: float | None
    stream: bool
    follow: bool


class Transport:
    """Knows the pool and an exchange, and nothing of which protocol is behind them."""

    def __init__(
        self,
        pool: ConnectionPool[HTTPLoan],
        read_timeout: float,
        borrow_timeout: float,
        max_body_size: float,
    ) -> None:
        self.pool = pool
        self._read_timeout = read_timeout
        self._borrow_timeout = borrow_timeout
        self._max_body_size = max_body_size

    def send(self, request: Request, fields: str, call: Call, started: float) -> Response:
        """Return the response, or raise a ``RequestError``. Yields."""
        origin = request.origin.key
        body = request.body
        deadline = call.deadline
        fresh = resent = False
        refusals = 0
        now = started
        waited = 0.0
        while True:
            phase: Phase = "queue"
            token = None
            try:
                if now >= deadline:
                    raise TimeoutError("timed out")
                pool = self.pool.pool_for(origin)
                left = deadline - now
                token = pool.borrow(
                    timeout=left if left < self._borrow_timeout else self._borrow_timeout,
                    connect_timeout=call.connect_timeout,
                    fresh=fresh,
                )
                waited += monotonic() - now
                exchange = token.raw.exchange
                if call.timeout > self._read_timeout:
                    exchange.set_timeout(call.timeout)
                phase = "send"
                if body is not None and isinstance(body, Upload):
                    _upload(exchange, request, fields, deadline)
                else:
                    exchange.send(request.method, request.target, fields, body, None, deadline)
                phase = "headers"
                reply = exchange.receive()
                answered = monotonic()
                phase = "body"
                if call.stream and not (call.follow and reply.status in REDIRECTS):
                    times = (waited, answered - started - waited, 0.0)
                    response = Response(request, reply, None, times)
                    response._download = Download(
                        reply, token, origin, call.timeout, self._max_body_size
                    )
                    token = None
                    return response
                content = reply.read_all(self._max_body_size, deadline)
                if "\ncontent-encoding:" in reply.lowered:
                    pieces = decoded([content], reply.values("content-encoding"), call)
                    content = join_within(pieces, self._max_body_size)
                times = (waited, answered - started - waited, monotonic() - answered)
                return Response(request, reply, content, times)
            except FAILURES as error:
                if isinstance(body, Upload) and error is body.failure:
                    raise
                if isinstance(error, Unprocessed):
                    refusals += not error.routine
                    again = refusals <= MAX_REFUSALS
                else:
                    stale = (
                        isinstance(error, NoReply)
                        and token
                        and not token.state.is_new_since(started)
                    )
                    again = fresh = bool(stale and not resent and request.method in IDEMPOTENT)
                if not (again and phase != "body" and request.rewind()):
                    if isinstance(error, BorrowTimeout) and pool.stats().connecting:
                        phase = "connect"
                    waited += monotonic() - now if token is None else 0.0
                    raise _noting(translate(error, origin, phase, call.timeout), waited, resent)  # noqa: B904
                resent |= fresh
            finally:
                if token is not None:
                    pool.restore(token)
            if refusals:
                gevent.sleep(min(0.002 * 2**refusals, max(deadline - monotonic(), 0)))
            now = monotonic()


def _noting(error: RequestError, waited: float, resent: bool) -> RequestError:
    """A local name for the error would tie it, through its traceback, into a cycle."""
    error.waited = waited
    error.sent |= resent
    return error


def _upload(exchange: Exchange, request: Request, fields: str, deadline: float) -> None:
    """Send a body that comes from the caller's own code, which can block too."""
    body = request.body
    assert isinstance(body, Upload)
    seconds = min(max(deadline - monotonic(), 0), FOREVER)
    try:
        with gevent.Timeout(seconds) as limit:
            exchange.send(request.method, request.target, fields, body, request.length, deadline)
    except gevent.Timeout as error:
        if error is limit:
            raise TimeoutError("timed out") from None
        raise
    except ValueError as error:
        if error is body.failure or isinstance(error, OSError):
            raise
        raise InvalidRequest(str(error), request.origin.key, "send") from None
