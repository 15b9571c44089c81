"""A session's settings as requests has them, and the clients that carry them out."""

import re
from collections.abc import Mapping
from copy import copy
from typing import Any

from greenpool.core.router import ConnectionPool
from greenpool.http import Client, Cookies, Response
from greenpool.http.headers import DefaultHeaders
from greenpool.http.settings import DEFAULT_HEADERS
from greenpool.integrations.locust.pools import Pools, Route
from greenpool.integrations.locust.retries import allow_retries, for_all_tries
from greenpool.integrations.locust.text_bodies import has_text_body, send_text

#: Those that a client takes as they are, and all whose change calls for another client.
_PASSED_ON = ("base_url", "headers", "cookies", "params", "auth")
_SETTINGS = frozenset({*_PASSED_ON, "timeout", "max_retries", *Route._fields})
#: The options of a call that choose its pool.
_ROUTING = frozenset({"verify", "cert", "proxies"})
_HEADERS = DefaultHeaders(DEFAULT_HEADERS)
_LOGIN = re.compile(r"^( *\w+://)[^/?#]*@")


def without_login(url: str) -> str:
    return _LOGIN.sub(r"\1", url)


class Sender:
    """The half of a session that knows nothing of Locust."""

    # As on a ``requests.Session``, these can be changed at any time.
    base_url: str
    headers: DefaultHeaders
    cookies: Cookies
    params: dict[str, Any]
    proxies: dict[str, str]
    auth: Any = None
    verify: Any = True
    cert: Any = None
    trust_env = False
    max_redirects = 30
    #: Further tries for a request that was never sent, or a GET or HEAD that got no whole reply.
    max_retries = 0
    #: Seconds for a whole request, or with ``max_retries`` for each try.
    timeout: float = 60.0

    _clients: dict[Route, Client]
    #: The one for plain requests.
    _client: Client | None

    def __init__(self, base_url: str, pools: Pools) -> None:
        self._pools = pools
        self._forget_clients()
        self.base_url = base_url
        self.headers = copy(_HEADERS)
        self.cookies = Cookies()
        self.params = {}
        self.proxies = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "headers" and not isinstance(value, DefaultHeaders):
            value = DefaultHeaders(value or ())
        elif name == "cookies" and not isinstance(value, Cookies):
            value = Cookies(value)
        object.__setattr__(self, name, value)
        if name in _SETTINGS and self._clients:
            self._forget_clients()

    @property
    def cookiejar(self) -> Cookies:
        """FastHttpUser's name for ``cookies``."""
        return self.cookies

    @cookiejar.setter
    def cookiejar(self, jar: Cookies) -> None:
        self.cookies = jar

    @property
    def auth_header(self) -> str | None:
        """FastHttpUser's name for the ``Authorization`` header."""
        return self.headers.get("Authorization")

    @auth_header.setter
    def auth_header(self, value: str | None) -> None:
        self.headers["Authorization"] = value

    @property
    def pool(self) -> ConnectionPool[Any]:
        """The pool behind requests that have no TLS or proxy settings of their own."""
        return self._client_for({}).pool

    def _send(self, method: str, url: str, options: dict[str, Any]) -> Response:
        """Make a call. Yields."""
        client = self._client
        if client is None or self.proxies or (options and not _ROUTING.isdisjoint(options)):
            client = self._client_for(options)
            options = {name: value for name, value in options.items() if name not in _ROUTING}
        if not options:  # unpacking nothing is not free
            return client.request(method, url)
        if self.max_retries and options.get("timeout") is not None:
            options = options | {"timeout": for_all_tries(options["timeout"], self.max_retries)}
        if "data" in options and has_text_body(options):
            return send_text(client, method, url, options)
        return client.request(method, url, **options)

    def _full_url(self, url: str) -> str:
        if "://" not in url.partition("?")[0]:
            url = f"{self.base_url.rstrip('/')}/{url.removeprefix('/')}"
        return without_login(url.partition("#")[0])

    def _client_for(self, options: Mapping[str, Any]) -> Client:
        """Return a client that has this session's headers and cookies, on the right pool."""
        verify, cert, proxies = map(options.get, ("verify", "cert", "proxies"))
        cert = cert or self.cert
        route = Route(
            self.verify if verify is None else verify,
            tuple(cert) if isinstance(cert, list) else cert,
            tuple({**(self.proxies or {}), **(proxies or {})}.items()),
            self.trust_env,
            self.max_redirects,
        )
        client = self._clients.get(route)
        if client is None:
            client = self._pools.client_for(self, route)
            for name in _PASSED_ON:
                setattr(client, name, getattr(self, name))
            allow_retries(client, self.max_retries, self.timeout)
            self._clients[route] = client
        if _ROUTING.isdisjoint(options) and not self.proxies:
            self._client = client
        return client

    def _forget_clients(self) -> None:
        self._clients = {}
        self._client = None
