"""Noticing that a program has replaced code that the drop-in would skip."""

from __future__ import annotations

import http.client
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import urllib3

_HOMES = frozenset(
    {
        "gevent.ssl",
        "http.client",
        "socket",
        "ssl",
        "urllib3.connection",
        "urllib3.response",
        "urllib3.util.connection",
        "urllib3.util.ssl_",
    }
)

_steps = attrgetter("request", "putrequest", "putheader", "endheaders", "send", "getresponse")
_reading = attrgetter("__init__", "read")


def is_original(function: Any) -> bool:
    """Say whether a function is its library's own. A wrapper can copy anything but its globals."""
    return type(function) is FunctionType and function.__globals__.get("__name__") in _HOMES


class Hooks:
    """Watches the methods that the short cut would skip. Tracers and botocore replace them."""

    def __init__(self, stock: type) -> None:
        self._stock = stock
        self._root = stock.__mro__[-2]  # http.client's
        self._seen: tuple[object, ...] = (None,)
        self._absent = False

    def are_absent(self, connection: Any) -> bool:
        reply = http.client.HTTPResponse
        if connection.response_class is not reply:
            return False
        methods = (
            *_steps(self._stock),
            *_steps(self._root),
            *_reading(reply),
            *_reading(urllib3.HTTPResponse),
        )
        if not all(map(is_, methods, self._seen)):  # a proxy would pass for equal
            self._absent = all(map(is_original, methods))
            self._seen = methods
        return self._absent and not connection.debuglevel and connection._http_vsn == 11
