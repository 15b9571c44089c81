"""Skipping a library's code, and noticing when a program has replaced what would be skipped."""

import _socket
import http.client
from collections.abc import Callable
from functools import update_wrapper
from inspect import signature
from operator import attrgetter, is_
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import urllib3

_HOMES = frozenset(
    {
        "botocore.awsrequest",
        "gevent._socketcommon",
        "gevent.ssl",
        "genericpath",
        "http.client",
        "http.cookiejar",
        "ntpath",
        "posixpath",
        "requests.adapters",
        "requests.cookies",
        "requests.models",
        "requests.sessions",
        "requests.structures",
        "requests.utils",
        "socket",
        "ssl",
        "urllib.parse",
        "urllib.request",
        "urllib3.connection",
        "urllib3.connectionpool",
        "urllib3.response",
        "urllib3.util.connection",
        "urllib3.util.ssl_",
        "urllib3.util.url",
    }
)


def is_original(function: Any) -> bool:
    """Say whether a function is its library's own. A wrapper can copy anything but its globals."""
    if type(function) is FunctionType:
        return function.__globals__.get("__name__") in _HOMES
    return function is _socket.socket.connect


def with_globals(function: FunctionType, **names: object) -> FunctionType:
    """Return a copy of a library's function that finds ``names`` in place of its module's own."""
    return FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__
    )


#: The functions that short cuts have replaced, by name.
stock: Any = SimpleNamespace()


class Shortcut(NamedTuple):
    """``function`` takes the place of ``owner.name``, and leaves to it whatever is unusual."""

    owner: object
    name: str
    function: Callable[..., Any]

    def wrap(self, found: Callable[..., Any]) -> Callable[..., Any]:
        """Return what should take the place of ``found``: itself, unless it is the one we know."""
        ours = list(signature(self.function).parameters)
        if not is_original(found) or list(signature(found).parameters) != ours:
            return found
        setattr(stock, self.name, found)
        return update_wrapper(self.function, found)


class Watch:
    """Watches some functions, each named by a dotted path that starts at one of ``roots``."""

    def __init__(self, *paths: str, **roots: object) -> None:
        self._look = attrgetter(*paths, paths[0])  # which gives a tuple, even for one path
        self._paths = paths
        self._roots = SimpleNamespace(**roots)
        self._seen: tuple[object, ...] = (None,)
        self._untouched = False

    def untouched(self) -> bool:
        """Say whether each of them is its library's own just now."""
        try:
            functions = self._look(self._roots)
        except AttributeError:  # something on the way has been replaced
            return False
        # By identity, since a proxy would pass for equal.
        if not all(map(is_, functions, self._seen, strict=False)):
            self._untouched = all(
                is_original(function) and function.__name__ in path.split(".")
                for path, function in zip(self._paths, functions, strict=False)
            )
            self._seen = functions
        return self._untouched


def watch_exchanges(kind: type) -> Watch:
    """Watch the methods that send a request and read its reply. Tracers replace them."""
    steps = ("request", "putrequest", "putheader", "endheaders", "send", "getresponse")
    # botocore's class has a request and a send of its own, which call urllib3's.
    classes = {"kind": kind, "base": http.client.HTTPConnection}
    paths = [f"{name}.{step}" for name in classes for step in steps]
    if kind.__module__ != urllib3.connection.__name__:
        classes["middle"] = kind.__bases__[-1]
        paths += ["middle.request", "middle.send"]
    return Watch(
        *paths,
        *("reply.__init__", "reply.read", "response.__init__", "response.read", "response.stream"),
        **classes,
        reply=http.client.HTTPResponse,
        response=urllib3.HTTPResponse,
    )


#: What a pool does with its queue. Programs replace these to see, or to close, each connection.
queueing = Watch("pool._get_conn", "pool._put_conn", pool=urllib3.HTTPConnectionPool)

#: The steps of opening a socket. Programs replace them to steer calls, or to vet addresses.
dialing = Watch(
    "module.connection.socket.getaddrinfo",
    "module.connection.socket.socket.connect",
    "module.connection.create_connection",
    "module.connection.allowed_gai_family",
    "module.connection._set_socket_options",
    "module.HTTPConnection.connect",
    "module.HTTPConnection._new_conn",
    "module.HTTPSConnection._new_conn",
    module=urllib3.connection,
)
