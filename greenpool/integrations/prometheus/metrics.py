"""The listener, and the endpoint that Prometheus scrapes."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import gevent
from prometheus_client import REGISTRY, CollectorRegistry, make_wsgi_app

from greenpool.core.events import Event, EventSource
from greenpool.core.hubs import Alarm, native_lock
from greenpool.core.options import check_count
from greenpool.forking import on_fork
from greenpool.integrations.prometheus import workers
from greenpool.integrations.prometheus.labels import Labels, Roll
from greenpool.integrations.prometheus.series import Families, Series

#: Seconds between readings of the gauges. They cannot follow events: a stuck pool has none.
SAMPLE_INTERVAL = 1.0

_ONE_OF_MANY = (
    "This server has several processes, and each would report only its own figures."
    f" Set {workers.VARIABLE} to an empty directory before starting it.\n"
).encode()


class PoolMetrics:
    """Make one for the process, and give it to any number of pools as their ``listener``.

    Each pool name has series for its first ``max_origins`` origins, and one more for the rest.
    """

    def __init__(
        self, *, registry: CollectorRegistry = REGISTRY, max_origins: int | float = 50
    ) -> None:
        check_count("max_origins", max_origins, least=1)
        self._registry = registry
        self._directory = directory = workers.shared_directory()
        self._roll = Roll(max_origins, directory / "greenpool-labels.jsonl" if directory else None)
        try:
            self._families = Families(registry)
        except ValueError as error:
            raise ValueError(
                "this registry has greenpool's metrics already: let all pools share one PoolMetrics"
            ) from error
        self._series: dict[Labels, Series] = {}
        self._pools: WeakKeyDictionary[EventSource, Series] = WeakKeyDictionary()
        self._start_afresh()
        on_fork(self, PoolMetrics._start_afresh)

    def __call__(self, event: Event) -> None:
        (self._pools.get(event.source) or self._meet(event)).record(event)
        # The last alarm may be on the hub of a thread that has ended, or is not running it.
        if monotonic() > self._next_sample + SAMPLE_INTERVAL:
            self._sample()

    def wsgi_app(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        """Answer a scrape with all that is in the registry, or in every worker's."""
        self._sample()
        if self._directory is not None:
            registry = workers.registry_of_all(self._directory)
        elif environ.get("wsgi.multiprocess"):
            start_response("500 Internal Server Error", [("Content-Type", "text/plain")])
            return [_ONE_OF_MANY]
        else:
            registry = self._registry
        body: Iterable[bytes] = make_wsgi_app(registry)(environ, start_response)
        return body

    def _meet(self, event: Event) -> Series:
        with self._lock:
            labels = self._roll.labels_for(event.name, event.origin)
        series = self._series.get(labels) or self._series.setdefault(
            labels, Series(self._families, labels)
        )
        with self._lock:
            self._pools[event.source] = series
        return series

    def _sample(self) -> None:
        """Read the gauges, and go on doing so for as long as there is a pool."""
        with self._lock:
            pools = [(pool, series) for pool, series in self._pools.items() if not _is_over(pool)]
        self._next_sample = monotonic() + SAMPLE_INTERVAL if pools else -math.inf
        if pools:
            Alarm(gevent.get_hub(), self._ring).ring_within(SAMPLE_INTERVAL)
        totals: dict[Series, Counter[str]] = defaultdict(Counter)
        for pool, series in pools:
            stats = pool.stats()
            figures: dict[str, Any] = {
                "size": stats.size,
                "max_size": 0 if pool.closed else pool.max_size,
                "idle": stats.idle,
                "borrowed": stats.borrowed,
                "waiting": stats.waiting,
                "connecting": stats.connecting,
            }
            totals[series].update(figures)
        for series in list(self._series.values()):
            series.show(totals[series])

    def _ring(self) -> None:
        # Of several alarms, only the one that was set last carries on.
        if monotonic() > self._next_sample - SAMPLE_INTERVAL / 10:
            self._next_sample = monotonic() + SAMPLE_INTERVAL
            gevent.spawn_raw(self._sample)  # the hub may not wait for prometheus_client's locks

    def _start_afresh(self) -> None:
        #: Guards ``_roll`` and changes to ``_pools``.
        self._lock = native_lock()
        self._next_sample = -math.inf


def _is_over(pool: EventSource) -> bool:
    return pool.closed and not pool.stats().size
