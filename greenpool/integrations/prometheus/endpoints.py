"""The gauge of endpoints' health, whose series come and go with their addresses."""

from collections import Counter

from prometheus_client import CollectorRegistry, Gauge, Metric

from greenpool.integrations._metrics import catalog
from greenpool.integrations._metrics.labels import OTHER, EndpointLabels

#: A worker's file keeps every series that it has ever had, so it may have only this many. Half
#: are kept for unhealthy endpoints, which a name with ever new addresses would crowd out.
MAX_EVER = 2000

_NAME = f"greenpool_{catalog.ENDPOINTS[0]}"


class EndpointGauge:
    """``in_files``: it is in multiprocess mode, where a series can be set to 0 but not removed."""

    def __init__(self, registry: CollectorRegistry, in_files: bool) -> None:
        self._gauge = Gauge(
            _NAME,
            catalog.ENDPOINTS[1],
            catalog.ENDPOINT_LABELS,
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._in_files = in_files
        self._shown: Counter[EndpointLabels] = Counter()
        self._ever: set[EndpointLabels] = set()

    def show(self, counts: Counter[EndpointLabels]) -> None:
        """Make these the only series."""
        shown: Counter[EndpointLabels] = Counter()
        for labels, count in counts.items():
            shown[self._admit(labels) if self._in_files else labels] += count
        before, self._shown = self._shown, shown
        for labels in before.keys() - shown.keys():
            if self._in_files:
                self._gauge.labels(*labels).set(0)
            else:
                self._gauge.remove(*labels)
        for labels, count in shown.items():
            self._gauge.labels(*labels).set(count)

    def _admit(self, labels: EndpointLabels) -> EndpointLabels:
        name, origin, _, state = labels
        if len(self._ever) < (MAX_EVER // 2 if state == "healthy" else MAX_EVER):
            self._ever.add(labels)
        return labels if labels in self._ever else (name, origin, OTHER, state)


def drop_ended_series(metric: Metric) -> None:
    """Take out of a scrape the series that workers could only set to 0."""
    if metric.name == _NAME:
        metric.samples = [sample for sample in metric.samples if sample.value]
