"""Failures as Locust's table shows them.

Locust gives each distinct ``repr`` a row, so these hold no times, counts or varying URLs. They
are also requests' errors, which is what locustfiles catch.
"""

import re
from urllib.parse import urlsplit

import requests

from greenpool.http import ClientFull, HTTPError, RequestError, RequestTimeout, Response
from greenpool.wire.origins import origin_of

_without_sizes = re.compile(r"\d+(?=(?: of \d+| more)? bytes?\b)").sub


class BadStatus(HTTPError, requests.HTTPError):  # type: ignore[misc]
    """The status was 400 or above."""


class RequestFailed(RequestError, requests.ConnectionError, ConnectionError):
    """No whole reply came. The ``__cause__`` has the details."""


class Refused(RequestFailed, ConnectionRefusedError):
    """The server refused the connection. In the table, it reads as any other failed connect."""

    def __repr__(self) -> str:
        return super().__repr__().replace(Refused.__name__, RequestFailed.__name__, 1)


class TimedOut(RequestTimeout, requests.Timeout):
    """No whole reply came in time. The ``__cause__`` has the details."""


def bad_status(response: Response) -> BadStatus:
    error = BadStatus(f"{response.status_code} {response.reason}".strip(), phase="status")
    error.response = response
    return error


def summarize(error: RequestError) -> RequestError:
    """Return an error that reads the same each time the same thing goes wrong."""
    summary: RequestError
    if isinstance(error, RequestTimeout):
        summary = TimedOut(f"{error.phase}: timed out")
    elif isinstance(error, ClientFull):
        summary = RequestFailed("queue: max_waiters requests are waiting already")
    elif error.phase == "connect":
        cause = error.__cause__
        kind = Refused if isinstance(cause, ConnectionRefusedError) else RequestFailed
        summary = kind(f"connect: {type(cause).__name__}: {cause}")
    else:
        summary = RequestFailed(f"{error.phase}: {_without_sizes('N', error.args[0])}")
    vars(summary).update(phase=error.phase, sent=error.sent, response=None, request=None)
    vars(summary)["original"] = error.__cause__ or error  # as FastHttpUser's errors have
    summary.__cause__ = error
    return summary


def has_malformed_host(url: str) -> bool:
    """Say whether the host's name is all that is wrong with the start of ``url``.

    FastHttpUser reports that as a failed lookup, though it raises for a bad scheme or port.
    """
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            return False
    except ValueError:
        return False
    try:
        origin_of(url)
    except ValueError:
        return True
    return False
