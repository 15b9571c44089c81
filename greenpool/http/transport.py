"""One attempt: borrow a connection, send a request, read its reply, and restore."""

from http.client import HTTPException
from time import monotonic

from greenpool.core.errors import BorrowTimeout
from greenpool.core.router import ConnectionPool
from greenpool.http.bodies import Upload
from greenpool.http.download import Download, WireSource
from greenpool.http.errors import FAILURES, InvalidRequest, Phase, RequestError, translate
from greenpool.http.request import Request
from greenpool.http.response import Response
from greenpool.makers.http_base import HTTPLoan
from greenpool.wire.decoding import decoded
from greenpool.wire.errors import NoReply, TooLarge
from greenpool.wire.framing import Body, frame_as_told
from greenpool.wire.messages import Exchange, join_within

#: Methods that servers expect a ``Content-Length`` with, even if it is 0.
_WITH_BODY = frozenset({"POST", "PUT", "PATCH"})
_new = object.__new__


class Trip:
    """What an attempt needs to know of the call that it is part of."""

    __slots__ = ("avoid", "connect_timeout", "follows", "fresh")

    connect_timeout: float | None
    #: The call follows redirects, so their bodies are of no importance.
    follows: bool
    #: The attempt must be made on a new connection.
    fresh: bool
    #: The peer on which the last attempt failed.
    avoid: str | None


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

    def send(self, request: Request, trip: Trip) -> Response:
        """Return the response, or raise a ``RequestError``. Never sends twice. Yields."""
        origin, lines = request.origin, request._lines
        body: Body = request._body
        length = None
        if body is None:
            body = b"" if request._method in _WITH_BODY else None
        elif isinstance(body, Upload):
            length = body.length
        if "content-length" in lines or "transfer-encoding" in lines:
            lines = lines.copy()
            try:
                body, length = frame_as_told(lines, body, length)
            except ValueError as error:
                raise InvalidRequest(str(error), origin.key) from None
        fields = "".join(lines.values())
        if "host" not in lines:
            fields = origin.host_field + fields
        deadline = request.deadline
        phase: Phase = "queue"
        token = peer = None
        started = monotonic()
        try:
            if started >= deadline:
                raise TimeoutError("timed out")
            pool = self.pool.pool_for(origin.key)
            token = pool.borrow(
                self._borrow_timeout, trip.connect_timeout, deadline, trip.fresh, trip.avoid
            )
            borrowed = monotonic()
            raw = token.raw
            exchange, peer = raw.exchange, raw.peer
            if request.timeout > self._read_timeout:
                exchange.set_timeout(request.timeout)
            phase = "send"
            if body is None or type(body) is bytes:
                exchange.send(request._method, request._target, fields, body, None, deadline)
            else:
                _upload(exchange, request, fields, body, length)
            phase = "headers"
            reply = exchange.receive()
            answered = monotonic()
            phase = "body"
            response = _new(Response)
            response.status_code = status = reply.status
            response.peer = peer
            response._request = request
            response._reply = reply
            if status == 408 and not self.pool.options.load_test:  # which must count it
                response._stale = not token.state.is_new_since(started)
            if request.stream and not (trip.follows and response._location()):
                response._content = None
                response._times = (borrowed - started, answered - borrowed, 0.0)
                source = WireSource(reply, token)
                response._download = Download(
                    source, origin.key, request.timeout, self._max_body_size
                )
                token = None
                return response
            try:
                content = reply.read_all(self._max_body_size, deadline)
                if "\ncontent-encoding:" in reply.lowered:
                    pieces = decoded([content], reply.values("content-encoding"), request)
                    content = join_within(pieces, self._max_body_size)
            except (OSError, HTTPException) as error:
                if not (trip.follows and _still_redirects(response, error)):
                    raise
                content = b""
            response._content = content
            response._times = (borrowed - started, answered - borrowed, monotonic() - answered)
            return response
        except FAILURES as error:
            if isinstance(body, Upload) and error is body.failure:
                raise
            if isinstance(error, BorrowTimeout) and pool.stats().connecting:
                phase = "connect"
            raise _noting(  # noqa: B904
                translate(error, origin.key, phase, request.timeout, peer),
                waited=(monotonic() if token is None else borrowed) - started,
                stale=isinstance(error, NoReply)
                and phase != "body"
                and not (token is None or token.state.is_new_since(started)),
            )
        finally:
            if token is not None:
                pool.restore(token)


def _still_redirects(response: Response, error: Exception) -> bool:
    """A redirect says where to go even if its body is broken."""
    return response.is_redirect and not isinstance(error, (TimeoutError, TooLarge))


def _noting(error: RequestError, *, waited: float, stale: bool) -> RequestError:
    """A local name for the error would tie it, through its traceback, into a cycle."""
    error.waited, error._stale = waited, stale
    return error


def _upload(
    exchange: Exchange, request: Request, fields: str, body: Body, length: int | None
) -> None:
    """Send a body that comes from the caller's own code, which can block too."""
    try:
        with request.time_limit("send"):
            exchange.send(request._method, request._target, fields, body, length, request.deadline)
    except ValueError as error:
        if isinstance(error, OSError) or (isinstance(body, Upload) and error is body.failure):
            raise
        raise InvalidRequest(str(error), request.origin.key, "send") from None
