"""Failures as Locust's table shows them.

Locust gives each distinct ``repr`` a row, so these hold no times, counts or varying URLs. They
are also requests' errors, which is what locustfiles catch.
"""

from __future__ import annotations

import re

import requests

from greenpool.http import ClientFull, HTTPError, RequestError, RequestTimeout, Response

_without_sizes = re.compile(r"\d+(?=(?: of \d+| more)? bytes?\b)").sub


class BadStatus(HTTPError, requests.HTTPError):  # type: ignore[misc]
    """The status was 400 or above."""


class RequestFailed(RequestError, requests.ConnectionError):
    """No whole reply came. The ``__cause__`` has the details."""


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
        summary = RequestFailed(f"connect: {type(cause).__name__}: {cause}")
    else:
        summary = RequestFailed(f"{error.phase}: {_without_sizes('N', error.args[0])}")
    vars(summary).update(phase=error.phase, sent=error.sent, response=None, request=None)
    summary.__cause__ = error
    return summary
