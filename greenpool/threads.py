"""Cleaning up after a native thread.

gevent gives a hub to each thread that waits for anything, and keeps its descriptors and memory
when the thread ends. A server that starts a thread for each request would soon have none left.
"""

import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol
from weakref import WeakSet

import gevent
from gevent.hub import set_hub  # type: ignore[attr-defined]
from gevent.monkey import get_original
from greenlet import enable_optional_cleanup  # type: ignore[attr-defined]

from greenpool.inbox import close_inbox, open_inbox

native_ident = get_original("_thread", "get_ident")
start_native_thread = get_original("_thread", "start_new_thread")

#: How long an ending thread lets the pools' greenlets finish, and then lets them be killed.
TIME_TO_FINISH = 0.5
TIME_TO_DIE = 0.1


class ThreadEnded(gevent.GreenletExit):
    """Thrown into a greenlet whose hub will not run again."""


class HubUser(Protocol):
    def leave_hub(self, hub: Any, *, for_good: bool) -> None:
        """Wind up what needs ``hub``, which runs a little longer unless ``for_good``."""


class Thread:
    """What has to be wound up when one native thread ends."""

    def __init__(self, hub: Any) -> None:
        self.hub = hub
        self.users: WeakSet[HubUser] = WeakSet()
        #: Greenlets that get a moment to finish.
        self.greenlets: WeakSet[Any] = WeakSet()
        #: The hub is on its last turns, so nothing that would have to be wound up may begin.
        self.last_turns = False
        self.pid = os.getpid()
        self._ident = native_ident()

    def stop(self, greenlet: Any) -> None:
        """Have a greenlet killed before the hub goes."""
        self.greenlets.add(greenlet)
        gevent.get_hub().loop.run_callback(lambda: greenlet and greenlet.throw(ThreadEnded))

    def end(self) -> None:
        """Run the hub one last time, and destroy it. Yields."""
        if self._ident != native_ident():  # it has ended already, or was left behind by a fork
            return
        hub, self._ident = self.hub, None
        if hub.loop is None:  # the program has destroyed it, and left nothing to wait for
            self.greenlets.clear()
            self.hub = gevent.get_hub()  # on which the users can still wind up
            _threads[self.hub] = _threads.pop(hub)
        else:
            set_hub(hub)
        try:
            for user in list(self.users):
                user.leave_hub(hub, for_good=False)
            self._wait(TIME_TO_FINISH)
            self.last_turns = True
            for greenlet in list(self.greenlets):
                self.stop(greenlet)
            for user in list(self.users):
                user.leave_hub(hub, for_good=True)
            if close_inbox(hub):
                gevent.sleep(0)
            self._wait(TIME_TO_DIE)
        finally:
            close_inbox(hub)
            self._destroy(gevent.get_hub())

    def end_with(self, hub: Any) -> None:
        """End when a worker of gevent's destroys ``hub``: afterwards, nothing could be killed."""

        def destroy(destroy_loop: bool | None = None) -> None:
            del hub.destroy
            if self.hub is hub and gevent.getcurrent() is hub.parent:
                self.end()
            if hub.loop is not None:
                hub.destroy(destroy_loop)

        hub.destroy = destroy

    def _destroy(self, hub: Any) -> None:
        """The loop finishes its turn first, and a greenlet that runs then must find this record."""
        try:
            close_inbox(hub)
            if is_libuv(hub.loop):
                hub.loop._run_callbacks = _leave_loop
            hub.destroy(destroy_loop=True)
            if not hub.dead:  # it is left in the middle of a call, and so would never be freed
                hub.throw()
        finally:
            del _threads[self.hub]
            self.hub = None

    def _wait(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        pause = 0.0
        while not all(greenlet.dead for greenlet in self.greenlets) and monotonic() < deadline:
            gevent.sleep(pause)
            pause = 0.001


def _leave_loop() -> None:
    """Takes the place of the first step of a libuv loop's turn.

    That loop ignores the request to stop, and would run for as long as any greenlet had work.
    """
    if sys._getframe(1).f_code.co_name == "run":  # an exception cannot leave libuv's own callbacks
        raise gevent.GreenletExit


class _Marker:
    """Ends its thread when it is dropped."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():  # by when this module's names may be gone
            self.thread.end()


_threads: dict[Any, Thread] = {}
_local = get_original("_thread", "_local")()


def is_libuv(loop: Any) -> bool:
    return "libuv" in type(loop).__module__


def main_greenlet(hub: Any) -> Any:
    """Return the greenlet that ends only with ``hub``'s thread. Its parent may end sooner."""
    while hub.parent is not None:
        hub = hub.parent
    return hub


def thread_of(hub: Any) -> Thread | None:
    """Return the record of this thread, whose hub is ``hub``. The main thread has none.

    From now on, other threads can post to the hub, and it is destroyed when its thread ends.
    """
    open_inbox(hub)
    if hub in _threads or hub.main_hub:
        return _threads.get(hub)
    if hasattr(_local, "marker") and _local.marker.thread.hub is not None:  # it has a new hub
        thread: Thread = _local.marker.thread
        _threads.pop(thread.hub, None)
        if thread.hub.loop is None:  # or else the program may put it back
            close_inbox(thread.hub)
        thread.hub = hub
    else:
        # With its hub gone, an ended thread's main greenlet may have one holder left. If greenlet
        # cannot find that, as during a collection, this clean-up frees the greenlet under it.
        enable_optional_cleanup(False)
        _destroy_hubs_left_behind()
        thread = Thread(hub)
        _local.marker = _Marker(thread)
        # Thread-local data is dropped so late that Python leaks a little of what is done then.
        # The first frame of a ``threading.Thread`` goes sooner, unless a traceback holds it.
        frame = main_greenlet(hub).gr_frame or sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
        if frame.f_code.co_name == "_bootstrap":
            frame.f_locals[__name__] = _Marker(thread)
    if type(hub.parent).__module__ == "gevent.threadpool":
        thread.end_with(hub)
    _threads[hub] = thread
    return thread


def _destroy_hubs_left_behind() -> None:
    """The finalizer of some thread-local data can make a hub, too late for any marker.

    A hub that a child inherited is left alone, because its parent shares the loop's descriptors.
    """
    for hub, thread in _threads.copy().items():
        left = main_greenlet(hub).dead and thread.pid == os.getpid()
        if left and _threads.pop(hub, None) and hub.loop is not None:
            close_inbox(hub)
            hub.loop.destroy()
