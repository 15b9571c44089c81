"""Which pools have been heard from, and which series each one feeds."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from greenpool.balancing import EndpointHealth
from greenpool.core.events import Event, EventSource
from greenpool.forking import on_fork
from greenpool.integrations._metrics import catalog
from greenpool.integrations._metrics.labels import (
    EndpointLabels,
    LabelLimits,
    Labels,
    count_endpoints,
)
from greenpool.locking import native_lock


class Instruments(Protocol):
    """A metrics library's counters and histograms, by their names in the catalog."""

    def counter(self, name: str, labels: tuple[str, ...]) -> Callable[[], object]:
        """Begin a series at 0, so that its first rise is seen. Return what adds 1 to it."""

    def histogram(self, name: str, labels: Labels) -> Callable[[float], object]:
        """Return what observes a time."""


class Series:
    """The counters and histograms of one pool name and origin."""

    def __init__(self, instruments: Instruments, labels: Labels) -> None:
        self.labels = labels
        self._instruments = instruments
        self._counters = {
            kind: instruments.counter(name, labels) for kind, (name, _) in catalog.COUNTERS.items()
        }
        self._histograms = {
            kind: instruments.histogram(name, labels)
            for name, (_, kinds) in catalog.HISTOGRAMS.items()
            for kind in kinds
        }

    def record(self, event: Event) -> None:
        if (count := self._counters.get(event.kind)) is not None:
            count()
        if (observe := self._histograms.get(event.kind)) is not None:
            observe(event.seconds)
        elif event.kind == "retired":
            self._instruments.counter("retired", (*self.labels, str(event.reason)))()


class Bookkeeper:
    """Records events, and reads gauges, under bounded labels. Any thread may call it."""

    def __init__(
        self, instruments: Instruments, max_origins: float, claims_file: Path | None = None
    ) -> None:
        self._instruments = instruments
        self._limits = LabelLimits(max_origins, claims_file)
        self._series: dict[Labels, Series] = {}
        self._pools: WeakKeyDictionary[EventSource, Series] = WeakKeyDictionary()
        self._renew_lock()
        on_fork(self, Bookkeeper._renew_lock)

    def record(self, event: Event) -> None:
        (self._pools.get(event.source) or self._add_pool(event)).record(event)

    def has_pools(self) -> bool:
        return bool(self._live_pools())

    def gauges(self) -> dict[Labels, Counter[str]]:
        """Return each gauge's sum for every series. Those whose pools have gone are 0."""
        pools = self._live_pools()
        totals: dict[Labels, Counter[str]] = {labels: Counter() for labels in list(self._series)}
        for pool, series in pools:
            stats = pool.stats()
            figures: dict[str, Any] = {name: getattr(stats, name, 0) for name in catalog.GAUGES}
            figures["max_size"] = 0 if pool.closed else pool.max_size
            totals[series.labels].update(figures)
        return totals

    def endpoints(self) -> Counter[EndpointLabels]:
        """Return how many pools find each endpoint in each state."""
        found: dict[Labels, list[EndpointHealth]] = {}
        for pool, series in self._live_pools():
            found.setdefault(series.labels, []).extend(pool.endpoints())
        counts: Counter[EndpointLabels] = Counter()
        for labels, endpoints in found.items():
            counts.update(count_endpoints(labels, endpoints))
        return counts

    def _live_pools(self) -> list[tuple[EventSource, Series]]:
        with self._lock:
            pools = list(self._pools.items())
        return [(pool, series) for pool, series in pools if not pool.closed or pool.stats().size]

    def _add_pool(self, event: Event) -> Series:
        with self._lock:
            labels = self._limits.labels_for(event.name, event.origin)
        # The library's own locks may yield, which nothing may do under a native lock.
        series = self._series.get(labels) or self._series.setdefault(
            labels, Series(self._instruments, labels)
        )
        with self._lock:
            self._pools[event.source] = series
        return series

    def _renew_lock(self) -> None:
        #: Guards ``_limits`` and changes to ``_pools``.
        self._lock = native_lock()
