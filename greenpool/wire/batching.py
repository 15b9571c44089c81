"""Sending the small requests of one turn of the event loop back to back.

Going in and out of the kernel's network code between runs of Python leaves both with cold caches,
and a server on the same machine is woken for each request. In a burst of calls that is a fifth of
their cost. A request that is not part of a burst is never held back.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any

from greenpool.wire.waiting import Deadlines

#: Requests that follow each other within this many seconds are a burst.
_GAP = 0.0002
#: The most requests that are held, so that the servers are not left idle.
_SIZE = 32
#: A batch that was held for this many seconds is late.
_LATE = 0.005


class Batch:
    """One hub's held requests. No method yields."""

    __slots__ = ("_began", "_deadlines", "_held", "_last", "_loop")

    def __init__(self, hub: Any) -> None:
        self._loop = hub.loop
        self._deadlines = Deadlines.of(hub)
        self._held: list[Callable[[bool], None]] = []
        self._began = self._last = 0.0

    @staticmethod
    def of(hub: Any) -> Batch:
        try:
            found: Batch = hub.greenpool_batch
        except AttributeError:
            found = hub.greenpool_batch = Batch(hub)
        return found

    def hold(self, send: Callable[[bool], None]) -> bool:
        """Call ``send(late)`` before the loop next polls. False: this is no burst, so send now."""
        last = self._last
        self._last = now = monotonic()
        held = self._held
        if now - last > _GAP or not self._deadlines.waits:
            if held:
                self._send_all()
            return False
        if not held:
            self._began = now
            self._loop.run_callback(self._send_all)
        held.append(send)
        if len(held) >= _SIZE:
            self._send_all()
        return True

    def _send_all(self) -> None:
        held, self._held = self._held, []
        late = monotonic() - self._began > _LATE
        for send in held:
            send(late)
        self._last = monotonic()  # sending is no pause in the burst
