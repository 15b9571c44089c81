"""The client: its settings, its calls, and following redirects."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from http.cookiejar import CookieJar
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypedDict

from urllib3.util.request import ACCEPT_ENCODING

from greenpool.core.options import PoolOptions, check_count, check_seconds
from greenpool.core.redact import redact
from greenpool.core.router import ConnectionPool
from greenpool.http import environment
from greenpool.http.bodies import encode_form
from greenpool.http.cookies import Cookies, CookieValues, check_cookies
from greenpool.http.errors import InvalidRequest, RequestError, TooManyRedirects
from greenpool.http.headers import DefaultHeaders, HeaderValues
from greenpool.http.request import REDIRECTS, WITH_BODY, Auth, Request, credentials_for
from greenpool.http.response import Response
from greenpool.http.transport import Call, Transport
from greenpool.makers.http1 import Urllib3Maker
from greenpool.makers.http_base import USER_AGENT, HTTPLoan, Proxy
from greenpool.wire.messages import MAX_HEADER_SIZE, token
from greenpool.wire.origins import Origin, encode_target, split_url
from greenpool.wire.tls import Cert, Verify

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

#: Seconds for the whole call, or as in requests a pair: for a connect, and for the rest.
Timeout = float | tuple[float | None, float | None]

_has_scheme = re.compile(r" *[A-Za-z][-+.\w]*://").match
_READ_TIMEOUT = 60.0
_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "DELETE", *WITH_BODY})
DEFAULT_HEADERS = {"User-Agent": USER_AGENT, "Accept": "*/*", "Accept-Encoding": ACCEPT_ENCODING}


class _CommonOptions(TypedDict, total=False):
    headers: HeaderValues | None
    files: Any
    auth: Auth | None
    cookies: CookieValues | None
    timeout: Timeout | None
    allow_redirects: bool
    stream: bool


class _FetchOptions(_CommonOptions, total=False):
    data: Any
    json: Any


class _SubmitOptions(_CommonOptions, total=False):
    params: Any


class RequestOptions(_FetchOptions, total=False):
    """The keyword options of a call, for annotating code that passes them on."""

    params: Any


def _refused(name: str, advice: str) -> Any:
    def refuse(*_: object) -> NoReturn:
        raise AttributeError(f"{name} cannot be set on a client, or read from it: {advice}")

    return property(refuse, refuse)


class Client:
    """Makes HTTP calls over a pool. Any number of greenlets and threads can share one."""

    # A ``requests.Session`` takes these as attributes. Here, setting one would do nothing.
    verify = _refused("verify", "pass it to Client()")
    cert = _refused("cert", "pass it to Client()")
    proxies = _refused("proxies", "pass proxy to Client()")
    trust_env = _refused("trust_env", "pass it to Client()")
    max_redirects = _refused("max_redirects", "pass it to Client()")
    params = _refused("params", "pass them with each call")

    def __init__(
        self,
        base_url: str = "",
        *,
        headers: HeaderValues | None = None,
        auth: Auth | None = None,
        cookies: CookieValues | None = None,
        timeout: Timeout = 60,
        verify: Verify = True,
        cert: Cert | None = None,
        proxy: Proxy = None,
        trust_env: bool = True,
        http2: bool | Literal["prior-knowledge"] = False,
        max_redirects: float = 30,
        max_header_size: float = MAX_HEADER_SIZE,
        max_body_size: float = 512 * 1024 * 1024,
        **pool_options: Unpack[PoolOptions],
    ) -> None:
        check_count("max_redirects", max_redirects)
        check_count("max_body_size", max_body_size)
        self.base_url = base_url
        self.auth = auth
        self.timeout = timeout
        self.headers = DefaultHeaders(DEFAULT_HEADERS, headers or ())
        self.cookies = Cookies(cookies)
        self._max_redirects = max_redirects
        if trust_env:
            verify = (verify is True and environment.ca_bundle()) or verify
            proxy = environment.proxies() if proxy is None else proxy
        read_timeout = max(self._timeout[0], _READ_TIMEOUT)
        maker = _maker(
            http2,
            verify=verify,
            cert=cert,
            proxy=proxy,
            read_timeout=read_timeout,
            max_header_size=max_header_size,
        )
        pool_options.setdefault("max_size", 100)
        pool: ConnectionPool[HTTPLoan] = ConnectionPool(maker, **pool_options)
        queue_limit = float(pool_options.get("borrow_timeout", math.inf))
        self._transport = Transport(pool, read_timeout, queue_limit, max_body_size)

    @property
    def pool(self) -> ConnectionPool[HTTPLoan]:
        return self._transport.pool

    @property
    def base_url(self) -> str:
        """What a URL without a scheme is appended to. It is shown without credentials."""
        return "" if self._base is None else self._base.key + self._base_path

    @base_url.setter
    def base_url(self, url: str) -> None:
        url = url and _url_text(url)
        try:
            origin, path = split_url(url) if url else (None, "")
        except ValueError as error:
            raise InvalidRequest(f"base_url {redact(url)!r}: {error}") from None
        if "?" in path:
            raise InvalidRequest("base_url cannot have a query: pass params with each call")
        self._base, self._base_path = origin, path.rstrip("/")
        self._base_target = path

    @property
    def headers(self) -> DefaultHeaders:
        """Sent with every call."""
        return self._headers

    @headers.setter
    def headers(self, headers: HeaderValues | None) -> None:
        if not isinstance(headers, DefaultHeaders):
            headers = DefaultHeaders(headers or ())
        self._headers = headers

    @property
    def cookies(self) -> Cookies:
        return self._cookies

    @cookies.setter
    def cookies(self, cookies: CookieValues | None) -> None:
        self._cookies = cookies if isinstance(cookies, Cookies) else Cookies(cookies)

    @property
    def auth(self) -> Auth | None:
        return self._auth

    @auth.setter
    def auth(self, auth: Auth | None) -> None:
        self._credentials = None if auth is None else credentials_for(auth)
        self._auth = auth

    @property
    def timeout(self) -> Timeout:
        """Seconds for a whole call: queue, connect, send, redirects and body."""
        return self._timeout[0]

    @timeout.setter
    def timeout(self, timeout: Timeout) -> None:
        self._timeout = _check_timeout(timeout)

    def request(
        self,
        method: str,
        url: str,
        *,
        params: Any = None,
        headers: HeaderValues | None = None,
        data: Any = None,
        json: Any = None,
        files: Any = None,
        auth: Auth | None = None,
        cookies: CookieValues | None = None,
        timeout: Timeout | None = None,
        allow_redirects: bool = True,
        stream: bool = False,
    ) -> Response:
        """Make a call. Yields. Raises a :class:`RequestError`, but not for a status code."""
        started = monotonic()
        call = Call()
        origin = None
        try:
            seconds, call.connect_timeout = (
                self._timeout if timeout is None else _check_timeout(timeout)
            )
            if method not in _METHODS:
                method = token(method, "method").upper()
            origin, target = self._locate(url)
            if params:
                target = _with_query(target, params)
            request = Request(method, origin, target, self._headers.lines, self._headers.text)
            credentials = origin.credentials or self._credentials
            if (
                headers
                or auth
                or credentials
                or files
                or method in WITH_BODY
                or data is not None
                or json is not None
            ):
                request.furnish(headers, auth, credentials, data, json, files)
            if cookies:
                request.cookies = _cookies_for(request, cookies)
        except (ValueError, TypeError) as error:
            raise InvalidRequest(str(error), origin.key if origin else "") from None
        call.timeout = seconds
        call.deadline = started + seconds
        call.stream = stream
        call.follow = allow_redirects
        response = self._send(request, call, started)
        if response.status_code in REDIRECTS and allow_redirects:
            return self._follow(response, call)
        return response

    def get(self, url: str, params: Any = None, **options: Unpack[_FetchOptions]) -> Response:
        if options:
            return self.request("GET", url, params=params, **options)
        return self.request("GET", url, params=params)  # unpacking nothing is not free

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

    def _locate(self, url: str) -> tuple[Origin, str]:
        base = self._base
        if type(url) is not str:
            url = _url_text(url)
        if base is not None and url[:1] == "/":
            return base, encode_target(self._base_path + url)
        if base is None or _has_scheme(url):
            return split_url(url)
        start = self._base_target if url[:1] in ("", "?", "#") else f"{self._base_path}/"
        return base, encode_target(start + url)

    def _send(self, request: Request, call: Call, started: float) -> Response:
        """Send one request, with the cookies that are its due, and keep those that come back."""
        origin, fields, jar = request.origin, request.fields, self._cookies
        if "host" not in request.lines:
            fields = origin.host_field + fields
        if (jar.used or request.cookies) and "cookie" not in request.lines:
            fields += jar.line_for(
                origin,
                request.target,
                request.cookies,
                first_party=origin.key == request.home.key,
                own_only=request.guarded,
            )
        response = self._transport.send(request, fields, call, started)
        if "\nset-cookie:" in response._reply.lowered:
            jar.store(origin, request.target, response._reply.values("set-cookie"))
        return response

    def _follow(self, response: Response, call: Call) -> Response:
        history: list[Response] = []
        try:
            while location := response._location():
                request = response._request
                history.append(response)
                if len(history) > self._max_redirects:
                    message = f"more than max_redirects, {self._max_redirects}"
                    raise TooManyRedirects(message, request.origin.key, "redirect")
                request = request.redirected(response.status_code, location)
                if set_cookies := response._reply.values("set-cookie"):
                    request.drop_cookies(set_cookies)
                response = self._send(request, call, monotonic())
        except RequestError as error:
            error.sent = True
            error.waited += sum(hop.timings.wait for hop in history)
            raise
        response._history = tuple(history)
        return response


def _maker(http2: object, **settings: Any) -> Urllib3Maker:
    if http2 is False:
        return Urllib3Maker(**settings)
    if http2 is not True and http2 != "prior-knowledge":
        raise ValueError(f"http2 must be True, False or 'prior-knowledge', not {http2!r}")
    from greenpool.makers.http2 import Http2Maker  # jh2 takes a while to import

    return Http2Maker(prior_knowledge=http2 is not True, **settings)


def _check_timeout(timeout: Timeout) -> tuple[float, float | None]:
    """Return the seconds for the whole call, and for a connect."""
    if isinstance(timeout, (tuple, list)) and len(timeout) == 2:
        connect, rest = (None if t is None else check_seconds("timeout", t) for t in timeout)
        return (connect or 0.0) + (rest or math.inf), connect
    return float(check_seconds("timeout", timeout)), None


def _url_text(url: object) -> str:
    if isinstance(url, bytes):
        return url.decode()
    if isinstance(url, str):
        return str.__str__(url)  # an enum member's text, not its name
    if not _has_scheme(text := str(url)):  # other libraries' URL objects pass
        raise TypeError(f"the URL must be text, not {type(url).__name__}")
    return text


def _with_query(target: str, params: Any) -> str:
    if isinstance(params, (str, bytes)):
        text = params.decode() if isinstance(params, bytes) else params
        query = encode_target(f"/?{text.removeprefix('?').replace('#', '%23')}")[2:]
    else:
        query = encode_form(params)
    if not query or target.endswith("?"):
        return target + query
    return f"{target}{'&' if '?' in target else '?'}{query}"


def _cookies_for(request: Request, cookies: CookieValues) -> Mapping[str, str]:
    if not isinstance(cookies, CookieJar):
        return check_cookies(cookies)
    return Cookies(cookies).values_for(request.origin, request.target)
