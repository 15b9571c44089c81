"""Sending the small requests of one turn of the event loop back to back.

Going in and out of the kernel's network code between runs of Python leaves both with cold caches,
and a server on the same machine is woken for each request. In a burst of calls that is a fifth of
their cost. A request that is not part of a burst is never held back.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any

from gevent import get_hub

from greenpool.forking import on_fork
from greenpool.wire.waiting import Deadlines

#: Requests that follow each other within this many seconds are a burst.
_GAP = 0.0002
#: The most requests that are held, so that the servers are not left idle.
_SIZE = 32
#: A batch that was held for this many seconds is late.
_LATE = 0.005


def send_soon(send: Callable[[bool], None]) -> None:
    """Call ``send(late)``: in a burst before the loop next polls, and else now. Never yields."""
    hub: Any = get_hub()
    try:
        batch: _Batch = hub.greenpool_batch
    except AttributeError:
        batch = hub.greenpool_batch = _Batch(hub)
    last, held = batch.last, batch.held
    batch.last = now = monotonic()
    if not batch.waits or now - last > _GAP:
        if held:
            batch.send_all()
        return send(False)
    if not held:
        batch.began = now
        hub.loop.run_callback(batch.send_all)
    held.append(send)
    if len(held) >= _SIZE:
        batch.send_all()


class _Batch:
    """One hub's held requests."""

    __slots__ = ("__weakref__", "began", "held", "last", "waits")

    def __init__(self, hub: Any) -> None:
        self.waits = Deadlines.of(hub).waits
        self.held: list[Callable[[bool], None]] = []
        #: When the first of them was held, and when the burst last moved.
        self.began = self.last = 0.0
        # The parent sends them. A child that failed to would take them for safe to send again.
        on_fork(self, lambda batch: batch.held.clear())

    def send_all(self) -> None:
        held, self.held = self.held, []
        late = monotonic() - self.began > _LATE
        for send in held:
            send(late)
        self.last = monotonic()  # sending is no pause in the burst
