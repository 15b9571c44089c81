"""What may leave the origin that it was meant for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from greenpool.http.headers import Lines
from greenpool.wire.messages import token
from greenpool.wire.origins import Origin

#: Further headers that may go to any origin, or ``True`` for requests' rules.
Forwarded = Iterable[str] | Literal[True]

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

    def confined(self, lines: Lines, original: Lines) -> Lines:
        """Return a foreign request's headers, without the secrets that middleware put there."""
        kept = {name: line for name, line in original.items() if name in lines}
        kept.update((n, line) for n, line in lines.items() if n in _TRACING or self._allows(n))
        return kept

    def _allows(self, name: str) -> bool:
        if name in self._names or name.startswith(_HARMLESS_PREFIXES):
            return True
        return self.is_open and name not in _NEVER_FORWARDED
