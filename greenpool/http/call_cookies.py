"""The cookies of one call, as it goes from origin to origin."""

from collections.abc import Mapping

from greenpool.http.cookies import cookie_origin
from greenpool.http.errors import LimitExceeded
from greenpool.http.request import Request
from greenpool.http.scope import is_unseen_by_jar, is_within
from greenpool.http.settings import Settings
from greenpool.wire.origins import Origin

#: Every request is matched against them all, so a chain of redirects could stall the process.
MAX_SET_COOKIES = 3000


class CallCookies:
    """Unless the client keeps cookies, those that a server sets end with the call."""

    #: The call's own ``cookies``.
    given: Mapping[str, str] | None = None
    #: Cookies that came back and are not stored yet. Most calls end before they are needed.
    _unstored: tuple[tuple[Origin, str, list[str]], ...] = ()
    _taken = 0

    def __init__(self, settings: Settings, first: Request) -> None:
        self._jar = settings._cookies
        #: The jar is one that servers may write to: the client's that it keeps, or the call's.
        self._writable = settings._keep_cookies
        #: The origin that cookies with no domain are for, and the one that ``given`` are for.
        self._home = (first.foreign and settings._base) or first.origin
        self._at = first.origin
        #: The call has crossed a line that a jar does not see.
        self._guarded = first.foreign and self._home.host == self._at.host

    def added_to(self, request: Request) -> Request:
        """Return the request with its ``Cookie`` header, unless it has one of its own."""
        if "cookie" in request._lines:
            return request
        if self._taken > MAX_SET_COOKIES:
            message = f"the call's replies set over {MAX_SET_COOKIES} cookies"
            raise LimitExceeded(message, request.origin.key, "redirect")
        if self._unstored:
            self._jar, self._writable = self._jar.copy(), True
            for occasion in self._unstored:
                self._jar.store(*occasion)
            self._unstored = ()
        origin = request.origin
        line = self._jar.line_for(
            cookie_origin(origin, request._lines),
            request._target,
            self.given if self.given and is_within(self._at, origin) else None,
            first_party=origin is self._home or is_within(self._home, origin),
            own_only=self._guarded,
        )
        if line:
            request = request.copy()
            request._lines["cookie"] = line
        return request

    def take(self, request: Request, set_cookies: list[str]) -> None:
        occasion = (cookie_origin(request.origin, request._lines), request._target, set_cookies)
        self._taken += len(set_cookies)
        if self._writable:
            self._jar.store(*occasion)
        else:
            self._unstored += (occasion,)

    def follow(self, before: Request, request: Request, set_cookies: list[str]) -> None:
        """Note a redirect from ``before`` to ``request``, and the cookies that it set."""
        start, end = before.origin, request.origin
        self._guarded = end.key != self._home.key and (
            (self._guarded and end.host == start.host)
            or is_unseen_by_jar(start, end)
            or is_unseen_by_jar(self._home, end)
        )
        if not is_within(start, end):
            self.given = None
        self._at = end
        if set_cookies:
            self._drop_replaced(request, set_cookies)

    def _drop_replaced(self, request: Request, set_cookies: list[str]) -> None:
        """Stop sending the caller's values for cookies that a redirect has just set or deleted."""
        stale = {value.partition("=")[0].strip() for value in set_cookies}
        given = self.given or {}
        if text := ";".join(request.headers.getlist("cookie")):  # which would shut the jar out
            del request._lines["cookie"]
            pairs = (pair.strip().partition("=") for pair in text.split(";"))
            given = {name: value for name, _, value in pairs if name}
        self.given = {name: value for name, value in given.items() if name not in stale}
