"""The greenlet that runs one connect, and its timeout."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent

from greenpool.core.connect_policy import Attempt
from greenpool.hubs import Alarm, post, weakly
from greenpool.lookups import awaiting_dns
from greenpool.threads import thread_of

#: A connect's time is counted in steps of this length, so that a stall of the loop spoils only one.
STEP = 0.25
#: A step that ends later than this was stalled.
STALL = 0.05
#: How much of a wait for DNS counts. A dead name server takes 5 s to give way to the next.
DNS_WEIGHT = 0.25


class _ConnectGreenlet(gevent.Greenlet):  # type: ignore[type-arg]
    spawning_stack_limit = 0  # whoever happened to start it has nothing to do with it


class Connect:
    """Runs one attempt in a greenlet of its own, on the attempt's hub.

    The timeout is watched from outside, because a maker may swallow one raised inside it. A
    late connect is left to run for ``grace``, because most drivers clean up better after a
    finished connect than after an interrupted one.
    """

    def __init__(
        self,
        attempt: Attempt,
        grace: float,
        run: Callable[[Attempt], None],
        time_out: Callable[[Attempt], None],
    ) -> None:
        self._attempt = attempt
        self._grace = grace
        self._run = run
        self._time_out = time_out
        self._time_left = attempt.limit
        self._step_began = attempt.started
        self._alarm = Alarm(attempt.hub, weakly(self._end_step))
        self._greenlet: Any = None
        self._start() if attempt.hub is gevent.get_hub() else post(attempt.hub, self._start)

    def _start(self) -> None:
        attempt = self._attempt
        self._greenlet = _ConnectGreenlet(self._main)
        if attempt.waiter is not None:
            self._greenlet.gr_context = attempt.waiter.context.copy()
        if thread := thread_of(attempt.hub):
            thread.greenlets.add(self._greenlet)
        self._greenlet.start()
        self._begin_step()

    @property
    def due(self) -> float:
        """When its time is up, unless its hub finds before then that some of it does not count."""
        return self._step_began + self._time_left

    def is_stalled(self, now: float) -> bool:
        """Say whether its hub has failed to end a step."""
        return now > self._step_began + STEP + STALL

    def kill(self) -> None:
        """Safe from any thread."""
        post(self._attempt.hub, lambda: self._greenlet and self._greenlet.kill(block=False))

    def _main(self) -> None:
        try:
            self._run(self._attempt)
        finally:
            self._alarm.cancel()
            self._greenlet = None

    def _begin_step(self) -> None:
        self._step_began = monotonic()
        self._alarm.ring_within(min(self._time_left, STEP))

    def _end_step(self) -> None:
        if self._time_left <= 0:
            timeout = gevent.Timeout(self._attempt.limit + self._grace)
            timeout.close()  # libuv corrupts its memory if a timer is dropped unclosed
            self._greenlet.throw(timeout)
            return
        took = monotonic() - self._step_began
        if took > min(self._time_left, STEP) + STALL:
            # It counts for something, so that even a loop that is always behind times out.
            took = min(self._attempt.limit, STEP) / 2
        elif self._greenlet in awaiting_dns and took > 0.01:
            took *= DNS_WEIGHT
        self._time_left -= took
        if self._time_left > 0:
            self._begin_step()
        else:
            self._alarm.ring_within(self._grace)
            self._time_out(self._attempt)
