"""Sockets that cooperate in any patch order, and that any thread can finish reading."""

import _socket
import errno
import math
import os
from collections.abc import Callable
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import gevent.socket
import gevent.ssl
from gevent import get_hub
from gevent.monkey import get_original
from urllib3.util import connection

from greenpool.integrations.urllib3.hooks import dialing, with_globals
from greenpool.threads import thread_of
from greenpool.wire import dns, tcp
from greenpool.wire.channel import Channel
from greenpool.wire.http1 import PEER_GONE

_BLOCKING = get_original("socket", "socket")
#: The two meanings of ``socket.socket``. Any other is a mock, or a detour such as SOCKS.
REAL_SOCKETS = (gevent.socket.socket, _BLOCKING)
TLS_SOCKETS = (gevent.ssl.SSLSocket, get_original("ssl", "SSLSocket"))
#: TLS encrypts all that it is offered before it returns.
_MOST_AT_ONCE = 2 * 1024 * 1024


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


class _NewSocket(Socket):
    """One that urllib3 is about to give the caller's options, and to connect to an IP address."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        _prepare(self)

    def connect(self: Any, address: Any) -> None:
        """Do as gevent does, without resolving the address again or a second timer. Yields."""
        if (code := self._sock.connect_ex(address)) in (errno.EINPROGRESS, errno.EWOULDBLOCK):
            self._wait(self._write_event)
            code = self._sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))


def open_socket(new_conn: Any) -> Any:
    """Do what a connection's ``_new_conn`` does, but return a :class:`Socket`. Yields.

    If a program has replaced one of the steps it is obeyed, and may get an exotic socket.
    """
    if dialing.untouched():
        return _cooperative(new_conn.__func__, connection.create_connection)(new_conn.__self__)
    theirs = new_conn()
    if not isinstance(theirs, REAL_SOCKETS) or isinstance(theirs, TLS_SOCKETS):
        return theirs
    timeout = theirs.gettimeout()
    sock = Socket(theirs.family, _socket.SOCK_STREAM, 0, theirs.detach())
    sock.settimeout(timeout)
    _prepare(sock)
    for option in new_conn.__self__.socket_options or ():  # the caller's have the last word
        try:
            sock.setsockopt(*option)
        except OSError:  # it was set before the connect, and cannot be set after
            pass
    return sock


def _prepare(sock: Any) -> None:
    tcp.keep_from_children(sock)
    # The socket's timeout bounds each wait. One in the kernel would cut a patient upload short.
    tcp.detect_dead_peer(sock._sock, math.inf)


@cache
def _cooperative(new_conn: FunctionType, create_connection: FunctionType) -> Callable[[Any], Any]:
    """Return urllib3's own code, errors and all, with greenpool's lookups and sockets in it."""
    ours = {**vars(_socket), "getaddrinfo": dns.getaddrinfo, "socket": _NewSocket}
    create = with_globals(create_connection, socket=SimpleNamespace(**ours))
    return with_globals(new_conn, connection=SimpleNamespace(create_connection=create))


class SocketChannel(Channel):
    """Follows its socket's timeout, which is where urllib3's users set one."""

    __slots__ = ("heard", "was_bypassed")

    def __init__(self, sock: Any) -> None:
        super().__init__(sock, math.inf)
        #: While this is a list, what arrives is copied to it.
        self.heard: list[bytes] | None = None
        #: Someone else has read from the socket, and may have left part of a TLS record behind.
        self.was_bypassed = False

    def move(self) -> None:
        # A thread that only reads another's response has a hub now, which must end with it.
        thread_of(get_hub())
        Channel.move(self)

    def share_turn(self) -> None:
        """Let other greenlets run, if this one has had the event loop for long. May yield."""
        self._turn.share()

    def recv_nowait(self) -> bytes | None:
        data = Channel.recv_nowait(self)
        if data and self.heard is not None:
            self.heard.append(data)
        return data

    def send_all(self, data: bytes | memoryview) -> None:
        """Send ``data``, without listening meanwhile. May yield."""
        try:
            while data:
                piece = data if len(data) <= _MOST_AT_ONCE else memoryview(data)[:_MOST_AT_ONCE]
                if (count := self.send_nowait(piece)) == len(data):
                    return
                if count:
                    data = memoryview(data)[count:]
                    self.share_turn()  # a fast reader never makes us wait
                else:
                    self._follow_timeout()
                    self.wait_to_send(or_read=False)
        except PEER_GONE as error:  # given this class, urllib3 goes on to read the server's reasons
            raise BrokenPipeError(errno.EPIPE, str(error)) from error

    def wait(self) -> None:
        if self.was_bypassed:
            self.was_bypassed = False
            return
        self._follow_timeout()
        Channel.wait(self)

    def _follow_timeout(self) -> None:
        seconds = math.inf if self.sock.timeout is None else self.sock.timeout
        if seconds != self.timeout:
            self.set_timeout(seconds)
