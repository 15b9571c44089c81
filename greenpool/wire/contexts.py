"""Sharing TLS contexts: one for each setting, and yet an ALPN list for each connection."""

import os
import ssl
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BytesIO
from typing import Any
from weakref import WeakSet

from greenpool.forking import on_fork
from greenpool.locking import native_lock

_ALPN_EXTENSION = b"\x00\x10"


class _Cached:
    """One setting's context, after the versions of the files that it was built from."""

    entry: tuple[object, ssl.SSLContext] | None = None


#: The contexts that were built here. Any other belongs to a caller.
_ours: WeakSet[ssl.SSLContext] = WeakSet()
_cache: Callable[[Hashable], _Cached] = lru_cache(maxsize=128)(lambda key: _Cached())


def cached_context(
    key: Hashable, paths: Sequence[Any], build: Callable[[], ssl.SSLContext]
) -> ssl.SSLContext:
    """Return what ``build`` gave for ``key`` and ``paths``, unless one of the files has changed.

    Loading the system's certificates holds the event loop for about 30 ms. ``paths`` may hold
    ``None``.
    """
    cached, versions = _cache((key, *paths)), file_versions(*paths)
    entry = cached.entry
    if entry is None or entry[0] != versions:
        cached.entry = entry = (versions, build())
        _ours.add(entry[1])
    return entry[1]


def file_versions(*paths: Any) -> tuple[object, ...]:
    """Return something that changes whenever one of the files does."""
    found: list[object] = []
    for path in filter(None, paths):
        try:
            status = os.stat(path)
            found.append((status.st_ino, status.st_size, status.st_mtime_ns))
        except OSError:  # loading it will say so
            found.append(None)
    return tuple(found)


class _Lock:
    """A lock between native threads, which a forked child does not inherit in a held state."""

    def __init__(self) -> None:
        self.renew()
        on_fork(self, _Lock.renew)

    def renew(self) -> None:
        self.native = native_lock()


_lock = _Lock()


@contextmanager
def offering(context: ssl.SSLContext, protocols: Sequence[str] | None) -> Iterator[None]:
    """Have the TLS connection that is made in the block offer ``protocols``. Do not yield in it.

    Python can set the list only on the context, from which each new connection copies it. A
    caller's context gets its own list back afterwards, and with ``None`` that list is offered.
    """
    with _lock.native:
        if context in _ours:
            context.set_alpn_protocols(protocols or ())
            yield
        elif protocols is None or (own := _protocols_of(context)) == list(protocols):
            yield
        else:
            context.set_alpn_protocols(protocols)
            try:
                yield
            finally:
                context.set_alpn_protocols(own)


def _protocols_of(context: ssl.SSLContext) -> list[str]:
    """A context shows its ALPN list only in the hello that it sends (RFC 8446, section 4.1.2)."""
    sent = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="localhost").do_handshake()
    hello = BytesIO(sent.read()[43:])  # after the record's head, the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers and the compression methods
        _counted(hello, width)
    extensions = BytesIO(_counted(hello, 2))
    while extensions.read(2) not in (_ALPN_EXTENSION, b""):
        _counted(extensions, 2)
    names = BytesIO(_counted(extensions, 2)[2:])
    return list(iter(lambda: _counted(names, 1).decode(), ""))


def _counted(source: BytesIO, width: int) -> bytes:
    """Read a length of ``width`` bytes, and then that many bytes."""
    return source.read(int.from_bytes(source.read(width)))
