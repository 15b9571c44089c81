"""Keeps the idle connections of all of a process's pools from using up its descriptors."""

import errno
import math
import os
from collections.abc import Iterable
from time import monotonic
from typing import Any, Protocol
from weakref import WeakSet

import gevent
from gevent.monkey import get_original

from greenpool.core.connection import descriptor_of
from greenpool.core.state import ConnectionState
from greenpool.locking import lock

_EXHAUSTED = (errno.EMFILE, errno.ENFILE)
#: gevent's own leaves the closing to the hub, which may never run again.
_close_now = get_original("os", "close")


class IdleHolder(Protocol):
    def idle_to_spare(self, urgent: bool) -> Iterable[ConnectionState[Any]]: ...

    def give_up(self, state: ConnectionState[Any]) -> None: ...


class Descriptors:
    def __init__(self) -> None:
        self._pools: WeakSet[IdleHolder] = WeakSet()
        self._connects = 0
        self._freed_at = -math.inf

    def note_connect(self, pool: IdleHolder, descriptor: int | None) -> None:
        """Now and then, have idle connections give way before the limit is near.

        They may take half of it, and less if the process has used three quarters. The system
        gives out the lowest free descriptor, so a high one shows that.
        """
        if descriptor is None:
            return
        self._pools.add(pool)
        self._connects += 1
        limit = _limit()
        if self._connects >= limit // 32:
            self._connects = 0
            at_least = limit // 16 if descriptor > limit * 3 // 4 else 0
            self._free(at_least, keep=limit // 2, urgent=False)

    def relieve(self, error: BaseException, began: float) -> bool:
        """Say whether a connect that ``began`` and failed is now worth trying again. May yield."""
        if not _ran_out(error):
            return False
        if self._freed_at < began and not self._free(_limit() // 16 + 1, math.inf, urgent=True):
            return False
        gevent.sleep(0.001)  # they are closed in the background
        return True

    def _free(self, at_least: int, keep: float, urgent: bool) -> bool:
        """Retire the connections that have been idle longest. False: none was."""
        with lock:
            idle = [
                (state, pool)
                for pool in list(self._pools)
                for state in pool.idle_to_spare(urgent)
                if descriptor_of(state.connection) is not None
            ]
            idle.sort(key=lambda pair: pair[0].idle_since)
            del idle[int(max(at_least, len(idle) - keep)) :]
            for state, pool in idle:
                pool.give_up(state)
                self._freed_at = monotonic()
        return bool(idle)


def _limit() -> int:
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return limit if limit > 0 else 2**20


def _ran_out(error: BaseException) -> bool:
    """Drivers and resolvers hide the cause in errors of their own, so the system is asked too."""
    try:
        for descriptor in os.pipe():
            _close_now(descriptor)
    except OSError as refusal:
        error = refusal
    return any(getattr(cause, "errno", None) in _EXHAUSTED for cause in (error, error.__cause__))


descriptors = Descriptors()
