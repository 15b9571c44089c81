"""Sockets that cooperate in any patch order, and that any thread can finish reading."""

from __future__ import annotations

import _socket
import math
import socket
import threading
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import gevent.socket
import gevent.ssl
from gevent import get_hub, getcurrent
from gevent.monkey import get_original
from urllib3.util import connection

from greenpool.integrations.urllib3.hooks import is_original
from greenpool.wire import tcp
from greenpool.wire.channel import Channel

_BLOCKING = get_original("socket", "socket")
#: The two meanings of ``socket.socket``. Any other is a mock, or a detour such as SOCKS.
REAL_SOCKETS = (gevent.socket.socket, _BLOCKING)
TLS_SOCKETS = (gevent.ssl.SSLSocket, get_original("ssl", "SSLSocket"))


class _AnyThread:
    """A gevent socket waits on the hub that made it, but streamed responses change threads."""

    __slots__ = ()

    def _wait(self: Any, watcher: Any, timeout_exc: Any = None) -> None:
        if self.hub is get_hub() or watcher is None:
            gevent.socket.socket._wait(self, watcher, timeout_exc)  # type: ignore[attr-defined]
        elif watcher is self._read_event:
            gevent.socket.wait_read(self.fileno(), self.timeout)
        else:
            gevent.socket.wait_write(self.fileno(), self.timeout)


class Socket(_AnyThread, gevent.socket.socket):
    """A plain socket."""


class SSLSocket(_AnyThread, gevent.ssl.SSLSocket):
    """A TLS socket."""


def is_unpatched() -> bool:
    return socket.socket is _BLOCKING


def in_blocking_thread() -> bool:
    """Say whether this is an extra native thread of an unpatched process, outside any greenlet.

    gevent frees neither the descriptors nor the resolver of such a thread's hub when it ends.
    """
    return (
        is_unpatched()
        and getcurrent().parent is None
        and threading.current_thread() is not threading.main_thread()
    )


def cooperative(new_conn: Any) -> Callable[[], Any]:
    """Return urllib3's ``_new_conn``, made to look up and connect through gevent if it would not.

    It is the same code with another ``socket`` module, so its errors and options stay the same.
    A program that has replaced one of the steps is obeyed instead.
    """
    dial: Callable[[], Any] = new_conn
    if not is_unpatched() or in_blocking_thread() or "connect" in vars(_BLOCKING):
        return dial
    function, create = getattr(new_conn, "__func__", None), connection.create_connection
    if not all(map(is_original, (function, create, socket.getaddrinfo))):
        return dial
    module = SimpleNamespace(create_connection=_with_globals(create, socket=gevent.socket))
    return MethodType(_with_globals(function, connection=module), new_conn.__self__)


def _with_globals(function: Any, **names: object) -> FunctionType:
    return FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__
    )


def take_over(sock: Any, read_timeout: float, options: Any) -> Any:
    """Return a :class:`Socket` in place of ``sock``, unless that is something exotic."""
    if not isinstance(sock, REAL_SOCKETS) or isinstance(sock, TLS_SOCKETS):
        return sock
    timeout = sock.gettimeout()
    own = tcp.keep_from_children(Socket(sock.family, _socket.SOCK_STREAM, 0, sock.detach()))
    own.settimeout(timeout)
    tcp.detect_dead_peer(own, read_timeout)
    for option in options or ():  # the caller's have the last word
        try:
            own.setsockopt(*option)
        except OSError:  # it was set before the connect, and cannot be set after
            pass
    return own


class SocketChannel(Channel):
    """Follows its socket's timeout, which is where urllib3's users set one."""

    __slots__ = ("heard",)

    def __init__(self, sock: Any, timeout: float) -> None:
        super().__init__(sock, timeout)
        #: While this is a list, what arrives is copied to it.
        self.heard: list[bytes] | None = None

    def recv_nowait(self) -> bytes | None:
        data = Channel.recv_nowait(self)
        if data and self.heard is not None:
            self.heard.append(data)
        return data

    def _wait(self, event: Any, other: Any) -> bool:
        seconds = self.sock.timeout
        if seconds != self.timeout:
            self.set_timeout(math.inf if seconds is None else seconds)
        if self._hub is get_hub() or self.closed:
            return Channel._wait(self, event, other)
        self.sock._wait(event)
        return True
