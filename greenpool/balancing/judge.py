"""Deciding that an endpoint is far worse than its siblings, from how long its calls take.

A failed call counts as infinitely slow. Each call is scored by how rarely a sibling's call takes
even a third as long, and the scores add up to evidence, which ordinary calls wear down again (a
CUSUM test). So three failures convict among siblings that never fail, while slow URLs and errors
that all of them share count for little. This relies on calls being dealt out at random.

The past misleads when trouble reaches every endpoint at once. Before a conviction, the calls are
therefore scored again against those that the siblings were serving at the same time.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, islice

#: How many of the origin's latest calls an endpoint is compared with.
HISTORY = 1000
#: "Far slower" is this many times as long, and then this many seconds more. Durations are rounded
#: to steps, which makes it three times on average.
FACTOR = 2.5
MARGIN = 0.003
#: Scores are natural logarithms of odds. Each call pays off this much, and that much convicts.
DRIFT = 1.0
CONVICTION = 14.0
#: What an endpoint starts a probe with, so that one bad call can convict it again.
PROBATION = 12.0
#: Sick siblings make each other look ordinary. So it also convicts if this many calls in a row
#: were all far slower than every one of as many calls of one sibling.
STREAK = 12
#: One hiccup, such as a garbage collection, delays every call in flight. So answers that are only
#: slow convict once they have been so for this many seconds.
PERSISTENCE = 1.0

#: Durations are counted in steps of half an octave from 0.1 ms. The last step is for failures.
FAILED = 63


def _step(seconds: float) -> int:
    if seconds == math.inf:
        return FAILED
    return min(int(2 * math.log2(seconds * 10_000)), FAILED - 1) if seconds > 0.0001 else 0


def _bar(seconds: float) -> int:
    """Return the step from which a sibling's call is not far faster than this."""
    return _step((seconds - MARGIN) / FACTOR)


class Record:
    """The judge's file on one endpoint."""

    __slots__ = ("counts", "evidence", "latest", "outclassed", "run", "since", "total")

    def __init__(self, evidence: float = 0.0) -> None:
        self.evidence = evidence
        #: Its calls in the history, by step.
        self.counts = [0] * (FAILED + 1)
        self.total = 0
        self.latest: deque[_Call] = deque(maxlen=2 * STREAK)
        #: How many of those have come since there was last no evidence, and the first's moment.
        self.run = 0
        self.since = 0.0
        #: Since when all of its calls have been far slower than which step of a sibling's.
        self.outclassed: tuple[float, int] | None = None


@dataclass(slots=True)
class _Call:
    record: Record
    #: When it began, or when it failed.
    moment: float
    seconds: float
    step: int
    serial: int


class Judge:
    """Keeps the history of one origin's calls."""

    def __init__(self) -> None:
        self._history: deque[_Call] = deque()
        self._serials = count()
        self._counts = [0] * (FAILED + 1)

    def note(self, record: Record, moment: float, seconds: float) -> bool:
        """Add a call to the history, and its score to the evidence. True: that is now strong."""
        call = _Call(record, moment, seconds, _step(seconds), next(self._serials))
        if not record.run:
            record.since = moment
        bar = _bar(seconds)
        if record.outclassed is not None and bar <= record.outclassed[1]:
            record.outclassed = None
        score = -math.log(self._rarity(record, bar)) - DRIFT
        evidence = record.evidence + score
        record.evidence = min(evidence, 2 * CONVICTION) if evidence > 0 else 0.0
        record.run = record.run + 1 if record.evidence else 0
        record.latest.append(call)
        record.counts[call.step] += 1
        record.total += 1
        self._counts[call.step] += 1
        self._history.append(call)
        if len(self._history) > HISTORY:
            oldest = self._history.popleft()
            oldest.record.counts[oldest.step] -= 1
            oldest.record.total -= 1
            self._counts[oldest.step] -= 1
        return score > 0 and record.evidence >= CONVICTION

    def strike_out(self, record: Record) -> None:
        """Stop holding an endpoint's calls up as normal for the others."""
        self._history = deque(call for call in self._history if call.record is not record)
        self._counts = [total - own for total, own in zip(self._counts, record.counts, strict=True)]

    def usual_limit(self, record: Record) -> float:
        """Return the seconds within which the siblings answer nine calls in ten, or else 0."""
        counts = [total - own for total, own in zip(self._counts, record.counts, strict=True)]
        left = 0.9 * sum(counts[:FAILED])
        for step, calls in enumerate(counts[:FAILED]):
            if calls and (left := left - calls) <= 0:
                return float(2 ** ((step + 1) / 2) / 10_000)
        return 0.0

    def is_convicted(self, record: Record, waits: Iterable[float], on_probation: bool) -> bool:
        """Weigh strong evidence. ``waits`` are the ages of the siblings' calls in flight."""
        others = [call for call in self._history if call.record is not record]
        witnesses = [call.step for call in others if call.moment >= record.since]
        if on_probation:
            witnesses = [call.step for call in others[-max(len(witnesses), STREAK) :]]
        if len(witnesses) < 2:
            return False
        waiting = [_step(seconds) for seconds in waits]
        evidence = PROBATION if on_probation else 0.0
        for call in list(record.latest)[-record.run :]:
            bar = _bar(call.seconds)
            slow_so_far = sum(step >= bar for step in waiting)
            as_bad = sum(step >= bar for step in witnesses) + slow_so_far
            rarity = max(as_bad / (len(witnesses) + slow_so_far), self._rarity(record, bar))
            evidence = max(evidence - math.log(rarity) - DRIFT, 0.0)
        return evidence >= CONVICTION

    def _rarity(self, record: Record, bar: int) -> float:
        """Return the share of the siblings' calls that reached ``bar``. It is never 0."""
        calls = len(self._history) - record.total
        faster = sum(self._counts[:bar]) - sum(record.counts[:bar]) if bar else 0
        return (calls - faster + 1) / (calls + 1)


def outclassed_since(record: Record, sibling: Record) -> float:
    """Return since when its calls have all been far worse than a sibling's, or else ``inf``."""
    if len(record.latest) < STREAK or len(sibling.latest) < STREAK:
        return math.inf
    if sibling.latest[-1].step >= _bar(record.latest[-1].seconds):  # the usual way out
        return math.inf
    own, theirs = (list(islice(reversed(each.latest), STREAK)) for each in (record, sibling))
    their_worst = max(call.step for call in theirs)
    at_the_same_time = theirs[STREAK // 2].serial > own[-1].serial
    if not at_the_same_time or their_worst >= _bar(min(call.seconds for call in own)):
        return math.inf
    record.outclassed = record.outclassed or (own[-1].moment, their_worst)
    return record.outclassed[0]
