"""Functions that stand between a call and the network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy

from greenpool.http.request import Request
from greenpool.http.response import Response

Send = Callable[[Request], Response]
#: It may change the request, send it more than once, or answer it without sending it.
Middleware = Callable[[Request, Send], Response]

#: Middleware for every client in the process. The newest is the outermost.
interceptors: list[Middleware] = []


@contextmanager
def intercept(middleware: Middleware) -> Iterator[None]:
    """Put ``middleware`` just before the network for every client, in every thread, for a block.

    It sees each request as it would be sent, with its cookies and its signature.
    """
    interceptors.insert(0, middleware)
    try:
        yield
    finally:
        interceptors.remove(middleware)


def checked(response: object, request: Request, source: object) -> Response:
    """Return what a user's function answered with, tied to its request."""
    if not isinstance(response, Response):
        name = getattr(source, "__qualname__", type(source).__name__)
        raise TypeError(f"{name} must return a Response, not {type(response).__name__}")
    if response._request is None:
        # A program may answer many requests with one response that it made.
        response = copy(response)
        response._request = request
    return response
