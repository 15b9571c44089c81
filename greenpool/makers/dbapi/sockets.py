"""Working on a socket whose descriptor belongs to a driver. Nothing here yields."""

import _socket
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def socket_at(descriptor: int) -> Iterator[_socket.socket]:
    """Give a socket object for a descriptor that stays the driver's."""
    sock = _socket.socket(fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()


def duplicate(descriptor: int, *, take_over: bool) -> _socket.socket | None:
    """Return a second socket for the same connection, if the process has a descriptor to spare.

    With ``take_over``, the first is cut off, so that the driver cannot say goodbye through it.
    """
    sock = None
    with suppress(OSError):
        sock = _socket.socket(fileno=_socket.dup(descriptor))
        if take_over:
            dead = _socket.socket()
            try:
                os.dup2(dead.fileno(), descriptor, inheritable=False)
            finally:
                dead.close()
    return sock


def resends(descriptor: int) -> int:
    """Return how often the oldest unacknowledged packet has been resent, where Linux says.

    A peer that is alive but not reading, as during a ``COPY`` behind a lock, causes no resends.
    """
    if sys.platform == "linux":
        with suppress(OSError), socket_at(descriptor) as sock:
            return sock.getsockopt(_socket.IPPROTO_TCP, _socket.TCP_INFO, 8)[2]
    return 0


@contextmanager
def keeping_option(sock: _socket.socket, name: str) -> Iterator[None]:
    """Undo whatever the block does to the TCP option ``name``, where there is such an option."""
    try:
        value = sock.getsockopt(_socket.IPPROTO_TCP, getattr(_socket, name))
    except AttributeError, OSError:
        yield
    else:
        yield
        sock.setsockopt(_socket.IPPROTO_TCP, getattr(_socket, name), value)
