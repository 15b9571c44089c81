"""The listener, and the endpoint that Prometheus scrapes."""

import math
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

import gevent
from prometheus_client import REGISTRY, CollectorRegistry, make_wsgi_app

from greenpool.core.events import Event
from greenpool.core.options import check_count
from greenpool.forking import on_fork
from greenpool.hubs import Alarm, weakly
from greenpool.integrations._metrics.bookkeeper import Bookkeeper
from greenpool.integrations.prometheus import workers
from greenpool.integrations.prometheus.endpoints import EndpointGauge
from greenpool.integrations.prometheus.instruments import PrometheusInstruments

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
        try:
            self._instruments = PrometheusInstruments(registry)
            self._endpoints = EndpointGauge(registry, in_files=directory is not None)
        except ValueError as error:
            raise ValueError(
                "this registry has greenpool's metrics already: let all pools share one PoolMetrics"
            ) from error
        claims_file = directory / "greenpool-labels.jsonl" if directory else None
        self._bookkeeper = Bookkeeper(self._instruments, max_origins, claims_file)
        self._forget_alarm()
        on_fork(self, PoolMetrics._forget_alarm)

    def __call__(self, event: Event) -> None:
        self._bookkeeper.record(event)
        # The last alarm may be on the hub of a thread that has ended, or is not running it.
        if monotonic() > self._next_sample + SAMPLE_INTERVAL:
            self._sample()

    def wsgi_app(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        """Answer a scrape with all that is in the registry, summed over every worker."""
        self._sample()
        if self._directory is not None:
            registry = workers.registry_of_all(self._directory, self._registry)
        elif environ.get("wsgi.multiprocess"):
            start_response("500 Internal Server Error", [("Content-Type", "text/plain")])
            return [_ONE_OF_MANY]
        else:
            registry = self._registry
        body: Iterable[bytes] = make_wsgi_app(registry)(environ, start_response)
        return body

    def _sample(self) -> None:
        """Read the gauges, and go on doing so for as long as there is a pool."""
        self._next_sample = -math.inf
        if self._bookkeeper.has_pools():
            self._next_sample = monotonic() + SAMPLE_INTERVAL
            Alarm(gevent.get_hub(), weakly(self._ring)).ring_within(SAMPLE_INTERVAL)
        for labels, figures in self._bookkeeper.gauges().items():
            for name, gauge in self._instruments.gauges.items():
                gauge.labels(*labels).set(figures[name])
        self._endpoints.show(self._bookkeeper.endpoints())

    def _ring(self) -> None:
        # Of several alarms, only the one that was set last carries on.
        if monotonic() > self._next_sample - SAMPLE_INTERVAL / 10:
            self._next_sample = monotonic() + SAMPLE_INTERVAL
            gevent.spawn_raw(self._sample)  # the hub may not wait for prometheus_client's locks

    def _forget_alarm(self) -> None:
        self._next_sample = -math.inf
