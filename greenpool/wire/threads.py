"""Using and closing a gevent socket on another native thread than the one that last used it.

A gevent socket waits through two watchers, which belong to one thread's event loop. That loop may
be running, at rest or destroyed, and only its own thread may touch it. Nothing here yields.
"""

import _socket
from typing import Any

import gevent.hub
from gevent import get_hub
from gevent.exceptions import ConcurrentObjectUseError

from greenpool.hubs import has_ended, post
from greenpool.threads import is_libuv
from greenpool.wire.private.gevent import SOCKETS

#: Attributes of a hub: the watchers that other threads have left for it to close, and a mark
#: that it has been asked to close them. A loop that is ending holds such watchers itself.
_LEFT_BEHIND = "greenpool_watchers_left_behind"
_ASKED = "greenpool_asked_to_close_watchers"


def move_here(sock: Any) -> None:
    """Make ``sock`` wait on the current thread's hub. Nobody may be waiting on it.

    It may be plain, TLS, or urllib3's TLS inside TLS. A closed one is left as it is.
    """
    SOCKETS.require()
    sock = outermost(sock)
    hub = get_hub()
    if sock.hub is hub or (descriptor := sock.fileno()) < 0:
        return
    if _is_awaited(sock):
        raise ConcurrentObjectUseError("a greenlet of another thread is using this connection")
    _close_left_behind(hub)
    watchers = hub.loop.io(descriptor, 1), hub.loop.io(descriptor, 2)
    _leave_watchers(sock)
    sock.hub = hub
    sock._read_event, sock._write_event = watchers


def hang_up(sock: Any) -> None:
    """Close ``sock`` from any thread, even if a file made from it is still open."""
    sock = outermost(sock)
    shut_down(sock)
    if not is_current(sock.hub) and sock.fileno() >= 0:
        # An event loop aborts the process if a descriptor is closed while it is watching it.
        if _is_awaited(sock) and post(sock.hub, hang_up, sock):
            return
        _leave_watchers(sock)
        sock.hub = _NoHub
        sock._sock.close()
    sock.close()
    sock._real_close()


def shut_down(sock: Any) -> None:
    """End the connection from any thread, and wake whoever waits on it. The descriptor stays."""
    try:
        sock._sock.shutdown(_socket.SHUT_RDWR)
    except OSError:
        pass


def outermost(sock: Any) -> Any:
    """Return the gevent socket itself, which for TLS inside TLS is the one to the proxy."""
    return sock if hasattr(sock, "hub") else sock.socket


def is_current(hub: Any) -> bool:
    """Say whether ``hub`` is this thread's, without giving a hub to a thread that has none."""
    return hub is gevent.hub._get_hub()  # type: ignore[attr-defined]


def leave_behind(hub: Any, watchers: list[Any]) -> None:
    """Be rid of stopped watchers that belong to another thread's ``hub``.

    libev has forgotten them already. libuv keeps them until its own thread closes them.
    """
    if is_libuv(hub.loop):
        vars(hub).setdefault(_LEFT_BEHIND, []).extend(watchers)
        # One request at a time is enough, and more would pile up in a hub that is at rest.
        if vars(hub).setdefault(_ASKED, watchers) is watchers:
            post(hub, _close_as_asked, hub)


def discard(loop: Any, watcher: Any) -> None:
    """Close ``watcher``, if there is one. Its loop is this thread's, or will never run again."""
    if watcher is None:
        return
    is_own = loop is getattr(gevent.hub._get_hub(), "loop", None)  # type: ignore[attr-defined]
    if is_libuv(loop) and not is_own:
        # Its thread may be destroying the loop just now, without the GIL. That closes the watcher,
        # whose memory must last until then.
        vars(loop).setdefault(_LEFT_BEHIND, []).append(watcher)
        watcher.callback = None
    elif loop.ptr:
        watcher.stop()
        watcher.close()
    else:  # the loop was destroyed, and stopping one of its watchers can abort the process
        watcher.callback = None


def _is_awaited(sock: Any) -> bool:
    watchers = (sock._read_event, sock._write_event)
    return any(watcher.callback is not None for watcher in watchers) and not has_ended(sock.hub)


def _leave_watchers(sock: Any) -> None:
    leave_behind(sock.hub, [sock._read_event, sock._write_event])
    sock._read_event = sock._write_event = None


def _close_as_asked(hub: Any) -> None:
    del vars(hub)[_ASKED]
    _close_left_behind(hub)


def _close_left_behind(hub: Any) -> None:
    left = vars(hub).get(_LEFT_BEHIND)
    while left:
        left.pop().close()


class _NoHub:
    """The hub of a socket that is being closed from elsewhere, and has no waits to cancel."""

    cancel_wait = cancel_waits_close_and_then = staticmethod(lambda *args: None)
