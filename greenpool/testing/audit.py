"""The promises of a pool as a whole, checked from outside. Nothing here yields."""

import math
from collections import OrderedDict
from dataclasses import dataclass, fields
from time import monotonic
from typing import Any

from gevent import get_hub, getcurrent

from greenpool.core.connection import ConnectionMaker
from greenpool.core.options import Options
from greenpool.core.stats import Stats
from greenpool.testing.report import Findings
from greenpool.testing.watched import WatchedConnection, WatchedMaker

#: Seconds between inspections.
TICK = 0.05
#: Inspections in a row that must find a passing state before it counts as stuck. Counting them,
#: and not seconds, keeps a stalled machine from being taken for a stalled pool.
_PATIENCE = 20
#: The pool starts a connection's clock a moment after the audit does.
_CLOCK_SLACK = 0.1
#: The share of ``max_lifetime`` that jitter leaves to a connection at least.
_SHORTEST_LIFE = 0.9
_GAUGES = ("size", "idle", "borrowed", "waiting", "connecting")
_COUNTERS = [field.name for field in fields(Stats) if field.name not in _GAUGES]


@dataclass
class _Wait:
    since: float
    #: It was granted a connection that was dead or not ready, so others rightly got theirs first.
    had_setback: bool = False
    was_overtaken: bool = False


class Audit:
    """Compares what borrowers and the maker see with what the pool promises and reports."""

    def __init__(self, maker: ConnectionMaker[Any], options: Options) -> None:
        self._options = options
        self.began = monotonic()
        self.violations = Findings()
        #: What the pool must be given in place of ``maker``.
        self.maker = WatchedMaker(maker, options.connect_timeout, self.violate)
        self.maker.on_setback = self._excuse
        self._waits: OrderedDict[Any, _Wait] = OrderedDict()
        self._streaks: dict[tuple[str, object], int] = {}
        self._last = Stats()
        self._in_strict_order = True
        #: Waiters who were overtaken when that was allowed. The pool must have counted each.
        self._overtaken = 0

    def violate(self, kind: str, detail: str) -> None:
        self.violations.add(kind, f"at {monotonic() - self.began:.2f} s: {detail}")

    def allow_passing_over(self) -> None:
        """A caller has given up or told its deadline, so the pool may find that some are late."""
        self._in_strict_order = self._options.load_test

    def begin_wait(self) -> None:
        self._waits[getcurrent()] = _Wait(monotonic())

    def end_wait(self, connection: WatchedConnection | None) -> None:
        """The current greenlet's borrow has ended, with ``connection`` or with an error."""
        oldest = next(iter(self._waits))
        since = self._waits.pop(getcurrent()).since
        if connection is None:
            return
        if oldest is not getcurrent():
            # It may have been served already, and be about to wake.
            get_hub().loop.run_callback(self._check_served, oldest, self._waits[oldest])
        # Room on a shared connection may have been granted just before it was retired.
        if connection.retired_at < (since if connection.capacity > 1 else math.inf):
            self.violate("a retired connection was lent", str(connection))
        if since > connection.made_at + self._options.max_lifetime + _CLOCK_SLACK:
            self.violate("an expired connection was lent", str(connection))
        if len(self.maker.open) > self._options.max_size:
            kept = sum(other.was_lent and not other.closed for other in self.maker.open)
            if kept > self._options.max_size:
                self.violate("max_size was exceeded", f"{kept} connections were in service")

    def inspect(self, stats: Stats) -> None:
        """Check the pool's figures. To be called every ``TICK``."""
        options, maker = self._options, self.maker
        loans = sum(connection.loans for connection in maker.open)
        beginning = sum(connection.getting_ready for connection in maker.open)
        if stats.size + stats.connecting > options.max_size:
            self.violate("max_size was exceeded", str(stats))
        if not loans <= stats.borrowed <= loans + beginning or stats.waiting > len(self._waits):
            self.violate("the statistics are wrong", f"{loans} loans are out, but {stats}")
        if any(getattr(stats, name) < getattr(self._last, name) for name in _COUNTERS):
            self.violate("a counter fell", f"from {self._last} to {stats}")
        if self._overtaken > stats.passed_over:
            self.violate("a waiter was overtaken", "the pool did not count it as passed over")
            self._overtaken = stats.passed_over
        self._last = stats
        self._streaks = {key: self._streaks.get(key, 0) + 1 for key in self._suspicions(stats)}
        for (kind, _), streak in self._streaks.items():
            if streak == _PATIENCE:
                self.violate(kind, str(stats))

    def conclude(self, stats: Stats) -> None:
        """Check that nothing is left, once the borrowers have gone and the pool is closed."""
        for connection in self.maker.open:
            self.violate("a connection was never closed", str(connection))
        if stats.borrowed or stats.waiting or stats.reclaimed:
            self.violate("a loan or a waiter was lost", str(stats))

    def _suspicions(self, stats: Stats) -> list[tuple[str, object]]:
        """Return what is wrong only if it lasts, each with what must stay the same meanwhile."""
        options, maker = self._options, self.maker
        found: list[tuple[str, object]] = [
            ("a late connection was left open", c) for c in maker.open if c.late and not c.closed
        ]
        if len(maker.open) + len(maker.connecting) > 2 * options.max_size:
            found.append(("late connects piled up", None))
        if stats.waiting and not stats.connecting and len(maker.open) < options.max_size:
            found.append(("callers waited while a slot was free", maker.connects))
        if stats.waiting and stats.idle > sum(connection.pinging for connection in maker.open):
            found.append(("callers waited while a connection was idle", stats.borrows))
        oldest = next(iter(self._waits.values()), None)
        if oldest is not None and monotonic() > oldest.since + options.borrow_timeout:
            found.append(("a borrow outlasted its timeout", oldest.since))
        return found

    def _grant_may_be_void(self, wait: _Wait) -> bool:
        """Say whether a shared connection was retired, perhaps with room granted to this waiter."""
        old = monotonic() - self._options.max_lifetime * _SHORTEST_LIFE
        return self.maker.shared_closed_at >= wait.since or any(
            shared.retired_at < math.inf or shared.made_at < old or not shared.max_borrowers
            for shared in self.maker.open
            if shared.capacity > 1
        )

    def _excuse(self) -> None:
        if wait := self._waits.get(getcurrent()):
            wait.had_setback = True

    def _check_served(self, greenlet: Any, wait: _Wait) -> None:
        if self._waits.get(greenlet) is not wait or wait.had_setback or wait.was_overtaken:
            return
        if self._grant_may_be_void(wait):
            return
        wait.was_overtaken = True
        if self._in_strict_order:
            waited = monotonic() - wait.since
            self.violate("a waiter was overtaken", f"it had waited for {waited:.3f} s")
        else:
            self._overtaken += 1
