"""A loan that ends with the greenlet that took it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

import gevent
from gevent.monkey import get_original

from greenpool.core.uri_pool import URIPool

#: Seconds between looks at a greenlet that cannot announce its end.
_LOOK_EVERY = 0.1

_this_thread = get_original("_thread", "_local")()


class _Marker:
    """Held only by its native thread, so it is freed as that ends."""


class GreenletLoan:
    """Borrows, which may yield, and watches the borrower.

    If its greenlet ends, the hub calls ``on_end``. A native thread takes its hub with it, so
    ``on_thread_end`` is called as a finalizer is, and may only drop this object.
    """

    def __init__(
        self, pool: URIPool[Any], on_end: Callable[[], None], on_thread_end: Callable[[], None]
    ) -> None:
        self._pool = pool
        self._on_end = on_end
        self._holder: Any = gevent.getcurrent()
        self._timer: Any = None
        self._thread: ref[_Marker] | None = None
        self.token = pool.borrow()
        if isinstance(self._holder, gevent.Greenlet):
            self._holder.rawlink(self._look)
        elif self._holder.parent is None:  # a thread's main greenlet
            marker = vars(_this_thread).setdefault("marker", _Marker())
            self._thread = ref(marker, lambda _: on_thread_end())
        else:
            self._timer = gevent.get_hub().loop.timer(_LOOK_EVERY, _LOOK_EVERY, ref=False)
            self._timer.start(self._look)

    def stop_watching(self) -> None:
        """Never yields."""
        self._thread = None
        if self._timer is not None:
            self._timer.close()
            self._timer = None
        elif isinstance(self._holder, gevent.Greenlet):
            self._holder.unlink(self._look)

    def end(self, discard: bool) -> None:
        """May yield."""
        if discard:
            self._pool.discard(self.token)
        else:
            self._pool.restore(self.token)

    def _look(self, _: object = None) -> None:
        if self._holder.dead:
            self._on_end()
