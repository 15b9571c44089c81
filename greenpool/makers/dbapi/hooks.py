"""Changing how a driver connects, but only while it does so for a pool.

A driver opens its own socket, before the pool has any object to work on. Hooks are therefore set
on the driver itself, and stand aside for every caller that is not a pool.
"""

import ctypes
import gc
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from greenpool.wire.dns import resolve

#: The driver connections that have been opened in this greenlet's ``connecting`` block.
_opened: ContextVar[WeakSet[Any] | None] = ContextVar("opened", default=None)

#: The SQL that has been run on each driver connection that a pool is still setting up. A server
#: cannot list all that a session has been given, and this says what else to ask it about.
set_up_sql: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()


def is_connecting() -> bool:
    return _opened.get() is not None


@contextmanager
def connecting() -> Iterator[WeakSet[Any]]:
    """Turn the hooks on, for this greenlet.

    It gives the connections opened meanwhile. At the end, those left in it are no longer recorded.
    """
    opened: WeakSet[Any] = WeakSet()
    before = _opened.set(opened)
    try:
        yield opened
    finally:
        _opened.reset(before)
        for raw in opened:
            set_up_sql.pop(raw, None)


def start_recording(raw: Any) -> None:
    if (opened := _opened.get()) is not None:
        opened.add(raw)
        set_up_sql.setdefault(raw, [])


def hook(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have a pool's calls of ``owner.name(...)`` go to ``replacement(original, ...)``."""
    original = getattr(owner, name)

    @wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if is_connecting():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, choose)


def wrap_method(kind: type, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a method with ``make(original)``, even in a class that is written in C."""
    original = getattr(kind, name)
    (namespace,) = gc.get_referents(vars(kind))
    namespace[name] = wraps(original)(make(original))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def recording(execute: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a cursor's method, so that it adds to ``set_up_sql``."""
    form = "{}()" if execute.__name__ == "callproc" else "{}"

    def record(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        if set_up_sql and (statements := set_up_sql.get(cursor.connection)) is not None:
            given = [each for each in (*args, *kwargs.values()) if each is not None]
            statements += [form.format(_text(each, cursor)) for each in given]
        return execute(cursor, *args, **kwargs)

    return record


def _text(argument: Any, cursor: Any) -> str:
    """Give SQL as the server will see it, and of parameters at least the words."""
    if hasattr(argument, "as_string"):
        return str(argument.as_string(cursor))
    return argument.decode(errors="replace") if isinstance(argument, bytes) else str(argument)


class SocketModule:
    """Stands in for ``socket`` in a driver's module, with some names replaced for a pool."""

    def __init__(self, **replacements: Any) -> None:
        self._replacements = replacements

    def __getattr__(self, name: str) -> Any:
        if is_connecting() and name in self._replacements:
            return self._replacements[name]
        return getattr(socket, name)


def addresses_of(host: str) -> list[str]:
    """Look a name up without blocking the hub. May yield."""
    return [address[0] for _, address in resolve(host, 0)]
