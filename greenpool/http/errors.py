"""The errors that a :class:`~greenpool.http.Client` raises."""

from http.client import HTTPException
from typing import Literal

from greenpool.core.errors import ConnectError, PoolClosed, PoolError, PoolFull
from greenpool.wire.errors import TooLarge, Unprocessed

type Phase = Literal["prepare", "queue", "connect", "send", "headers", "body", "redirect", "status"]

#: What the pool and the wire raise when a call fails through no fault of the program.
FAILURES = (OSError, HTTPException, PoolError)


class RequestError(Exception):
    """The base of the family. ``origin`` and ``phase`` say where and when the call failed."""

    #: Seconds that the call spent waiting for connections: the queue, and any connect.
    waited = 0.0
    #: The address of the server, if the call got as far as one.
    peer: str | None = None

    #: A reused connection had been closed, and gave none of a reply.
    _stale = False
    #: It is on its way from one attempt to the policy that decides on another.
    _from_attempt = False
    #: The part of ``waited`` that was the last attempt's. ``None`` until it has ended an attempt.
    _attempt_waited: float | None = None

    def __init__(self, message: str, origin: str = "", phase: Phase = "prepare") -> None:
        Exception.__init__(self, message)
        self.origin = origin
        self.phase = phase
        #: A request of this call may have reached a server. If not, trying again is safe.
        self.sent = phase not in ("prepare", "queue", "connect")

    def __str__(self) -> str:
        if not self.origin:
            return str(self.args[0])
        # The address is worth showing only if the origin does not give it already.
        at = f" at {self.peer}" if self.peer and not self.origin.endswith(self.peer) else ""
        return f"{self.origin}{at} ({self.phase}): {self.args[0]}"


class InvalidRequest(RequestError, ValueError):
    """The call's arguments make no valid request."""


class RequestTimeout(RequestError, TimeoutError):
    """The call ran out of time, or its connect did."""


class ConnectFailed(RequestError, ConnectError):
    """No connection could be made, so nothing was sent. The ``__cause__`` says why."""


class ClientFull(RequestError, PoolFull):
    """``max_waiters`` calls are queued already."""


class ClientClosed(RequestError, PoolClosed):
    """The client was closed."""


class TransferError(RequestError):
    """The connection broke, or the reply was malformed or cut short."""


class LimitExceeded(RequestError):
    """The reply passed one of the client's limits."""


class TooManyRedirects(LimitExceeded):
    """There were more than ``max_redirects``."""


def translate(
    error: BaseException, origin: str, phase: Phase, timeout: float, peer: str | None
) -> RequestError:
    """Return the member of the family that stands for one of ``FAILURES``, with its cause set."""
    if isinstance(error, RequestError):
        error.peer = error.peer or peer
        return error
    kind: type[RequestError] = TransferError
    cause = error
    if isinstance(error, ConnectError):
        kind, phase, cause = ConnectFailed, "connect", error.__cause__ or error
    elif isinstance(error, PoolFull):
        kind = ClientFull
    elif isinstance(error, PoolClosed):
        kind = ClientClosed
    elif isinstance(error, TooLarge):
        kind = LimitExceeded
    message = str(error).removeprefix(f"{origin}: ") or type(error).__name__
    if isinstance(error, TimeoutError):
        kind = RequestTimeout
        if error.errno is None and not isinstance(error, PoolError):
            message = f"timed out after {timeout:g} s"
    failure = kind(message, origin, phase)
    failure.__cause__, failure.peer = cause, peer
    if isinstance(error, Unprocessed) and phase != "body":
        failure.sent = False
    return failure
