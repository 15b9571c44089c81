"""What a mock and a WSGI app share when they stand in for the network."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import gevent

from greenpool.core.hubs import for_timer
from greenpool.http import Request, RequestTimeout, Upload
from greenpool.http.errors import Phase


def whole_body(request: Request) -> bytes | None:
    """May yield, if the body is a stream."""
    return request.body.read() if isinstance(request.body, Upload) else request.body


@contextmanager
def within_deadline(request: Request, deadline: float, phase: Phase) -> Iterator[None]:
    """End a block that outlasts ``deadline``, with the error that a slow server would cause."""
    limit = gevent.Timeout(for_timer(deadline - monotonic()))
    try:
        with limit:
            yield
    except gevent.Timeout as error:
        if error is not limit:
            raise
        message = f"timed out after {request.timeout:g} s"
        raise RequestTimeout(message, request.origin.key, phase) from None
