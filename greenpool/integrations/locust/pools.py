"""The pools behind one user's requests, or behind those of all the users who share them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from requests.utils import select_proxy

from greenpool.core.router import ConnectionPool
from greenpool.http import Client


class Route(NamedTuple):
    """What a session or a call may change, but a client is given once and for all."""

    verify: Any
    cert: Any
    proxies: tuple[tuple[str, str], ...]
    trust_env: bool
    max_redirects: int


class Blueprint:
    """Makes clients that have a pool each, and share all that cannot change."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        #: Users seldom differ in their routes, so only the last one's client is kept to copy.
        self._last: tuple[Route, Client] | None = None

    def new_client(self, route: Route) -> Client:
        # A client reads the environment when it is made.
        if self._last is None or self._last[0] != route or route.trust_env:
            self._last = route, self._build(route)
        model = self._last[1]
        client = _twin(model)
        client._transport = transport = _twin(model._transport)
        transport.pool = ConnectionPool(model.pool.maker)
        transport.pool.options = model.pool.options
        return client

    def _build(self, route: Route) -> Client:
        proxies = dict(route.proxies)
        return Client(
            verify=route.verify,
            cert=route.cert,
            proxy=(lambda origin: select_proxy(origin, proxies)) if proxies else None,
            trust_env=route.trust_env,
            max_redirects=route.max_redirects,
            keep_cookies=True,
            forward_headers=True,
            **self.options,
        )


class Pools:
    """One client, and so one pool, for each route. They close when the last session leaves."""

    def __init__(self, blueprint: Blueprint, *, shared: bool) -> None:
        self._blueprint = blueprint
        self._shared = shared
        self._clients: dict[Route, Client] = {}
        self._sessions: set[object] = set()

    def client_for(self, session: object, route: Route) -> Client:
        """Return a client that the session may give its own headers and cookies."""
        self._sessions.add(session)
        client = self._clients.get(route)
        if client is None or client.pool.closed:
            client = self._clients[route] = self._blueprint.new_client(route)
        return _twin(client) if self._shared else client

    def renew(self, session: object) -> None:
        """Replace the connections, unless other sessions are using them too."""
        if self._sessions == {session}:
            for client in self._clients.values():
                client.pool.retire_all()

    def leave(self, session: object) -> None:
        """May yield."""
        self._sessions.discard(session)
        if not self._sessions:
            clients, self._clients = self._clients, {}
            for client in clients.values():
                client.close()


def _twin[T](original: T) -> T:
    """Return a shallow copy. One from ``copy`` is larger, and slower to read attributes from."""
    twin = object.__new__(type(original))
    for name, value in vars(original).items():
        setattr(twin, name, value)
    return twin
