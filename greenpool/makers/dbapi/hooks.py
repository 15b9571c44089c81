"""Changing how a driver connects, but only while it does so for a pool.

A driver opens its own socket, before the pool has any object to work on. Hooks are therefore set
on the driver itself, and stand aside for every caller that is not a pool.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from greenpool.wire.dns import resolve

_connecting = ContextVar("connecting", default=False)  # each greenlet has its own
is_connecting = _connecting.get


@contextmanager
def connecting() -> Iterator[None]:
    """Turn the hooks on, for this greenlet."""
    before = _connecting.set(True)
    try:
        yield
    finally:
        _connecting.reset(before)


def hook(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have a pool's calls of ``owner.name(...)`` go to ``replacement(original, ...)``."""
    original = getattr(owner, name)

    @wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if is_connecting():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, choose)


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
