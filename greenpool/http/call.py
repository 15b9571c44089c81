"""One call, from its first request to its last.

From the outside in: redirects, resends, middleware, cookies and signing, and one attempt.
"""

from collections.abc import Mapping
from copy import copy
from time import monotonic

import gevent

from greenpool.http.bodies import SPENT
from greenpool.http.call_cookies import CallCookies
from greenpool.http.errors import InvalidRequest, RequestError, TooManyRedirects
from greenpool.http.middleware import Passage, checked, interceptors
from greenpool.http.redirects import redirected
from greenpool.http.request import Request
from greenpool.http.response import Response
from greenpool.http.retries import Resending
from greenpool.http.settings import Settings
from greenpool.http.transport import Trip


class Call(Trip):
    """Everything here may yield."""

    __slots__ = ("_attempts", "_cookies", "_first", "_seen", "_settings", "_waited")

    def __init__(self, settings: Settings, first: Request) -> None:
        self.fresh, self.avoid = False, None
        self._settings = settings
        self._first = first
        #: The requests that were handed to the transport, and those that a server may have seen.
        self._attempts = self._seen = 0
        self._waited = 0.0
        self._cookies: CallCookies | None = None

    def give_cookies(self, values: Mapping[str, str]) -> None:
        self._cookie_state().given = values

    def send(self, request: Request) -> Response:
        """Send a request, and send it again for as long as that is right."""
        settings = self._settings
        retry = settings._retry
        budget = None
        if retry is not None and settings._budgets is not None:
            budget = settings._budgets[request.origin.key]
            budget.earn()
        resending = passage = None
        while True:
            seen = self._seen
            request.resend_count = self._attempts
            try:
                if settings._middleware:
                    passage = Passage(request, self._deliver, settings._scope)
                    response = passage.run(settings._middleware)
                    response.waited = self._waited
                else:
                    response = self._deliver(request)
            except RequestError as error:
                # Middleware's own errors, and those of calls that it makes, are not retried.
                if not error._from_attempt:
                    error.sent |= self._seen > 0
                    raise
                error._from_attempt = False
                resending = resending or Resending(request, retry, budget)
                method = (passage or request).method
                pause = resending.after_error(error, method, seen=self._seen > seen)
                if pause is None:
                    error.sent |= self._seen > 0
                    raise
                self.avoid = error.peer
            else:
                if response.status_code == 200 or (retry is None and not response._stale):
                    return response
                resending = resending or Resending(request, retry, budget)
                pause = resending.after_response(response, (passage or request).method)
                if pause is None:
                    if resending.must_raise and not response.ok:
                        response._let_go()
                        response.raise_for_status()
                    return response
                self.avoid = response.peer
                response.close()
            self.fresh = resending.fresh
            if pause:
                gevent.sleep(min(pause, max(request.deadline - monotonic(), 0)))

    def follow(self, request: Request, response: Response) -> Response:
        """Follow redirects from ``response`` to their end."""
        settings = self._settings
        history: list[Response] = []
        try:
            while location := response._location():
                response.close()
                history.append(response)
                if len(history) > settings._max_redirects:
                    message = f"more than max_redirects, {settings._max_redirects}"
                    raise TooManyRedirects(message, request.origin.key, "redirect")
                before, request = request, redirected(request, response, location, settings._scope)
                if self._cookies is not None or request.origin is not before.origin:
                    set_cookies = response._reply.values("set-cookie")
                    self._cookie_state().follow(before, request, set_cookies)
                self.fresh, self.avoid = False, None
                response = self.send(request)
        except RequestError as error:
            error.sent, error.waited = True, self._waited
            raise
        if settings._middleware:  # which may give other calls the same response, from a cache
            response = copy(response)
        response._history = tuple(history)
        return response

    def _deliver(self, request: Request) -> Response:
        """Add cookies and a signature, make one attempt, and take the cookies that come back."""
        settings = self._settings
        if request._body is not None and not request.rewind():
            raise InvalidRequest(SPENT, request.origin.key)
        if self._cookies is not None or settings._cookies.used:
            request = self._cookie_state().added_to(request)
        if request._signer is not None:
            request = _signed(request, self._attempts)
        try:
            if interceptors or settings._stand_in is not None:
                response = self._divert(request)
            else:
                response = settings._transport.send(request, self)
        except RequestError as error:
            self._attempts += 1
            # Another call's error, from a body or a transport, says nothing of this request.
            self._seen += error.sent or error._attempt_waited is not None
            error._attempt_waited = error.waited
            error.waited = self._waited = self._waited + error.waited
            error._from_attempt = True
            raise
        self._attempts += 1
        self._seen += 1
        response.waited = self._waited = self._waited + response._times[0]
        if "\nset-cookie:" in response._reply.lowered:
            self._cookie_state().take(request, response._reply.values("set-cookie"))
        return response

    def _divert(self, request: Request) -> Response:
        """Hand a request to the interceptors, and to what stands in for the network."""
        transport, stand_in = self._settings._transport, self._settings._stand_in

        def last(request: Request) -> Response:
            if stand_in is None:
                return transport.send(request, self)
            return checked(stand_in(request), request, stand_in)

        request.resend_count = self._attempts
        return Passage(request, last, None).run(tuple(interceptors))

    def _cookie_state(self) -> CallCookies:
        if self._cookies is None:
            self._cookies = CallCookies(self._settings, self._first)
        return self._cookies


def _signed(request: Request, resend_count: int) -> Request:
    """Sign a copy, since a resend or a redirect needs a signature of its own."""
    signer, request = request._signer, request.copy()
    assert signer is not None
    request._signer, request.resend_count = None, resend_count
    signed = signer(request)
    if signed is not None and not isinstance(signed, Request):
        raise TypeError(f"an auth function must return the request, not {type(signed).__name__}")
    if signed is not None and signed is not request:
        signed.deadline, signed.timeout = request.deadline, request.timeout
        signed.stream, request = request.stream, signed
    if not request.rewind():
        message = "auth read the body, which can be read only once: pass bytes or a file"
        raise InvalidRequest(message, request.origin.key)
    return request
