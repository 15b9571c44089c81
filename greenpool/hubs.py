"""Small tools for running things on a gevent hub without holding it, or the pool, up."""

import logging
import math
from collections.abc import Callable
from time import monotonic
from typing import Any
from weakref import ref

import gevent

from greenpool.inbox import inbox_of
from greenpool.threads import main_greenlet, native_ident, thread_of

#: Stands in for ``math.inf`` where an event loop needs a number: about three years.
FOREVER = 1e8


def for_timer(seconds: float) -> float:
    """Bring a delay within what every event loop takes. libuv's has nothing under 1 ms."""
    return 0.001 if seconds < 0.001 else FOREVER if seconds > FOREVER else seconds


def post(hub: Any, callback: Callable[..., object], *args: object) -> bool:
    """Run ``callback`` in ``hub`` when it next runs. False: its loop or its thread is gone.

    It is safe from finalizers, and from any thread once the hub's own has called ``thread_of``. A
    hub that is at rest holds ``callback`` for as long, so most are passed ``weakly``.
    """
    if has_ended(hub):
        return False
    try:
        if hub.thread_ident != native_ident() and (inbox := inbox_of(hub)):
            return inbox.put(callback, *args)
        hub.loop.run_callback_threadsafe(callback, *args)
    except Exception:  # it is being destroyed, which each kind of loop reports in its own way
        return False
    return True


def call_soon(hub: Any, callback: Callable[..., object], *args: object) -> None:
    """Do as ``post`` does, but more cheaply if ``hub`` is this thread's."""
    if hub is gevent.get_hub():
        hub.loop.run_callback(callback, *args)
    else:
        post(hub, callback, *args)


def spawn(function: Callable[..., object], *args: object) -> Any:
    """Start a background greenlet, which gets a moment to finish if its thread ends first."""
    greenlet = gevent.spawn_raw(function, *args)
    if thread := thread_of(greenlet.parent):
        thread.greenlets.add(greenlet)
    return greenlet


def has_ended(hub: Any) -> bool:
    """Say whether ``hub`` will never run again."""
    return bool(hub.loop is None or hub.dead or main_greenlet(hub).dead)


def log_soon(logger: logging.Logger, level: int, message: str, *args: object) -> None:
    """Log from bookkeeping or from the hub, where a handler must not be allowed to yield."""
    if logger.isEnabledFor(level):
        spawn(logger.log, level, message, *args)


def time_limit(seconds: float) -> gevent.Timeout:
    """Return a ``gevent.Timeout`` for a ``with`` block, that keeps no hub running."""
    return gevent.Timeout(for_timer(seconds), ref=False)


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    """Yield until ``condition`` holds or time is up. It polls, so any thread may fulfil it."""
    deadline = monotonic() + seconds
    pause = 0.001
    while not condition() and (left := deadline - monotonic()) > 0:
        gevent.sleep(for_timer(min(pause, left)))
        pause = min(pause * 2, 0.05)


class weakly:
    """A bound method that does not keep its object alive, and does nothing once that is gone.

    A ``weakref.WeakMethod`` would give the collector ten more objects to visit, several times
    over for each pool.
    """

    __slots__ = ("_function", "_owner")

    def __init__(self, method: Any) -> None:
        self._owner = ref(method.__self__)
        self._function = method.__func__

    def __call__(self, *args: object) -> None:
        if (owner := self._owner()) is not None:
            self._function(owner, *args)


class Alarm:
    """A one-shot timer that does not keep the hub running. Its callback is usually ``weakly``."""

    __slots__ = ("_call", "_hub", "_timer", "due")

    def __init__(self, hub: Any, callback: Callable[[], object]) -> None:
        self._hub = hub
        self._call = callback
        self._timer: Any = None
        self.due = math.inf

    def ring_within(self, seconds: float) -> None:
        """Set it, unless it is set to ring sooner."""
        due = monotonic() + seconds
        if due < self.due:
            self.cancel()
            self.due = due
            self._timer = self._hub.loop.timer(for_timer(seconds), ref=False)
            self._timer.start(self._ring, update=True)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.close()
            self._timer = None
            self.due = math.inf

    def _ring(self) -> None:
        self.cancel()
        self._call()
