"""What happens in a child process, at the moment of a fork.

The child inherits every descriptor, greenlet and timer. Hooks run before any of those do, and
also in the short-lived child of a patched ``subprocess.run``, so they never yield or send.
"""

import _socket
import os
from collections.abc import Callable
from random import Random
from typing import Any
from weakref import WeakKeyDictionary

import gevent

#: Not the ``random`` module's own, which a program may have seeded. Each child seeds it anew.
own_random = Random()

_hooks: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_to_sever: set[int] = set()


def on_fork[T](owner: T, hook: Callable[[T], None]) -> None:
    """Call ``hook(owner)`` in every child forked while ``owner`` is alive."""
    _hooks[owner] = hook


def sever(descriptor: int | None) -> None:
    """From a hook: cut the child off from the socket behind ``descriptor``.

    The number is not closed, because its owner will close it later. It is pointed at a dead
    socket, so the child can neither take the parent's bytes nor say goodbye on its behalf.
    """
    if descriptor is not None and descriptor >= 0:
        _to_sever.add(descriptor)


def _in_child() -> None:
    own_random.seed()
    for owner, hook in list(_hooks.items()):
        hook(owner)
    if _to_sever:
        # Not a gevent socket: until gevent resets it, the event loop is still the parent's.
        dead, peer = _socket.socketpair()
        peer.close()
        while _to_sever:
            os.dup2(dead.fileno(), _to_sever.pop(), inheritable=False)
        dead.close()
    if _hooks:
        # An unpatched fork leaves the child sharing its parent's epoll or kqueue descriptor.
        loop = gevent.get_hub().loop
        loop.reinit()
        # The rest, which revives the resolver's threads, may wait. So it is left for the loop,
        # which the child of a subprocess never runs.
        loop.run_callback(gevent.reinit)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
