"""A cancel request for libpq before version 17, whose own blocks with no time limit.

Behind PgBouncer, such a request is the only way to stop a statement.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gevent.socket import socket

from greenpool.wire import tcp

_CANCEL_REQUEST = 80877102


class _Address(ctypes.Structure):
    _fields_ = (("storage", ctypes.c_int64 * 16), ("length", ctypes.c_uint))


class _Key(ctypes.Structure):
    """How a ``PGcancel`` begins in all of those versions. No function gives the secret out."""

    _fields_ = (("address", _Address), ("process", ctypes.c_int32), ("secret", ctypes.c_int32))


def cancel_request(path: str, pgconn: int, process: int, peer: Any) -> Callable[[], None] | None:
    """Return what sends the request to ``peer``, or ``None`` if the key cannot be had.

    ``path`` is libpq, or a library that is linked to it. Never yields.
    """
    library = _load(path)
    if library is None or not (key := library.PQgetCancel(ctypes.c_void_p(pgconn))):
        return None
    found, secret = key.contents.process, key.contents.secret
    library.PQfreeCancel(key)
    if found != process:
        return None
    return partial(_send, peer, struct.pack("!iiii", 16, _CANCEL_REQUEST, process, secret))


@cache
def _load(path: str) -> Any:
    try:
        library = ctypes.CDLL(path)
        library.PQgetCancel.restype = ctypes.POINTER(_Key)
    except OSError, AttributeError:
        return None
    return library


def _send(peer: Any, request: bytes) -> None:
    """Yields until the server has taken it, which it shows by hanging up."""
    if isinstance(peer, tuple):
        sock = tcp.connect(peer[0], peer[1], socket)
    else:
        sock = tcp.connect_unix(peer, socket)
    with sock:
        sock.sendall(request)
        sock.recv(1)
