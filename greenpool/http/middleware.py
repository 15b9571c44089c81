"""Functions that stand between a call and the network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy

from greenpool.http.request import Request
from greenpool.http.response import Response
from greenpool.http.scope import Scope, is_within
from greenpool.wire.messages import IDEMPOTENT

type Send = Callable[[Request], Response]
#: It may change the request, send it more than once, or answer it without sending it.
type Middleware = Callable[[Request, Send], Response]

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


class Passage:
    """One request's way through a chain of middleware, which leaves no discarded stream open."""

    __slots__ = ("_count", "_deliver", "_original", "_scope", "_streams", "method")

    def __init__(self, request: Request, deliver: Send, scope: Scope | None) -> None:
        self._original = request
        self._deliver = deliver
        #: The rule for headers that the chain adds to a foreign request, if there is one.
        self._scope = scope
        self._count = request.resend_count
        #: The method that decides whether the passage can be repeated: the least safe one in it.
        self.method = request._method
        #: The streamed responses that the chain has been given.
        self._streams: tuple[Response, ...] = ()

    def run(self, chain: Sequence[Middleware]) -> Response:
        """Give the chain a copy of the request, and return its response. May yield."""
        response = None
        try:
            request = self._original.copy()
            response = self._enter(chain, request) if chain else self._leave(request)
        finally:
            if self._streams:
                self._close_streams(response)
        if response._download is not None and not self._original.stream:
            with self._original.time_limit("body"):
                response.content  # noqa: B018
        return response

    def _enter(self, chain: Sequence[Middleware], request: Request) -> Response:
        request.resend_count = self._count
        send = self._leave if len(chain) == 1 else self._sender(chain[1:])
        response = chain[0](request, send)
        if type(response) is Response and response._request is not None:
            return response
        return checked(response, request, chain[0])

    def _sender(self, chain: Sequence[Middleware]) -> Send:
        # The inner chain changes a copy, so a request that is sent again is not changed twice.
        # A closure, unlike a partial, adds no C frame for each switch of greenlets to copy.
        return lambda request: self._enter(chain, self._adopted(request))

    def _adopted(self, request: Request) -> Request:
        """Return a copy of what middleware sends, bound by the rules of the call."""
        if not isinstance(request, Request):
            raise TypeError(f"send() takes a Request, not {type(request).__name__}")
        original, request = self._original, request.copy()
        if request.deadline > original.deadline:
            request.deadline, request.timeout = original.deadline, original.timeout
        if not request._in_call:  # it may well have been built from the parts of the original
            request._in_call = True
            request.foreign |= original.foreign and request.origin.host == original.origin.host
            if is_within(original.origin, request.origin):
                request._signer = original._signer
                request.stream |= original.stream
        return request

    def _leave(self, request: Request) -> Response:
        original = self._original
        is_usual = type(request) is Request and request._in_call and not request.foreign
        if not is_usual or request.deadline > original.deadline:
            request = self._adopted(request)
            if request.foreign and self._scope is not None:
                self._scope.confine(request, original)
        for earlier in self._streams:  # it may hold the only connection that there is
            earlier._let_go()
        self._count += 1
        if request._method not in IDEMPOTENT:
            self.method = request._method
        response = self._deliver(request)
        if response._download is not None:
            self._streams += (response,)
        return response

    def _close_streams(self, returned: Response | None) -> None:
        download = None if returned is None else returned._download
        others = [stream for stream in self._streams if stream._download is not download]
        if download is not None and len(others) == len(self._streams):
            # Middleware made this body, perhaps from one of the others as that arrives.
            download.close_with([stream.close for stream in others])
            download.max_body_size = others[0]._limit()
        else:
            for stream in others:
                stream._let_go()


def checked(response: object, request: Request, source: object) -> Response:
    """Return what a user's function answered with, tied to its request."""
    if not isinstance(response, Response):
        name = getattr(source, "__qualname__", type(source).__name__)
        raise TypeError(f"{name} must return a Response, not {type(response).__name__}")
    if response._request is None:
        # A program may answer many requests with one response that it made.
        response = copy(response)
        response._request, response._reply, response._headers = request, copy(response._reply), None
    return response
