"""Small tools for running things on a gevent hub without holding it, or the pool, up."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic
from typing import Any
from weakref import WeakMethod

import gevent
from gevent.monkey import get_original

#: A lock between native threads, patched or not. Nothing yields while it holds one. It is
#: reentrant because a finalizer or signal handler can run anywhere.
native_lock: Callable[[], AbstractContextManager[bool]] = get_original("_thread", "RLock")

#: Stands in for ``math.inf`` where an event loop needs a number: about three years.
FOREVER = 1e8


def post(hub: Any, callback: Callable[..., object], *args: object) -> None:
    """Run ``callback`` in ``hub`` when it next runs. Safe from any thread and from finalizers."""
    try:
        hub.loop.run_callback_threadsafe(callback, *args)
    except (AttributeError, ValueError):  # the hub was destroyed
        pass


def has_ended(hub: Any) -> bool:
    """Say whether ``hub`` will never run again. Its parent is its thread's main greenlet."""
    return bool(hub.loop is None or hub.dead or hub.parent.dead)


def log_soon(logger: logging.Logger, level: int, message: str, *args: object) -> None:
    """Log from bookkeeping or from the hub, where a handler must not be allowed to yield."""
    if logger.isEnabledFor(level):
        gevent.spawn_raw(logger.log, level, message, *args)


def time_limit(seconds: float) -> gevent.Timeout:
    """Return a ``gevent.Timeout`` for a ``with`` block, that keeps no hub running."""
    return gevent.Timeout(min(seconds, FOREVER), ref=False)


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    """Yield until ``condition`` holds or time is up. It polls, so any thread may fulfil it."""
    deadline = monotonic() + seconds
    pause = 0.001
    while not condition() and (left := deadline - monotonic()) > 0:
        gevent.sleep(min(pause, left))
        pause = min(pause * 2, 0.05)


def weakly(method: Callable[..., object]) -> Callable[..., None]:
    """Wrap a bound method so that it does not keep its object alive."""
    reference = WeakMethod(method)

    def call(*args: object) -> None:
        if (alive := reference()) is not None:
            alive(*args)

    return call


class Alarm:
    """A one-shot timer that keeps neither the hub running nor its callback's object alive."""

    def __init__(self, hub: Any, method: Callable[[], object]) -> None:
        self._hub = hub
        self._call = weakly(method)
        self._timer: Any = None
        self._due = math.inf

    def ring_within(self, seconds: float) -> None:
        """Set it, unless it is set to ring sooner."""
        due = monotonic() + seconds
        if due < self._due:
            self.cancel()
            self._due = due
            self._timer = self._hub.loop.timer(min(max(seconds, 0.001), FOREVER), ref=False)
            self._timer.start(self._ring, update=True)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.close()
            self._timer = None
            self._due = math.inf

    def _ring(self) -> None:
        self.cancel()
        self._call()
