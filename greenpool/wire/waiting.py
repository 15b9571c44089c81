"""Waiting on the event loop, and giving it up when there is never a need to wait."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from gevent import get_hub

#: Seconds for which one connection may keep the event loop to itself.
TURN = 0.005

#: libuv has no shorter timer, and no loop has a longer one than about three years.
_SHORTEST, _LONGEST = 0.001, 1e8
#: Seconds between searches for overdue waits, for each wait. A search takes a tenth of that.
_SEARCH_GAP = 1e-6


class Deadlines:
    """The deadlines of one hub's waits, which share a timer.

    Nearly every wait ends in time, and a timer of its own would be a tenth of a small exchange.
    """

    __slots__ = ("_due", "_loop", "_timer", "waits")

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        #: When each wait must end, by the function that resumes it.
        self.waits: dict[Callable[[None], object], float] = {}
        self._timer: Any = None
        self._due = math.inf

    @staticmethod
    def of(hub: Any) -> Deadlines:
        try:
            found: Deadlines = hub.greenpool_deadlines
        except AttributeError:
            found = hub.greenpool_deadlines = Deadlines(hub.loop)
        return found

    def wait[T](self, block: Callable[[], T], resume: Callable[[None], object], end: float) -> T:
        """Yield in ``block()``, keeping the hub running. At ``end`` it calls ``resume(None)``."""
        waits = self.waits
        try:
            if end < self._due:
                self._set_timer(end, _SHORTEST)
            elif not waits:
                self._resume_timer(end)
            waits[resume] = end
            return block()
        finally:
            waits.pop(resume, None)
            if not waits:
                self._rest()

    def _resume_timer(self, end: float) -> None:
        if self._timer is None:
            self._set_timer(end, _SHORTEST)
        else:
            self._timer.ref = True

    def _rest(self) -> None:
        """Let the hub end. Only the main loop keeps its timer: another would leak it at its end."""
        if self._timer is not None and self._loop.default:
            self._timer.ref = False
        else:
            self._drop_timer()

    def _drop_timer(self) -> None:
        timer, self._timer, self._due = self._timer, None, math.inf
        if timer is not None:
            timer.close()

    def _set_timer(self, end: float, at_least: float) -> None:
        self._drop_timer()
        now = monotonic()
        seconds = min(max(end - now, at_least), _LONGEST)
        # With a low priority, data that came during a stall of the hub beats the timer.
        self._timer = self._loop.timer(seconds, 0.0, True, -1)
        self._timer.start(self._expire, update=True)
        self._due = now + seconds

    def _expire(self) -> None:
        # The loop has polled since the timer fell due, but perhaps not since later deadlines.
        passed = min(self._due, monotonic())
        if not (waits := self.waits):
            return self._drop_timer()
        self._set_timer(min(waits.values()), _SHORTEST + len(waits) * _SEARCH_GAP)
        for resume in [resume for resume, end in waits.items() if end <= passed]:
            if waits.get(resume, math.inf) <= passed:  # an earlier one may have ended this wait
                resume(None)


class Turn:
    """Keeps work that a peer can make endless, such as reading, from holding the event loop."""

    __slots__ = ("ends",)

    def __init__(self) -> None:
        #: Whoever has just waited on the loop sets this to 0, which begins a new turn.
        self.ends = 0.0

    def share(self, deadline: float = math.inf, length: float = TURN) -> None:
        """Call this between steps. It raises after ``deadline``, and yields when a turn is up."""
        now = monotonic()
        if now > deadline:
            raise TimeoutError("timed out")
        if not self.ends:
            self.ends = now + length
        elif now > self.ends:
            hub = get_hub()
            with next_turn(hub.loop) as timer:
                hub.wait(timer)
            self.ends = 0.0


def next_turn(loop: Any, *, ref: bool = True) -> Any:
    """Return a timer that rings once ``loop`` has polled. A callback could run before that."""
    return loop.timer(0 if loop.approx_timer_resolution < _SHORTEST else _SHORTEST, ref=ref)
