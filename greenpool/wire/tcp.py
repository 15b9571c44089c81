"""Opening sockets, and having the kernel notice when their peers are gone."""

import _socket
import errno
import math
import os
import select
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from gevent import select as cooperative
from gevent import sleep
from gevent.monkey import get_original
from gevent.socket import socket, wait_write

from greenpool.forking import on_fork, sever
from greenpool.wire.dns import Address, resolve

#: Milliseconds that an address gets before the next is tried beside it, as RFC 8305 advises.
STAGGER = 250

_POLLOUT = getattr(select, "POLLOUT", 4)
_native_poll = get_original("select", "poll") if hasattr(select, "poll") else None
_IN_PROGRESS = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)


def keep_from_children[SocketT: socket](sock: SocketT) -> SocketT:
    """Have any forked child cut off from ``sock``, whoever holds it at the time."""
    on_fork(sock, _sever)
    return sock


def _sever(sock: socket) -> None:
    sever(sock.fileno())


def connect[SocketT: socket](
    host: str,
    port: int,
    kind: type[SocketT],
    prepare: Callable[[SocketT], None] | None = None,
) -> SocketT:
    """Connect to the first address of ``host`` that answers. Yields, with no time limit.

    ``prepare`` may set options on each socket before it connects.
    """
    return connect_first([(host, port)], kind, prepare)[0]


def connect_first[SocketT: socket](
    targets: Sequence[tuple[str, int]],
    kind: type[SocketT],
    prepare: Callable[[SocketT], None] | None = None,
) -> tuple[SocketT, int]:
    """Connect to the first host and port that answers, and say which. Yields, with no time limit.

    If none does, it raises the last one's error.
    """
    untried = deque(enumerate(targets))
    addresses: deque[Address] = deque()  # those that are left of the current target
    racing: dict[int, tuple[SocketT, int]] = {}
    failure: tuple[type[OSError], tuple[Any, ...]] = (OSError, ("the name has no address",))
    try:
        while untried or addresses or racing:
            try:
                if untried and not addresses:
                    index, target = untried.popleft()
                    addresses.extend(resolve(*target))
                if addresses:
                    sock = _begin(kind, *addresses.popleft(), prepare)
                    racing[sock.fileno()] = (sock, index)
            except OSError as error:
                failure = (type(error), error.args)  # the error itself would hold this frame
                continue
            patience = STAGGER if untried or addresses else None
            for descriptor in _settled(list(racing), patience) if racing else ():
                sock, winner = racing.pop(descriptor)
                if not (code := sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR)):
                    sock.setblocking(True)
                    return sock, winner
                sock.close()
                failure = (OSError, (code, os.strerror(code)))
        raise failure[0](*failure[1])
    finally:
        for loser, _ in racing.values():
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


def _begin[SocketT: socket](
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


def connect_unix[SocketT: socket](path: str, kind: type[SocketT]) -> SocketT:
    """Connect to a Unix socket. Yields, with no time limit."""
    sock = keep_from_children(kind(_socket.AF_UNIX, _socket.SOCK_STREAM))
    try:
        # A full backlog gives nothing to wait on, and gevent's own ``connect`` would spin.
        sock.setblocking(False)
        while (code := sock.connect_ex(path)) == errno.EAGAIN:
            sleep(0.01)
        if code:
            raise OSError(code, os.strerror(code), path)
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
    except AttributeError, OSError:  # not on this platform, not TCP, or dead already
        pass


def readable_probe(descriptor: int) -> Callable[[], object]:
    """Return a function that says, without yielding, whether there is input, an end or an error.

    gevent's own ``poll`` yields, and ``select`` fails on high descriptors.
    """
    if _native_poll is None:  # Windows, where ``select`` has no such limit
        return lambda: get_original("select", "select")([descriptor], [], [], 0)[0]
    poller = _native_poll()
    poller.register(descriptor, select.POLLIN)
    return partial(poller.poll, 0)


def local_address(sock: Any) -> str | None:
    address = sock.getsockname()
    return join_address(*address[:2]) if isinstance(address, tuple) else None


def peer_address(sock: Any) -> str | None:
    """Return the other end's host and port, or its path, or ``None`` if it has gone already."""
    try:
        address = getattr(sock, "socket", sock).getpeername()  # TLS within TLS wraps a socket
    except OSError:
        return None
    return join_address(*address[:2]) if isinstance(address, tuple) else os.fsdecode(address)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
