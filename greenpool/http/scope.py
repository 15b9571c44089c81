"""What may leave the origin that it was meant for."""

from collections.abc import Iterable
from typing import Literal
from urllib.parse import unquote_plus

from greenpool.http.headers import Lines
from greenpool.http.request import Request
from greenpool.wire.messages import token
from greenpool.wire.origins import Origin

#: Further headers that may go to any origin, or ``True`` for requests' rules.
type Forwarded = Iterable[str] | Literal[True]

_HARMLESS = frozenset({"user-agent", "range", "cache-control", "transfer-encoding"})
_HARMLESS_PREFIXES = ("accept", "if-", "content-")
_NEVER_FORWARDED = frozenset({"authorization", "proxy-authorization", "cookie", "host"})
#: W3C trace context holds only identifiers, and is made to cross origins.
_TRACING = frozenset({"traceparent", "tracestate"})


def is_within(home: Origin, origin: Origin) -> bool:
    """Say whether ``origin`` is ``home``, or its upgrade to TLS on the default ports."""
    return home.key == origin.key or (
        home.host == origin.host
        and (home.scheme, home.port, origin.scheme, origin.port) == ("http", 80, "https", 443)
    )


def is_unseen_by_jar(start: Origin, end: Origin) -> bool:
    """A jar tells hosts apart but not ports, and does not know that a hop has left TLS."""
    if start.scheme != end.scheme:
        return end.scheme == "http"
    return start.host == end.host and start.port != end.port


class Scope:
    """One client's rule for which headers may go to a foreign origin."""

    __slots__ = ("_names", "is_open")

    def __init__(self, forwarded: Forwarded) -> None:
        #: As in requests, the client's own settings go to any origin that a call is aimed at.
        self.is_open = forwarded is True
        if isinstance(forwarded, (str, bytes)):
            raise TypeError("forward_headers must be a list of names, or True")
        names = () if forwarded is True else forwarded or ()
        self._names = _HARMLESS.union(token(name).lower() for name in names) if names else _HARMLESS

    def portable(self, lines: Lines) -> Lines:
        """Return the headers that may go to a foreign origin."""
        return {name: line for name, line in lines.items() if self._allows(name)}

    def confine(self, request: Request, original: Request) -> None:
        """Take from a foreign request any secret that middleware put in its headers or query."""
        lines = request._lines
        kept = {name: line for name, line in original._lines.items() if name in lines}
        kept.update((n, line) for n, line in lines.items() if n in _TRACING or self._allows(n))
        request._lines = kept
        if request.origin.host == original.origin.host and not self.is_open:
            request._target = _without_additions(request._target, original._target)

    def _allows(self, name: str) -> bool:
        if name in self._names or name.startswith(_HARMLESS_PREFIXES):
            return True
        return self.is_open and name not in _NEVER_FORWARDED


def _without_additions(target: str, original: str) -> str:
    """Return ``target`` with the original's parameters, less those that it has dropped."""
    path, _, query = target.partition("?")
    before = original.partition("?")[2]
    if query == before:
        return target
    names = {_name(pair) for pair in query.split("&")}
    query = "&".join(pair for pair in before.split("&") if _name(pair) in names)
    return f"{path}?{query}" if query else path


def _name(pair: str) -> str:
    return unquote_plus(pair.partition("=")[0])
