"""The few functions of libpq that psycopg2 does not offer, from the very copy that it uses."""

import ctypes
import weakref
from typing import Any

import psycopg2  # type: ignore[import-untyped]

# A name is also sought in the libraries that this one depends on.
_library = ctypes.CDLL(psycopg2._psycopg.__file__)


def _function(name: str, result: Any, *more: Any) -> Any:
    """Return the function, or ``None`` if this libpq is too old or was linked in statically."""
    function = getattr(_library, name, None)
    if function is not None:
        function.restype, function.argtypes = result, [ctypes.c_void_p, *more]
    return function


_set_nonblocking = _function("PQsetnonblocking", ctypes.c_int, ctypes.c_int)
_create = _function("PQcancelCreate", ctypes.c_void_p)
_start = _function("PQcancelStart", ctypes.c_int)
_poll = _function("PQcancelPoll", ctypes.c_int)
_socket = _function("PQcancelSocket", ctypes.c_int)
_reset = _function("PQcancelReset", None)
_finish = _function("PQcancelFinish", None)


class _CancelConnection:
    """psycopg2's own ``cancel()`` blocks, with no time limit, and needs the connection open."""

    def __init__(self, raw: Any) -> None:
        self._pointer = _create(raw.pgconn_ptr)
        weakref.finalize(self, _finish, self._pointer).atexit = False

    @property
    def socket(self) -> int:
        return int(_socket(self._pointer))

    def start(self) -> None:
        if not _start(self._pointer):
            raise ConnectionError("the cancel request could not be started")

    def poll(self) -> int:
        return int(_poll(self._pointer))

    def reset(self) -> None:
        _reset(self._pointer)


def cancel_connection(raw: Any) -> _CancelConnection | None:
    return None if _create is None else _CancelConnection(raw)


def set_blocking(raw: Any, blocking: bool) -> None:
    """Say whether libpq waits until all of its output has been sent."""
    if _set_nonblocking is not None and not raw.closed:
        _set_nonblocking(raw.pgconn_ptr, not blocking)
