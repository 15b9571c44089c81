"""A client's settings, and the pool that they describe."""

import math
import os
from collections.abc import Iterable, Mapping
from copy import copy
from http.cookiejar import CookieJar
from typing import Any, Literal, NoReturn, Self, Unpack

from urllib3 import Retry
from urllib3.util.request import ACCEPT_ENCODING

from greenpool.core.options import PoolOptions, check_count, check_seconds
from greenpool.core.redact import redact
from greenpool.core.router import ConnectionPool
from greenpool.http import environment
from greenpool.http.cookies import Cookies, CookieValues
from greenpool.http.errors import InvalidRequest
from greenpool.http.headers import DefaultHeaders, HeaderValues
from greenpool.http.middleware import Middleware, Send
from greenpool.http.request import Signer
from greenpool.http.retries import Budgets, as_retry
from greenpool.http.scope import Forwarded, Scope
from greenpool.http.transport import Transport
from greenpool.http.urls import url_text
from greenpool.makers.endpoints import EndpointsOption, only_for
from greenpool.makers.http1 import Urllib3Maker
from greenpool.makers.http_base import USER_AGENT, HTTPLoan, Proxy
from greenpool.wire.messages import MAX_HEADER_SIZE
from greenpool.wire.origins import basic_credentials, split_url
from greenpool.wire.tls import Cert, Verify

#: Seconds for the whole call, or as in requests a pair: for a connect, and for the rest.
type Timeout = float | tuple[float | None, float | None]
#: A user and a password, or a function that signs a request.
type Auth = tuple[str | bytes, str | bytes] | Signer

DEFAULT_HEADERS = {"User-Agent": USER_AGENT, "Accept": "*/*", "Accept-Encoding": ACCEPT_ENCODING}
_DEFAULTS = DefaultHeaders(DEFAULT_HEADERS)
_READ_TIMEOUT = 60.0


def _refused(name: str, advice: str) -> Any:
    def refuse(*_: object) -> NoReturn:
        raise AttributeError(f"{name} cannot be set on a client, or read from it: {advice}")

    return property(refuse, refuse)


class Settings:
    """The half of a client that checks and holds what it was given. Its calls read it."""

    # A ``requests.Session`` takes these as attributes. Here, setting one would do nothing.
    verify = _refused("verify", "pass it to Client()")
    cert = _refused("cert", "pass it to Client()")
    proxies = _refused("proxies", "pass proxy to Client()")
    trust_env = _refused("trust_env", "pass it to Client()")
    max_redirects = _refused("max_redirects", "pass it to Client()")
    hooks = _refused("hooks", "use middleware")
    # Nor would setting these, and the calls would then go where they were not meant to.
    proxy = _refused("proxy", "pass it to Client()")
    transport = _refused("transport", "pass it to Client()")
    endpoints = _refused("endpoints", "pass it to Client()")
    unix_socket = _refused("unix_socket", "pass it to Client()")
    forward_headers = _refused("forward_headers", "pass it to Client()")
    http2 = _refused("http2", "pass it to Client()")
    max_header_size = _refused("max_header_size", "pass it to Client()")
    max_body_size = _refused("max_body_size", "pass it to Client()")

    def __init__(
        self,
        base_url: str = "",
        *,
        headers: HeaderValues | None = None,
        auth: Auth | None = None,
        cookies: CookieValues | None = None,
        keep_cookies: bool | None = None,
        params: Mapping[str, Any] | None = None,
        forward_headers: Forwarded = (),
        timeout: Timeout = 60,
        retries: int | Retry | None = None,
        middleware: Iterable[Middleware] = (),
        transport: Send | None = None,
        verify: Verify = True,
        cert: Cert | None = None,
        proxy: Proxy = None,
        endpoints: EndpointsOption = None,
        unix_socket: str | os.PathLike[str] | None = None,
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
        self.headers = _DEFAULTS.copy()
        if headers:
            self._headers._merge(headers)
        self.keep_cookies = keep_cookies
        self.cookies = Cookies(cookies) if isinstance(cookies, Cookies) else cookies
        self.params = copy(params)
        self._scope = Scope(forward_headers)
        # A load test must put all the load on the server that it was asked to.
        self._budgets = None if pool_options.get("load_test") else Budgets()
        self.retries = retries
        self.middleware = middleware
        if not (transport is None or callable(transport)):
            raise TypeError("transport must be a function from a Request to a Response")
        self._stand_in = transport
        self._max_redirects = max_redirects
        listed_for = None
        if not (endpoints is None or callable(endpoints)):
            if self._base is None:
                raise ValueError("a list of endpoints needs a base_url, whose addresses they are")
            listed_for = self._base.key
            endpoints = only_for(listed_for, endpoints)
        if trust_env:
            verify = (verify is True and environment.ca_bundle()) or verify
            proxy = environment.proxies(direct=listed_for) if proxy is None else proxy
        read_timeout = max(self._timeout[0], _READ_TIMEOUT)
        maker = _maker(
            http2,
            verify=verify,
            cert=cert,
            proxy=proxy,
            endpoints=endpoints,
            unix_socket=unix_socket,
            read_timeout=read_timeout,
            max_header_size=max_header_size,
        )
        pool_options.setdefault("max_size", 100)
        pool: ConnectionPool[HTTPLoan] = ConnectionPool(maker, **pool_options)
        queue_limit = float(pool_options.get("borrow_timeout", math.inf))
        self._transport = Transport(pool, read_timeout, queue_limit, max_body_size)

    def __copy__(self) -> Self:
        """Share the pool, and nothing that could carry one user's credentials to another."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._headers, twin._params = self._headers.copy(), self._params.copy()
        twin._cookies = self._cookies.copy()
        return twin

    @property
    def pool(self) -> ConnectionPool[HTTPLoan]:
        return self._transport.pool

    @property
    def base_url(self) -> str:
        """What a URL without a scheme is appended to. It is shown without credentials."""
        return "" if self._base is None else self._base.key + self._base_path

    @base_url.setter
    def base_url(self, url: str) -> None:
        url = url and url_text(url)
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
        """Sent with every call to the base origin."""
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
        if self._keep_choice is None and isinstance(cookies, CookieJar):
            self._keep_cookies = True

    @property
    def keep_cookies(self) -> bool:
        """Cookies that servers set are sent with later calls. Giving a jar turns this on."""
        return self._keep_cookies

    @keep_cookies.setter
    def keep_cookies(self, keep: bool | None) -> None:
        self._keep_choice, self._keep_cookies = keep, bool(keep)

    @property
    def params(self) -> dict[str, Any]:
        """Added to the query of every call that does not name them itself."""
        return self._params

    @params.setter
    def params(self, params: Mapping[str, Any] | None) -> None:
        if params and not isinstance(params, Mapping):
            raise TypeError(f"a client's params must be a mapping, not {type(params).__name__}")
        self._params = params if type(params) is dict else dict(params or {})

    @property
    def retries(self) -> int | Retry | None:
        return self._retries

    @retries.setter
    def retries(self, retries: int | Retry | None) -> None:
        self._retry, self._retries = as_retry(retries), retries

    @property
    def middleware(self) -> tuple[Middleware, ...]:
        """What each request goes through. The first is the outermost."""
        return self._middleware

    @middleware.setter
    def middleware(self, middleware: Iterable[Middleware]) -> None:
        chain = tuple(middleware) if isinstance(middleware, Iterable) else None
        if chain is None or not all(map(callable, chain)):
            raise TypeError("middleware must be a list of functions of (request, send)")
        self._middleware = chain

    @property
    def auth(self) -> Auth | None:
        return self._auth

    @auth.setter
    def auth(self, auth: Auth | None) -> None:
        self._credentials, self._signer = (None, None) if auth is None else split_auth(auth)
        self._auth = auth

    @property
    def timeout(self) -> Timeout:
        """Seconds for a whole call: queue, connect, send, retries, redirects and body."""
        return self._given_timeout

    @timeout.setter
    def timeout(self, timeout: Timeout) -> None:
        self._timeout, self._given_timeout = check_timeout(timeout), timeout


def _maker(http2: object, **settings: Any) -> Urllib3Maker:
    if http2 is False:
        return Urllib3Maker(**settings)
    if http2 is not True and http2 != "prior-knowledge":
        raise ValueError(f"http2 must be True, False or 'prior-knowledge', not {http2!r}")
    from greenpool.makers.http2 import Http2Maker  # jh2 takes a while to import

    return Http2Maker(prior_knowledge=http2 is not True, **settings)


def check_timeout(timeout: Timeout) -> tuple[float, float | None]:
    """Return the seconds for the whole call, and for a connect."""
    if (type(timeout) is int or type(timeout) is float) and timeout > 0:
        return timeout, None
    if isinstance(timeout, (tuple, list)) and len(timeout) == 2:
        connect, rest = (None if t is None else check_seconds("timeout", t) for t in timeout)
        return (connect or 0.0) + (rest or math.inf), connect
    return float(check_seconds("timeout", timeout)), None


def split_auth(auth: Auth) -> tuple[str | None, Signer | None]:
    """Return the value for ``Authorization``, or else the function that signs."""
    if callable(auth):
        return None, auth
    if not (
        isinstance(auth, (tuple, list))
        and len(auth) == 2
        and all(isinstance(part, (str, bytes)) for part in auth)
    ):
        raise TypeError("auth must be a (user, password) pair of strings, or a function")
    return basic_credentials(*auth), None
