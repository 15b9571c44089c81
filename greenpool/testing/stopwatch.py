"""Times a connect by the pool's rule, with a clock that is not the pool's."""

from time import monotonic

from gevent import get_hub, getcurrent

from greenpool.lookups import awaiting_dns

_BEAT = 0.01
#: A beat that takes longer than this shows that the loop was stalled.
_STALL = 0.04
#: The pool looks at its clock only so often, so a stall may cost it this much more.
_ALLOWANCE = 0.25


class Stopwatch:
    """Counts the time in a ``with`` block, less stalls of the loop and waits for DNS."""

    def __enter__(self) -> Stopwatch:
        self.seconds = 0.0
        self._greenlet = getcurrent()
        self._last_beat = monotonic()
        self._timer = get_hub().loop.timer(_BEAT, _BEAT, ref=False)
        self._timer.start(self._beat, update=True)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._timer.close()
        self.seconds -= _STALL  # the pool's own timer may be that late, and not count as stalled
        self._beat()

    def _beat(self) -> None:
        now = monotonic()
        took, self._last_beat = now - self._last_beat, now
        if took > _STALL:
            self.seconds -= _ALLOWANCE
        elif self._greenlet not in awaiting_dns:
            self.seconds += took
