"""Sockets that cooperate in any patch order, and that any thread can finish reading."""

from __future__ import annotations

import _socket
import math
from typing import Any

import gevent.socket
import gevent.ssl
from gevent import get_hub
from gevent.monkey import get_original

from greenpool.wire import tcp
from greenpool.wire.channel import Channel

#: The two meanings of ``socket.socket``. Any other is a mock, or a detour such as SOCKS.
REAL_SOCKETS = (gevent.socket.socket, get_original("socket", "socket"))
_TLS_SOCKETS = (gevent.ssl.SSLSocket, get_original("ssl", "SSLSocket"))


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


def take_over(sock: Any, read_timeout: float, options: Any) -> Any:
    """Return a :class:`Socket` in place of ``sock``, unless that is something exotic."""
    if not isinstance(sock, REAL_SOCKETS) or isinstance(sock, _TLS_SOCKETS):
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
