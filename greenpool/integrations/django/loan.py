"""A loan that ends with the greenlet that took it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gevent

from greenpool.core.uri_pool import URIPool
from greenpool.hubs import call_soon
from greenpool.threads import thread_of

#: Seconds between looks at a greenlet that cannot announce its end.
_LOOK_EVERY = 0.1


class GreenletLoan:
    """Borrows, which may yield, and calls ``on_end`` if the borrower's greenlet or thread ends."""

    def __init__(self, pool: URIPool[Any], on_end: Callable[[], None]) -> None:
        self._pool = pool
        self._on_end = on_end
        self._holder: Any = gevent.getcurrent()
        self._stop: Callable[[], object] | None = None
        self.token = pool.borrow()
        if isinstance(self._holder, gevent.Greenlet):
            self._holder.rawlink(self._look)
            self._stop = partial(self._holder.unlink, self._look)
        elif self._holder.parent is not None:
            hub = gevent.get_hub()
            timer = hub.loop.timer(_LOOK_EVERY, _LOOK_EVERY, ref=False)
            timer.start(self._look)
            self._stop = partial(call_soon, hub, timer.close)  # which only its own thread may do
        elif thread := thread_of(gevent.get_hub()):
            thread.users.add(self)
            self._stop = partial(thread.users.discard, self)

    def stop_watching(self) -> None:
        """Never yields."""
        stop, self._stop = self._stop, None
        if stop is not None:
            stop()

    def leave_hub(self, hub: Any, *, for_good: bool) -> None:
        self._on_end()

    def end(self, discard: bool) -> None:
        """May yield."""
        if discard:
            self._pool.discard(self.token)
        else:
            self._pool.restore(self.token)

    def _look(self, _: object = None) -> None:
        if self._stop is not None and self._holder.dead:
            self._on_end()
