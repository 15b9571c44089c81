"""The client: turning a call's arguments into its first request."""

from collections.abc import Mapping
from http.cookiejar import CookieJar
from time import monotonic
from typing import Any, Self, TypedDict, Unpack

from greenpool.http.bodies import encode_body, multipart_line
from greenpool.http.call import Call
from greenpool.http.cookies import Cookies, CookieValues, check_cookies, cookie_origin
from greenpool.http.errors import InvalidRequest
from greenpool.http.headers import HeaderValues, Lines, merge
from greenpool.http.request import Request
from greenpool.http.response import REDIRECTS, Response
from greenpool.http.scope import is_within
from greenpool.http.settings import (
    DEFAULT_HEADERS,
    Auth,
    Settings,
    Timeout,
    check_timeout,
    split_auth,
)
from greenpool.http.urls import has_scheme, url_text, with_defaults, with_query
from greenpool.wire.messages import field_line, token
from greenpool.wire.origins import encode_target, split_url

_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "DELETE", "POST", "PUT", "PATCH"})
_ACCEPT_ENCODING = field_line("Accept-Encoding", DEFAULT_HEADERS["Accept-Encoding"])
_new = object.__new__


class _CommonOptions(TypedDict, total=False):
    files: Any
    auth: Auth | None
    cookies: CookieValues | None
    timeout: Timeout | None
    allow_redirects: bool
    stream: bool


class _GetOptions(_CommonOptions, total=False):
    data: Any
    json: Any


class _SubmitOptions(_CommonOptions, total=False):
    headers: HeaderValues | None
    params: Any


class RequestOptions(_GetOptions, _SubmitOptions, total=False):
    """The keyword options of a call, for annotating code that passes them on."""


class Client(Settings):
    """Makes HTTP calls over a pool. Any number of greenlets and threads can share one."""

    def request(
        self,
        method: str,
        url: str,
        params: Any = None,
        data: Any = None,
        headers: HeaderValues | None = None,
        cookies: CookieValues | None = None,
        files: Any = None,
        auth: Auth | None = None,
        timeout: Timeout | None = None,
        allow_redirects: bool = True,
        *,
        stream: bool = False,
        json: Any = None,
    ) -> Response:
        """Make a call. Yields. Raises a :class:`RequestError`, but not for a status code."""
        request = _new(Request)
        request._body = None
        call = Call(self, request)
        try:
            seconds, call.connect_timeout = (
                self._timeout if timeout is None else check_timeout(timeout)
            )
            request.timeout = seconds
            request.deadline = monotonic() + seconds
            request._method = method if method in _METHODS else token(method, "method").upper()
            lines = self._aim(request, url, params)
            if data is not None or json is not None or files:
                if files:
                    with request.time_limit():  # reading one can block
                        body, kind = encode_body(data, json, files)
                else:
                    body, kind = encode_body(data, json, None)
                request._body = body or None
                if kind and "content-type" not in lines:
                    lines["content-type"] = f"Content-Type: {kind}\r\n"
            if headers:
                merge(lines, headers)
                if "range" in lines and lines.get("accept-encoding") == _ACCEPT_ENCODING:
                    del lines["accept-encoding"]  # a part of a compressed body cannot be decoded
            if auth:
                _add_auth(request, auth, self._credentials)
            if files and kind:
                lines["content-type"] = multipart_line(lines.get("content-type", ""), kind)
            if cookies:
                call.give_cookies(_cookies_for(request, cookies))
        except (ValueError, TypeError) as error:
            where = request.origin.key if hasattr(request, "origin") else ""
            raise InvalidRequest(str(error), where) from None
        request.stream = stream
        call.follows = allow_redirects
        response = call.send(request)
        if response.status_code in REDIRECTS and allow_redirects:
            return call.follow(request, response)
        return response

    def get(
        self,
        url: str,
        params: Any = None,
        *,
        headers: HeaderValues | None = None,
        **options: Unpack[_GetOptions],
    ) -> Response:
        # Unpacking options costs a tenth of the client's own work, so the usual calls do not.
        if headers is None:
            if options:
                return self.request("GET", url, params=params, **options)
            return self.request("GET", url, params=params)
        if options:
            return self.request("GET", url, params=params, headers=headers, **options)
        return self.request("GET", url, params=params, headers=headers)

    def post(
        self, url: str, data: Any = None, json: Any = None, **options: Unpack[_SubmitOptions]
    ) -> Response:
        return self.request("POST", url, data=data, json=json, **options)

    def put(
        self, url: str, data: Any = None, json: Any = None, **options: Unpack[_SubmitOptions]
    ) -> Response:
        return self.request("PUT", url, data=data, json=json, **options)

    def patch(
        self, url: str, data: Any = None, json: Any = None, **options: Unpack[_SubmitOptions]
    ) -> Response:
        return self.request("PATCH", url, data=data, json=json, **options)

    def delete(self, url: str, **options: Unpack[RequestOptions]) -> Response:
        return self.request("DELETE", url, **options)

    def options(self, url: str, **options: Unpack[RequestOptions]) -> Response:
        return self.request("OPTIONS", url, **options)

    def head(self, url: str, **options: Unpack[RequestOptions]) -> Response:
        """As in requests, this follows redirects only if asked to."""
        options.setdefault("allow_redirects", False)
        return self.request("HEAD", url, **options)

    def close(self) -> None:
        """Close the pool. Calls in flight and streamed responses run on to their ends."""
        self.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client {self.base_url or 'for any origin'}{' closed' * self.pool.closed}>"

    def _aim(self, request: Request, url: str, params: Any) -> Lines:
        """Give a request its URL, and its due of the client's headers, parameters and auth."""
        base = self._base
        if type(url) is not str:
            url = url_text(url)
        if base is not None and url and url[0] == "/":
            origin, target = base, encode_target(self._base_path + url)
        elif base is None or has_scheme(url):
            origin, target = split_url(url)
        else:
            start = self._base_target if url[:1] in ("", "?", "#") else f"{self._base_path}/"
            origin, target = base, encode_target(start + url)
        request.origin = origin
        request._target = with_query(target, params) if params else target
        credentials = origin.credentials
        if origin is base or base is None or self._scope.is_open or is_within(base, origin):
            lines = self._headers.lines.copy()
            credentials = credentials or self._credentials
            request._signer = self._signer
            if self._params:
                request._target = with_defaults(request._target, self._params, params)
        else:
            lines = self._scope.portable(self._headers.lines)
            request.foreign = True
        if credentials:
            lines["authorization"] = f"Authorization: {credentials}\r\n"
        request._lines = lines
        return lines


def _add_auth(request: Request, auth: Auth, replaced: str | None) -> None:
    """A call's ``auth`` takes the place of the client's, whichever kind each is."""
    credentials, request._signer = split_auth(auth)
    if credentials:
        request._lines["authorization"] = f"Authorization: {credentials}\r\n"
    elif request._lines.get("authorization") == f"Authorization: {replaced}\r\n":
        del request._lines["authorization"]


def _cookies_for(request: Request, cookies: CookieValues) -> Mapping[str, str]:
    if not isinstance(cookies, CookieJar):
        return check_cookies(cookies)
    origin = cookie_origin(request.origin, request._lines)
    return Cookies(cookies).values_for(origin, request._target)
