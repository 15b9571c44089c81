"""The catalog's metrics, as prometheus_client has them."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from greenpool.integrations._metrics import catalog
from greenpool.integrations._metrics.labels import Labels

_LABELS = ("pool", "origin")


class PrometheusInstruments:
    """Every metric, registered."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.gauges = {
            name: Gauge(
                f"greenpool_{name}", text, _LABELS, registry=registry, multiprocess_mode="livesum"
            )
            for name, text in catalog.GAUGES.items()
        }
        self._counters = {
            name: Counter(f"greenpool_{name}", text, _LABELS, registry=registry)
            for name, text in catalog.COUNTERS.values()
        }
        name, text = catalog.RETIRED
        self._counters[name] = Counter(
            f"greenpool_{name}", text, (*_LABELS, "reason"), registry=registry
        )
        self._histograms = {
            name: Histogram(
                f"greenpool_{name}_seconds",
                text,
                _LABELS,
                registry=registry,
                buckets=catalog.BUCKETS,
            )
            for name, (text, _) in catalog.HISTOGRAMS.items()
        }

    def counter(self, name: str, labels: tuple[str, ...]) -> Callable[[], object]:
        return self._counters[name].labels(*labels).inc

    def histogram(self, name: str, labels: Labels) -> Callable[[float], object]:
        return self._histograms[name].labels(*labels).observe
