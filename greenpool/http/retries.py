"""Whether, and when, a request is sent again."""

import ssl
from time import monotonic

from urllib3 import HTTPResponse, Retry
from urllib3.exceptions import (
    ConnectTimeoutError,
    HTTPError,
    InvalidHeader,
    ProtocolError,
)

from greenpool.core.options import check_count
from greenpool.forking import own_random
from greenpool.http.errors import ConnectFailed, RequestError, RequestTimeout, TransferError
from greenpool.http.request import Request
from greenpool.http.response import Response
from greenpool.wire.errors import Unprocessed
from greenpool.wire.messages import IDEMPOTENT

#: How often a request is offered again to a server that is refusing it for no routine reason.
MAX_REFUSALS = 8
#: With a count, the first retry waits up to this long, and each later one up to twice the last.
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 5.0
_MAX_BUDGETS = 4096


class _Counted(Retry):
    """What ``retries=3`` stands for."""

    RETRY_AFTER_STATUS_CODES = frozenset({429, 502, 503, 504})

    def get_backoff_time(self) -> float:
        longest = min(FIRST_BACKOFF * 2 ** min(len(self.history) - 1, 30), MAX_BACKOFF)
        return own_random.uniform(longest / 2, longest)


def as_retry(retries: int | Retry | None) -> Retry | None:
    if retries is None or isinstance(retries, Retry):
        return retries
    check_count("retries", retries)
    statuses = _Counted.RETRY_AFTER_STATUS_CODES
    return _Counted(retries, status_forcelist=statuses, raise_on_status=False) if retries else None


class Budget:
    """Keeps one origin's retries to a fifth of its calls, so that they cannot multiply an outage.

    Threads may race on it, which can miscount by one and does no harm.
    """

    #: What each request earns, and the most that can be saved up.
    SHARE = 0.2
    MOST = 100.0
    #: A quiet client may always retry a little: time refills the balance as far as the reserve.
    RESERVE = 10.0
    PER_SECOND = 3.0

    def __init__(self) -> None:
        self._balance = self.RESERVE
        self._refilled = monotonic()

    def earn(self) -> None:
        if self._balance < self.MOST:
            self._balance += self.SHARE

    def spend(self, now: float) -> bool:
        refilled = self._balance + (now - self._refilled) * self.PER_SECOND
        self._balance = max(self._balance, min(refilled, self.RESERVE))
        self._refilled = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True


class Budgets(dict[str, Budget]):
    """Each origin's budget. A client that calls very many origins starts afresh now and then."""

    __slots__ = ()

    def __missing__(self, origin: str) -> Budget:
        if len(self) >= _MAX_BUDGETS:
            self.clear()
        return self.setdefault(origin, Budget())


class Resending:
    """Decides for one request. Each answer is the seconds to pause first, or ``None`` to stop.

    Some resends are always safe and cost the server nothing, so they need no ``retries`` and
    spend none. It never yields.
    """

    def __init__(self, request: Request, retry: Retry | None, budget: Budget | None) -> None:
        self._request = request
        self._retry = retry
        self._budget = budget
        self._refusals = 0
        self._met_stale = False
        #: The next try needs a new connection, because a reused one had been closed.
        self.fresh = False
        #: ``retries`` was used up on statuses, and asks for an error in place of the reply.
        self.must_raise = False

    def after_error(self, error: RequestError, method: str, *, seen: bool) -> float | None:
        """``seen``: a server may have acted, on this attempt or on middleware's one before it."""
        cause = error.__cause__
        if isinstance(cause, Unprocessed) and not error.sent and (method in IDEMPOTENT or not seen):
            self._refusals += not cause.routine
            if self._refusals <= MAX_REFUSALS:
                return self._if_rewound(self._refusals and 0.002 * 2**self._refusals)
        if self._needs_fresh(error._stale, method):
            return self._if_rewound(0.0)
        if not isinstance(error, (ConnectFailed, TransferError, RequestTimeout)):
            return None
        if error.phase == "queue" or isinstance(cause, ssl.SSLCertVerificationError):
            return None
        # urllib3 retries the first kind only if the method allows it, and the second always.
        failure = ProtocolError(str(error)) if seen else ConnectTimeoutError(str(error))
        return self._next_retry(method, failure, None, None)

    def after_response(self, response: Response, method: str) -> float | None:
        status, retry = response.status_code, self._retry
        if self._needs_fresh(response._stale, method):
            return self._if_rewound(0.0)
        asked = response.headers.get("retry-after")
        if retry is None or not retry.is_retry(method, status, asked is not None):
            return None
        seconds = None
        if asked and retry.respect_retry_after_header:
            try:
                seconds = retry.parse_retry_after(asked)
            except InvalidHeader:
                pass
            except ValueError, OverflowError:  # it is too far off for Python to count
                return None
        return self._next_retry(method, None, HTTPResponse(status=status), seconds)

    def _needs_fresh(self, stale: bool, method: str) -> bool:
        self.fresh = stale and method in IDEMPOTENT and not self._met_stale
        self._met_stale |= self.fresh
        return self.fresh

    def _next_retry(
        self, method: str, error: Exception | None, reply: HTTPResponse | None, asked: float | None
    ) -> float | None:
        request = self._request
        if self._retry is None:
            return None
        try:
            # urllib3 logs the URL, so it is given no path or query.
            self._retry = self._retry.increment(method, request.origin.key, reply, error)
        except HTTPError:
            self.must_raise = self._retry.raise_on_status
            return None
        pause, now = max(asked or 0.0, self._retry.get_backoff_time()), monotonic()
        if now + pause >= request.deadline or not request.rewind():
            return None
        return pause if self._budget is None or self._budget.spend(now) else None

    def _if_rewound(self, pause: float) -> float | None:
        return pause if self._request.rewind() else None
