"""What a soak found, and the fixed-size tallies that it is drawn from."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from greenpool.core.stats import Stats

_MAX_SAMPLES = 600
_SHORTEST_WAIT = 1e-6
_BUCKET_RATIO = 1.02


@dataclass(frozen=True)
class Sample:
    """The pool at ``time`` seconds into a soak. ``wait`` is the longest since the last sample."""

    time: float
    size: int
    borrowed: int
    waiting: int
    wait: float
    #: Totals so far.
    borrows: int
    errors: int
    violations: int
    completed: int = 0


@dataclass
class Finding:
    """How often one kind of error or violation was seen, and its first message."""

    count: int
    first: str


class Findings(dict[str, Finding]):
    """Findings by kind."""

    def add(self, kind: str, message: str) -> None:
        self.setdefault(kind, Finding(0, message)).count += 1

    @property
    def total(self) -> int:
        return sum(finding.count for finding in self.values())


@dataclass(frozen=True)
class Report:
    """The outcome of a soak. ``str()`` gives a summary, and ``dataclasses.asdict`` plain data."""

    origin: str
    seed: int
    seconds: float
    #: ``stop()`` ended it before its duration was up.
    stopped_early: bool
    #: Calls begun, and those of them that got a connection.
    calls: int
    borrows: int
    #: Loans that ran to their end, with no error or kill.
    completed: int
    #: Completed loans a second.
    goodput: float
    kills: int
    discards: int
    #: Seconds that successful borrows took: ``p50``, ``p90``, ``p99`` and ``max``.
    waits: dict[str, float]
    #: Jain's index of borrows per borrower: 1 when all had equally many. ``None`` under ``rate``.
    fairness: float | None
    errors: dict[str, Finding]
    late_closed: int
    violations: dict[str, Finding]
    #: The pool's own figures, once it was closed.
    stats: Stats
    timeline: list[Sample] = field(repr=False)

    @property
    def ok(self) -> bool:
        """Nothing was violated, and at least one loan completed, so something was tested."""
        return self.completed > 0 and not self.violations

    def __str__(self) -> str:
        stats = self.stats
        waits = ", ".join(f"{name} {wait * 1000:,.2f} ms" for name, wait in self.waits.items())
        rows = {
            "borrows": f"{self.borrows:,} ({self.completed:,} completed)",
            "goodput": f"{self.goodput:,.1f} a second, of {self.calls / self.seconds:,.1f} offered",
            "injected": f"{self.kills:,} kills, {self.discards:,} discards",
            "wait": waits or "none measured",
            "fairness": self.fairness and f"{self.fairness:.3f} (1 is even)",
            "connections": f"{stats.created:,} created, {stats.closed:,} closed,"
            f" {self.late_closed:,} late closed, {stats.connect_failures:,} failed connects",
            "errors": _listing(self.errors),
            "violations": _listing(self.violations),
        }
        early = ", stopped early" if self.stopped_early else ""
        verdict = "FAILED" if self.violations else "INCONCLUSIVE: no loan completed"
        return "\n".join(
            [
                f"Soak of {self.origin} for {self.seconds:.1f} s (seed {self.seed}{early})",
                *(f"  {name:<12} {text}" for name, text in rows.items() if text),
                "PASSED" if self.ok else verdict,
            ]
        )


def _listing(findings: dict[str, Finding]) -> str:
    lines = (f"{found.count:,} x {kind}; first: {found.first}" for kind, found in findings.items())
    return f"\n{'':15}".join(lines) or "none"


class Waits:
    """A histogram of waits, accurate to 2%."""

    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()
        self._longest = 0.0

    def add(self, seconds: float) -> None:
        self._buckets[math.ceil(math.log(max(seconds, _SHORTEST_WAIT), _BUCKET_RATIO))] += 1
        self._longest = max(self._longest, seconds)

    def percentiles(self) -> dict[str, float]:
        if not self._buckets:
            return {}
        return {**{f"p{rank}": self._at(rank) for rank in (50, 90, 99)}, "max": self._longest}

    def _at(self, rank: int) -> float:
        left = self._buckets.total() * rank / 100
        for bucket in sorted(self._buckets):
            left -= self._buckets[bucket]
            if left <= 0:
                break
        return min(_BUCKET_RATIO**bucket, self._longest)


class Timeline:
    """Samples that grow coarser as a soak goes on. Merged ones keep their peaks."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._stride = 1
        self._added = 0

    def add(self, sample: Sample) -> None:
        samples = self.samples
        if self._added % self._stride:
            sample = _merge(samples.pop(), sample)
        elif len(samples) == _MAX_SAMPLES:
            samples[:] = map(_merge, samples[::2], samples[1::2], strict=True)
            self._stride *= 2
        samples.append(sample)
        self._added += 1


def _merge(first: Sample, second: Sample) -> Sample:
    gauges = ("size", "borrowed", "waiting", "wait")
    return replace(second, **{g: max(getattr(first, g), getattr(second, g)) for g in gauges})


def fairness(counts: list[int]) -> float:
    squares = sum(count**2 for count in counts)
    return sum(counts) ** 2 / (len(counts) * squares) if squares else 1.0
