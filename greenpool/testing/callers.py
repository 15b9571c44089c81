"""All the greenlets that call during a soak: a fixed number that loop, or arrivals at a rate."""

import random
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent
from gevent.pool import Group

from greenpool.hubs import for_timer
from greenpool.testing.borrower import Borrower
from greenpool.testing.report import fairness
from greenpool.testing.workload import Workload


class Callers:
    """Starts calling at once. ``new_borrower(seed)`` makes one caller."""

    def __init__(
        self, workload: Workload, new_borrower: Callable[[str], Borrower], seed: int
    ) -> None:
        self._new_borrower = new_borrower
        self._seed = seed
        self._rate = workload.rate
        self._stopped = False
        self._borrowers: list[Borrower] = []
        self._greenlets = Group()
        if workload.rate is None:
            for _ in range(workload.borrowers):
                self._greenlets.spawn(self._add().run)
        else:
            self._greenlets.spawn(self._arrive, workload.rate)

    def fairness(self) -> float | None:
        """Arrivals make one call each, so they have no shares to compare."""
        return None if self._rate else fairness([each.borrows for each in self._borrowers])

    def stop(self, timeout: float) -> int:
        """Kill them all, and return how many outlived ``timeout``. Yields."""
        self._stopped = True
        for borrower in self._borrowers:
            borrower.stopped = True
        greenlets: list[Any] = list(self._greenlets)
        gevent.killall(greenlets, block=False)
        gevent.joinall(greenlets, timeout=timeout)
        return sum(not greenlet.dead for greenlet in greenlets)

    def _add(self) -> Borrower:
        self._borrowers.append(self._new_borrower(f"{self._seed}/{len(self._borrowers)}"))
        return self._borrowers[-1]

    def _arrive(self, rate: float) -> None:
        """A borrower is used again, because it aims its kills by what its last call took."""
        free: list[Borrower] = []

        def call(borrower: Borrower, due: float) -> None:
            borrower.call(due)
            free.append(borrower)

        gaps = random.Random(self._seed)
        due = monotonic()
        while True:
            due += gaps.expovariate(rate)
            delay = due - monotonic()
            gevent.sleep(for_timer(delay) if delay > 0 else 0)
            if self._stopped:
                return
            self._greenlets.spawn(call, free.pop() if free else self._add(), due)
