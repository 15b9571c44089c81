"""Where a maker's connections go: to a name's addresses, to ``endpoints=``, or to a Unix socket."""

import ipaddress
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

from gevent import Timeout
from gevent.socket import socket

from greenpool.balancing.membership import Answer, Target
from greenpool.balancing.routing import Source, current_route
from greenpool.core.redact import redact
from greenpool.wire import dns, tcp

#: ``"host:port"``, ``"[::1]:port"``, ``(host, port)``, or a host alone for the origin's port.
type Endpoint = str | tuple[str, int | str]
#: A list, or a function that gives one for an origin. ``None`` leaves it to DNS.
type EndpointsOption = Iterable[Endpoint] | Callable[[str], Iterable[Endpoint] | None] | None

#: Seconds after which each is asked again, while the origin is in use.
DNS_INTERVAL = 4.5
FUNCTION_INTERVAL = 0.5

_match_endpoint = re.compile(r"(?:\[(.*:.*)\]|([^:]+))(?::([0-9]{1,5}))?").fullmatch
_is_name = re.compile(r"(?![0-9.]+$)[\w-]{1,63}(?:\.[\w-]{1,63})*\.?").fullmatch


class Endpoints:
    """A maker's ``endpoints`` and ``unix_socket`` settings, which it checks at once."""

    def __init__(
        self, endpoints: EndpointsOption = None, unix_socket: str | os.PathLike[str] | None = None
    ) -> None:
        if unix_socket is not None:
            if endpoints is not None:
                raise ValueError("give endpoints or unix_socket, not both")
            if not isinstance(unix_socket, str | os.PathLike):
                raise TypeError(f"unix_socket must be a path, not {unix_socket!r}")
            if not (unix_socket := os.fspath(unix_socket)):
                raise ValueError("unix_socket is an empty path")
        self._unix_socket = unix_socket
        self._given = endpoints if endpoints is None or callable(endpoints) else _listed(endpoints)

    def connect[SocketT: socket](
        self, origin: str, host: str, port: int, kind: type[SocketT]
    ) -> SocketT:
        """Connect to an endpoint of ``origin``. Yields, with no time limit."""
        if self._unix_socket is not None:
            return tcp.connect_unix(self._unix_socket, kind)
        given, host = self._given, host.strip("[]")
        if isinstance(given, _OnlyFor):
            given = given(origin)
        if given is None and not _is_name(host):
            return tcp.connect(host, port, kind)
        interval = DNS_INTERVAL if given is None else FUNCTION_INTERVAL if callable(given) else inf
        source = Source(origin, partial(_find, given, origin, host, port), interval, given is None)
        route = current_route.get()
        if route is None or (targets := route.routing.targets(route, source)) is None:
            return tcp.connect_first(source.find().targets, kind)[0]
        try:
            with Timeout(route.limit, TimeoutError, ref=False):
                sock, route.reached = tcp.connect_first(targets, kind)
        except OSError:
            route.reached = len(targets) - 1
            raise
        return sock


@dataclass(frozen=True)
class _OnlyFor:
    origin: str
    endpoints: list[Endpoint]

    def __call__(self, origin: str) -> list[Endpoint] | None:
        return self.endpoints if origin == self.origin else None


def only_for(origin: str, endpoints: EndpointsOption) -> EndpointsOption:
    """Check a list, and keep it to one origin. A function decides that for itself."""
    if endpoints is None or callable(endpoints):
        return endpoints
    return _OnlyFor(origin, _listed(endpoints))


def _find(given: EndpointsOption, origin: str, host: str, port: int) -> Answer:
    """Yields."""
    listed = given(origin) if callable(given) else given
    if listed is not None:
        targets = [_parse(endpoint, port) for endpoint in _listed(listed)]
    elif not (targets := [_target(address) for _, address in dns.resolve(host, port)]):
        raise OSError("the name has no address")
    return Answer(tuple(dict.fromkeys(targets)), from_dns=listed is None)


def _target(address: tuple[Any, ...]) -> Target:
    host, port, *rest = address
    return f"{host}%{rest[1]}" if rest and rest[1] else host, port  # link-local IPv6 has a scope


def _listed(endpoints: Iterable[Endpoint]) -> list[Endpoint]:
    if isinstance(endpoints, str | bytes | Mapping) or not isinstance(endpoints, Iterable):
        kind = type(endpoints).__name__
        raise TypeError(f"endpoints must be a list such as ['10.0.0.4:8443'], not a {kind}")
    if not (listed := list(endpoints)):
        raise ValueError("the list of endpoints is empty")
    for endpoint in listed:
        _parse(endpoint, 1)
    return listed


def _parse(endpoint: Endpoint, default_port: int) -> Target:
    """Return an endpoint's host, in its one spelling, and its port."""
    host: object = None
    port: object = default_port
    if isinstance(endpoint, str):
        if match := _match_endpoint(endpoint.strip()):
            host, port = match[1] or match[2], int(match[3] or default_port)
        else:
            host = endpoint.strip()  # perhaps an IPv6 address with no brackets
    elif isinstance(endpoint, tuple | list) and len(endpoint) == 2:
        host, port = endpoint
        if isinstance(port, str) and port.strip().isdecimal():  # as it comes from the environment
            port = int(port)
    if isinstance(host, str) and type(port) is int and 0 < port < 65536:
        if _is_name(host):
            return host.lower(), port
        try:
            return str(ipaddress.ip_address(host.strip("[]"))), port
        except ValueError:
            pass
    shown = redact(endpoint) if isinstance(endpoint, str) else endpoint
    raise ValueError(f"the endpoint {shown!r} is not a host and port, such as '10.0.0.4:8443'")
