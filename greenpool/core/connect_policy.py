"""When to connect, and whom a failure reaches. It is told the time, and needs no gevent."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from greenpool.balancing.routing import Route
from greenpool.core.state import Reason, jitter
from greenpool.core.waiters import Waiter, WaitQueue

#: How long a connect is relied on by callers who came after it. Then it may be stuck.
PATIENCE = 0.25
MIN_BACKOFF = 0.02
MAX_BACKOFF = 0.5
#: Connects started per turn of the loop, so that a refusal can be seen before a whole burst is.
BURST = 16


@dataclass(eq=False, slots=True)
class Attempt:
    """One call of the maker."""

    hub: Any
    started: float
    limit: float
    #: The caller that it was started for, though any may get its connection.
    waiter: Waiter | None
    #: The last caller who was waiting when it began.
    ticket: int
    route: Route
    #: Connects started together share a wave, and only the last of them to fail is reported:
    #: until then, one of the others may yet serve everybody.
    wave: float = 0.0
    #: Why its connection is no longer wanted.
    unwanted: Reason | None = None


class ConnectPolicy:
    """Knows the connects that hold a slot, and how the recent ones went."""

    def __init__(self, connect_timeout: float, multiplexed: bool, load_test: bool = False) -> None:
        #: Each failed connect fails one caller, and the next does not wait for a backoff.
        self.load_test = load_test
        self.attempts: dict[Attempt, None] = {}
        #: Failures since the last success. While there are any, connects start one at a time.
        self.failures = 0
        #: Borrowers per connection, as last seen. Unknown until a multiplexed maker succeeds.
        self.capacity: float = math.inf if multiplexed else 1
        self._connect_timeout = connect_timeout
        #: The attempts that waiters are relying on, oldest first.
        self._relied_on: OrderedDict[Attempt, None] = OrderedDict()
        #: How many attempts of each wave are running.
        self._waves: dict[float, int] = {}
        self._wave = self._retry_at = self._paused_until = self._burst_ends = -math.inf
        self._burst = 0

    def next_connect(self, now: float, queue: WaitQueue, spares: int, to_balance: float) -> float:
        """Return when a connect is called for: by the waiters, for ``spares``, or to balance."""
        return max(
            min(self._when_needed(now, queue, spares), to_balance),
            self._paused_until,
            self._retry_at if self.failures and not (self.load_test and queue.count) else now,
            self._burst_ends if self._burst >= BURST else now,
        )

    def begin(self, attempt: Attempt) -> None:
        attempt.wave = now = attempt.started
        if now >= self._burst_ends:
            self._burst = 0
        self._burst += 1
        self._burst_ends = now + 0.001
        if self.failures:
            self._back_off(now)
        elif attempt.limit == self._connect_timeout:
            if now >= self._wave + PATIENCE:
                self._wave = now
            attempt.wave = self._wave
        self._waves[attempt.wave] = self._waves.get(attempt.wave, 0) + 1
        self.attempts[attempt] = self._relied_on[attempt] = None

    def end(self, attempt: Attempt) -> None:
        del self.attempts[attempt]
        self._relied_on.pop(attempt, None)
        self._waves[attempt.wave] -= 1
        if not self._waves[attempt.wave]:
            del self._waves[attempt.wave]
        self._burst = 0

    def note_success(self, capacity: float) -> None:
        self.failures = 0
        self.capacity = capacity

    def note_failure(self, attempt: Attempt, now: float, timed_out: bool) -> None:
        # One caller's impatience says nothing about the server.
        if not timed_out or attempt.limit >= self._connect_timeout:
            self.failures += 1
            if self.failures == 1:
                self._back_off(now)

    def pause_after(self, moment: float) -> None:
        """Hold connects back briefly, lest a server that drops each new one be flooded."""
        self._paused_until = max(self._paused_until, moment + MIN_BACKOFF)

    def is_last_of_its_wave(self, attempt: Attempt) -> bool:
        return attempt.wave not in self._waves

    def can_wait_on(self, quiet_for: float) -> bool:
        """Say whether a caller whose connect failed may wait for a loan to end instead.

        None has ended for ``quiet_for`` seconds. If none does, the failure of the next attempt
        must still reach it within ``connect_timeout``.
        """
        return quiet_for < max(self._connect_timeout - MAX_BACKOFF, self._connect_timeout / 2)

    def _when_needed(self, now: float, queue: WaitQueue, spares: int) -> float:
        attempts, relied_on = self.attempts, self._relied_on
        if not queue.count and spares <= len(attempts):
            return math.inf
        if self.capacity == math.inf and attempts:
            # One may serve everybody, so another is added only in case the rest are stuck.
            return next(reversed(attempts)).started + PATIENCE * 2.0 ** min(len(attempts) - 1, 16)
        # A connection that is in use serves only one hub.
        wanted = spares + max(math.ceil(queue.count / self.capacity), len(queue.hubs))
        while queue.count and len(relied_on) >= wanted:
            oldest = next(iter(relied_on))
            if oldest.ticket >= queue.oldest.ticket:
                return math.inf
            if oldest.started + PATIENCE > now:
                return oldest.started + PATIENCE
            del relied_on[oldest]
        return now

    def _back_off(self, now: float) -> None:
        ceiling = min(MIN_BACKOFF * 2.0 ** min(self.failures, 16), MAX_BACKOFF)
        self._retry_at = now + ceiling * jitter(0.5, 1.0)
