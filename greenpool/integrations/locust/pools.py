"""The pools behind one user's requests, or behind those of all the users who share them."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

from requests.utils import select_proxy

from greenpool.http import Client


class Route(NamedTuple):
    """What a session or a call may change, but a client is given once and for all."""

    verify: Any
    cert: Any
    proxies: tuple[tuple[str, str], ...]
    trust_env: bool
    max_redirects: int


class Pools:
    """One client, and so one pool, for each route. They close when the last session leaves."""

    def __init__(self, options: Mapping[str, Any], *, shared: bool) -> None:
        self._options = options
        self._shared = shared
        self._clients: dict[Route, Client] = {}
        self._sessions: set[object] = set()

    def client_for(self, session: object, route: Route) -> Client:
        """Return a client that the session may give its own headers and cookies."""
        self._sessions.add(session)
        client = self._clients.get(route)
        if client is None or client.pool.closed:
            proxies = dict(route.proxies)
            client = self._clients[route] = Client(
                verify=route.verify,
                cert=route.cert,
                proxy=(lambda origin: select_proxy(origin, proxies)) if proxies else None,
                trust_env=route.trust_env,
                max_redirects=route.max_redirects,
                keep_cookies=True,
                forward_headers=True,
                **self._options,
            )
        return copy(client) if self._shared else client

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
