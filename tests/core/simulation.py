"""An event loop with a clock of its own, which makes a test instant and exactly repeatable.

Time jumps to the next timer whenever nothing is ready to run. There is no I/O, and only one thread.
"""

import heapq
import math
import random
import sys
from collections import deque
from contextlib import contextmanager
from itertools import count

import gevent
import pytest
from gevent.hub import Hub, set_hub

from greenpool.core import collector, loans


def patch_core(patch, name, value):
    """Replace something that the core's modules have imported."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("greenpool.core.", "greenpool.hubs")) and hasattr(module, name):
            patch.setattr(module, name, value)


def is_suspended(greenlet):
    """Say whether it has begun, has not ended, and is at a yield point."""
    return greenlet.gr_frame is not None


class Call:
    """A callback or a timer."""

    callback = None

    def __init__(self, loop, after=None, ref=True):
        self.loop, self.after, self.ref = loop, after, ref

    def start(self, callback, *args, update=None):
        self.callback, self.args = callback, args
        if self.after is None:
            self.loop.ready.append(self)
        else:
            heapq.heappush(self.loop.timers, (self.loop.time + self.after, next(_order), self))
        return self

    def stop(self, *exc_info):
        self.callback = self.args = None

    def fire(self):
        callback, args = self.callback, self.args
        self.stop()
        callback(*args)

    def __enter__(self):
        return self

    def __bool__(self):
        return self.callback is not None

    close = __exit__ = stop
    active = pending = property(__bool__)


_order = count()


class Loop:
    """As much of gevent's loop interface as greenlets, timeouts and the pool use."""

    default = False
    error_handler = None

    def __init__(self):
        self.time = 1000.0
        self.ready = deque()
        self.timers = []
        #: Called from the hub before each callback and timer, so while every greenlet has yielded.
        self.before_step = list

    def now(self):
        self.time += 1e-9  # no two readings of a real clock are equal
        return self.time

    update_now = now

    def timer(self, after, repeat=0.0, ref=True, priority=None):
        return Call(self, after, ref)

    def async_(self, ref):
        return Call(self, math.inf, ref)

    def run_callback(self, callback, *args):
        return Call(self).start(callback, *args)

    run_callback_threadsafe = run_callback

    def run(self):
        while self.ready or any(call and call.ref for _, _, call in self.timers):
            try:
                self._step()
            except BaseException:
                self.error_handler.handle_error(self, *sys.exc_info())

    def _step(self):
        while self.timers and not self.timers[0][-1]:  # it was cancelled
            heapq.heappop(self.timers)
        self.before_step()
        if self.ready:
            call = self.ready.popleft()
        else:
            due, _, call = heapq.heappop(self.timers)
            if call:
                self.time = max(self.time, due)
        if call:
            call.fire()

    def drain(self):
        """Yield until nothing more can happen without time passing."""
        gevent.sleep(1e-6)


@contextmanager
def simulation():
    """Run the block under a new hub on a :class:`Loop`. The real hub stands still meanwhile."""
    real, loop = gevent.get_hub(), Loop()
    with pytest.MonkeyPatch.context() as patch:
        patch_core(patch, "monotonic", loop.now)
        patch_core(patch, "jitter", random.Random(0).uniform)
        patch.setattr(loans, "searcher", collector.Searcher())
        set_hub(Hub(loop))
        try:
            yield loop
        finally:
            set_hub(real)
