"""Name lookups, shared between everyone who wants the same name at the same time."""

from __future__ import annotations

import _socket
import copy
from typing import Any

import gevent
from gevent import socket

from greenpool.forking import on_fork

Address = tuple[int, tuple[Any, ...]]  # a family, and what ``connect`` takes


class _Lookups:
    """The lookups in flight. A stuck one ties up one of a hub's ten resolver threads, not all."""

    def __init__(self) -> None:
        self._running: dict[tuple[object, str], gevent.Greenlet[..., Any]] = {}
        on_fork(self, lambda self: self._running.clear())  # their threads are gone

    def join(self, host: str) -> list[Any]:
        key = (gevent.get_hub(), host)
        if key not in self._running:
            self._running[key] = gevent.spawn(self._look_up, key)
        answer = self._running[key].get()
        if isinstance(answer, BaseException):
            raise copy.copy(answer)  # each caller adds a traceback to its own
        return list(answer)

    def _look_up(self, key: tuple[object, str]) -> Any:
        try:
            return socket.getaddrinfo(key[1], None, 0, _socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            return error.with_traceback(None)
        finally:
            self._running.pop(key, None)


_lookups = _Lookups()


def resolve(host: str, port: int) -> list[Address]:
    """Return the addresses of ``host`` as they are now. Yields, unless it is an IP address."""
    try:
        found = _socket.getaddrinfo(host, None, 0, _socket.SOCK_STREAM, 0, _socket.AI_NUMERICHOST)
    except _socket.gaierror:
        found = _lookups.join(host)
    return [(entry[0], (entry[4][0], port, *entry[4][2:])) for entry in found]
