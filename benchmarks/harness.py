"""What a suite measures with.

A suite is a module in ``benchmarks/suites`` with a docstring and a ``run()`` that yields what
``compare`` and ``measure`` return. It gets a process of its own, which is monkey-patched first
unless the module's name ends in ``_unpatched``.
"""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import gevent

Contender = Callable[[], int]
"""Does one batch of work, checks the results, and returns how many operations it did."""


@dataclass
class Settings:
    quick: bool = False
    only: str = ""


settings = Settings()
_started = 0.0


@dataclass(frozen=True)
class Row:
    """A comparison has a ``peer`` and may have a ``target``; a measurement may have a ``limit``."""

    work: str
    cost: float
    unit: str
    peers: dict[str, float] = field(default_factory=dict)
    peer: str | None = None
    target: float | None = None
    limit: float | None = None
    #: It is one of the few that the chart shows.
    headline: bool = False

    @property
    def ratio(self) -> float | None:
        """How many times faster than the peer greenpool is."""
        if self.peer is None:
            return None
        ratio = self.peers[self.peer] / self.cost
        return 1 / ratio if self.unit.endswith("/s") else ratio  # a rate, not a cost

    @property
    def met(self) -> bool | None:
        if self.limit is not None:
            return self.cost <= self.limit
        if self.target is None or self.ratio is None:
            return None
        return self.ratio >= self.target


def wanted(work: str) -> bool:
    """Whether ``--only`` selects ``work``."""
    return settings.only.lower() in work.lower()


def scaled(count: int) -> int:
    """A batch size: ``count``, or a tenth of it under ``--quick``."""
    return max(1, count // 10) if settings.quick else count


def compare(
    work: str,
    ours: Contender,
    peers: Mapping[str, Contender],
    *,
    target: float | None = None,
    rounds: int = 7,
    against: str | None = None,
    headline: bool = False,
) -> Row | None:
    """Compare median CPU time per operation, or return None if ``work`` is not wanted.

    ``target`` is the least ratio that passes: 1 for "never slower", 0.5 for "at most twice the
    cost". The ratio is to the fastest peer, unless ``against`` names another. A ``headline``
    row is what ordinary programs do, and is drawn in the chart.
    """
    if not peers or (against is not None and against not in peers):
        raise ValueError(f"{work}: cannot compare against {against or 'nobody'}: {list(peers)}")
    if not wanted(work):
        return None
    contenders = [ours, *peers.values()]
    for warm_up in contenders:
        warm_up()
    samples: list[list[float]] = [[] for _ in contenders]
    for first in range(min(rounds, 3) if settings.quick else rounds):
        # Each round starts with the next contender, so that drift favours nobody.
        for step in range(len(contenders)):
            turn = (first + step) % len(contenders)
            samples[turn].append(_microseconds_per_operation(contenders[turn]))
    cost, *medians = map(statistics.median, samples)
    costs = dict(zip(peers, medians, strict=True))
    peer = against or min(costs, key=costs.__getitem__)
    return Row(work, cost, "µs", costs, peer, target, headline=headline)


def measure(
    work: str, take: Callable[[], float], unit: str, *, limit: float | None = None
) -> Row | None:
    """Report what ``take()`` returns, such as memory used, or None if ``work`` is not wanted."""
    return Row(work, take(), unit, limit=limit) if wanted(work) else None


def concurrently(greenlets: int, total: int, operation: Callable[[int], object]) -> int:
    """Share ``operation(0)`` to ``operation(total - 1)`` among greenlets, and return ``total``.

    The first error ends the batch and is raised.
    """

    def do_share(first: int) -> None:
        for number in range(first, total, greenlets):
            operation(number)

    workers = [gevent.spawn(do_share, first) for first in range(greenlets)]
    try:
        gevent.joinall(workers, raise_error=True)
    finally:
        gevent.killall(workers)
    return total


def restart_clock() -> None:
    """Call this from a contender to leave out what it has done so far, such as connecting."""
    global _started
    gc.collect()  # Nobody pays for another's garbage.
    _started = time.process_time()


def _microseconds_per_operation(contender: Contender) -> float:
    restart_clock()
    operations = contender()
    return (time.process_time() - _started) * 1e6 / operations
