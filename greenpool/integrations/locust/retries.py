"""``max_retries``, which as with FastHttpUser gives each try the whole timeout."""

from functools import partial
from time import monotonic

from urllib3 import Retry

from greenpool.http import Client, Request, Response
from greenpool.http.middleware import Send
from greenpool.http.settings import Timeout, check_timeout


def allow_retries(client: Client, count: int, timeout: Timeout) -> None:
    """There is no pause, and a status is never retried: a load test must see what it caused."""
    client.retries, client.middleware, client.timeout = None, (), timeout
    if count:
        methods = {"GET", "HEAD"}
        client.retries = Retry(count, allowed_methods=methods, respect_retry_after_header=False)
        client.middleware = [partial(_limit_one_try, _shares(count))]
        client.timeout = for_all_tries(timeout, count)


def for_all_tries(timeout: Timeout, count: int) -> Timeout:
    """Return the timeout of a call that may be tried again ``count`` times."""
    seconds, connect = check_timeout(timeout)
    return connect, seconds * _shares(count) - (connect or 0)


def _shares(count: int) -> int:
    """Endless retries still need a time that can be shared out."""
    return min(count + 1, 2**20)


def _limit_one_try(shares: int, request: Request, send: Send) -> Response:
    request.timeout /= shares
    request.deadline = min(request.deadline, monotonic() + request.timeout)
    return send(request)
