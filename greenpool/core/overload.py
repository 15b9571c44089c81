"""Which waiters can no longer finish in time. It is told the time, and needs no gevent.

Under overload the oldest waiter is the one nearest to giving up. Serving it wastes a loan, and
usually the connection too, so a strictly ordered queue ends up serving nobody.
"""

from bisect import bisect_left, insort

#: How many loans, and how many callers who gave up, are remembered.
SAMPLES = 128
#: A caller who gave up is forgotten after this many seconds, or after twice its patience.
MEMORY = 2.0
#: Callers who share a deadline give up at about the same age. This much older, a waiter has none.
SLACK = 1.05


class Forecast:
    """Learns how long loans take, and at what ages callers give up.

    A ``gevent.Timeout`` around a borrow cannot be seen, but its effect can. A waiter is at risk
    if it is within a loan's length of its own deadline, or of an age at which others gave up.
    """

    def __init__(self) -> None:
        self._holds: list[float] = []
        self._fresh_holds = 0
        self._typical_hold = self._long_hold = 0.0
        #: When each caller gave up and at what age, oldest first; and those ages in order.
        self._departures: list[tuple[float, float]] = []
        self._ages: list[float] = []

    def note_loan(self, seconds: float, cut_short: bool) -> None:
        """A loan that was cut short needed longer, and twice as long is the guess."""
        holds = self._holds
        holds.append(seconds * 2 if cut_short else seconds)
        self._fresh_holds += 1
        if self._fresh_holds * 8 >= len(holds):
            self._fresh_holds = 0
            del holds[:-SAMPLES]
            ordered = sorted(holds)
            self._typical_hold = ordered[len(ordered) // 2] * 1.25
            self._long_hold = ordered[len(ordered) * 49 // 50] * 1.25

    def note_departure(self, age: float, now: float) -> None:
        """A caller gave up ``age`` seconds after it asked, without having said that it would."""
        if len(self._ages) == SAMPLES:
            self._forget_oldest()
        self._departures.append((now, age))
        insort(self._ages, age)

    def is_at_risk(self, since: float, deadline: float, now: float) -> bool:
        """Say whether a caller who asked at ``since`` would be likely to give up during a loan."""
        if deadline - now < self._long_hold and deadline - now < self._margin(deadline - since):
            return True
        departures, ages = self._departures, self._ages
        if not departures:
            return False
        while departures and now - departures[0][0] > max(MEMORY, 2 * departures[-1][1]):
            self._forget_oldest()
        age = now - since
        # One caller may have left by chance, so it takes the second nearest age to count.
        second = bisect_left(ages, age / SLACK) + 1
        return second < len(ages) and ages[second] - age < self._margin(ages[second])

    def _margin(self, patience: float) -> float:
        """Return the time that a loan needs. Rare long ones do not rule out a hasty caller."""
        return min(self._long_hold, max(self._typical_hold, patience * 0.75))

    def _forget_oldest(self) -> None:
        _, age = self._departures.pop(0)
        del self._ages[bisect_left(self._ages, age)]
