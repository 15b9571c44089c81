"""Opening sockets, and having the kernel notice when their peers are gone."""

from __future__ import annotations

import _socket
import errno
import math
import os
import select
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from gevent import select as cooperative
from gevent import sleep
from gevent.monkey import get_original
from gevent.socket import socket, wait_write

from greenpool.forking import on_fork, sever
from greenpool.wire.dns import resolve

SocketT = TypeVar("SocketT", bound=socket)

#: Milliseconds that an address gets before the next is tried beside it, as RFC 8305 advises.
STAGGER = 250

_POLLOUT = getattr(select, "POLLOUT", 4)
_IN_PROGRESS = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


def keep_from_children(sock: SocketT) -> SocketT:
    """Have any forked child cut off from ``sock``, whoever holds it at the time."""
    on_fork(sock, _sever)
    return sock


def _sever(sock: socket) -> None:
    sever(sock.fileno())


def connect(
    host: str,
    port: int,
    kind: type[SocketT],
    prepare: Callable[[SocketT], None] | None = None,
) -> SocketT:
    """Connect to the first address of ``host`` that answers. Yields, with no time limit.

    ``prepare`` may set options on each socket before it connects.
    """
    addresses = deque(resolve(host, port))
    racing: dict[int, SocketT] = {}
    failure: tuple[Any, ...] = ("the name has no address",)
    try:
        while addresses or racing:
            if addresses:
                family, address = addresses.popleft()
                try:
                    sock = _begin(kind, family, address, prepare)
                except OSError as error:
                    failure = error.args
                    continue
                racing[sock.fileno()] = sock
            for descriptor in _settled(list(racing), STAGGER if addresses else None):
                sock = racing.pop(descriptor)
                if not (code := sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)):
                    sock.setblocking(True)
                    return sock
                sock.close()
                failure = (code, os.strerror(code))
        raise OSError(*failure)
    finally:
        for loser in racing.values():
            loser.close()


def _settled(descriptors: list[int], milliseconds: int | None) -> list[int]:
    """Wait for some of these connects to succeed or fail, and return those. Yields."""
    if len(descriptors) == 1 and milliseconds is None:  # the usual case, at a fraction of the cost
        wait_write(descriptors[0])
        return descriptors
    poller = cooperative.poll()
    for descriptor in descriptors:
        poller.register(descriptor, _POLLOUT)
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]


def _begin(
    kind: type[SocketT], family: int, address: Any, prepare: Callable[[SocketT], None] | None
) -> SocketT:
    sock = keep_from_children(kind(family, _socket.SOCK_STREAM))
    try:
        sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        if prepare is not None:
            prepare(sock)
        sock.setblocking(False)
        if (code := sock.connect_ex(address)) not in _IN_PROGRESS:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def connect_unix(path: str, kind: type[SocketT]) -> SocketT:
    """Connect to a Unix socket. Yields, with no time limit."""
    sock = keep_from_children(kind(_socket.AF_UNIX, _socket.SOCK_STREAM))
    try:
        # A full backlog gives nothing to wait on, and gevent's own ``connect`` would spin.
        sock.setblocking(False)
        while (code := sock.connect_ex(path)) == errno.EAGAIN:
            sleep(0.01)
        if code:
            raise OSError(code, os.strerror(code))
        sock.setblocking(True)
    except BaseException:
        sock.close()
        raise
    return sock


def detect_dead_peer(sock: Any, read_timeout: float) -> None:
    """Turn on keepalive, which finds a dead idle peer, and bound unacknowledged data."""
    sock.setsockopt(_socket.SOL_SOCKET, _socket.SO_KEEPALIVE, 1)
    span = min(read_timeout, 60)
    idle = "TCP_KEEPIDLE" if hasattr(_socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # macOS
    _set_tcp_option(sock, idle, math.ceil(span / 4))
    _set_tcp_option(sock, "TCP_KEEPINTVL", math.ceil(span / 12))
    _set_tcp_option(sock, "TCP_KEEPCNT", 9)
    set_user_timeout(sock, read_timeout)


def set_user_timeout(sock: Any, seconds: float) -> None:
    """Bound how long sent data may go unacknowledged. Beyond 24 days, the system decides."""
    milliseconds = math.ceil(max(seconds, 1) * 1000) if seconds < 2_000_000 else 0
    _set_tcp_option(sock, "TCP_USER_TIMEOUT", milliseconds)


@contextmanager
def corked(sock: Any) -> Iterator[None]:
    """Have the kernel gather what is sent meanwhile into full packets, where it can."""
    _set_tcp_option(sock, "TCP_CORK", 1)
    try:
        yield
    finally:
        _set_tcp_option(sock, "TCP_CORK", 0)


def _set_tcp_option(sock: Any, name: str, value: int) -> None:
    try:
        sock.setsockopt(_socket.IPPROTO_TCP, getattr(_socket, name), value)
    except (AttributeError, OSError):  # not on this platform, not TCP, or dead already
        pass


def readable_probe(descriptor: int) -> Callable[[], object]:
    """Return a function that says, without yielding, whether there is input, an end or an error.

    gevent's own ``poll`` yields, and ``select`` fails on high descriptors.
    """
    if not hasattr(select, "poll"):  # Windows, where ``select`` has no such limit
        return lambda: get_original("select", "select")([descriptor], [], [], 0)[0]
    poller = get_original("select", "poll")()
    poller.register(descriptor, select.POLLIN)
    return partial(poller.poll, 0)


def local_address(sock: Any) -> str | None:
    address = sock.getsockname()
    if not isinstance(address, tuple):
        return None
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def hang_up(sock: socket) -> None:
    """Close ``sock`` now, even if a file made from it is still open."""
    try:
        sock.shutdown(_socket.SHUT_RDWR)
    except OSError:
        pass
    sock.close()
    sock._real_close()  # type: ignore[attr-defined]
