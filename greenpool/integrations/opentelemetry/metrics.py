"""A listener that turns pools' events and figures into OpenTelemetry metrics."""

from collections.abc import Callable
from functools import partial

from opentelemetry.metrics import CallbackOptions, Meter, MeterProvider, Observation, get_meter

from greenpool.core.events import Event
from greenpool.core.options import check_count
from greenpool.integrations._metrics import catalog
from greenpool.integrations._metrics.bookkeeper import Bookkeeper
from greenpool.integrations._metrics.labels import Labels


class PoolMetrics:
    """Make one for the process, and give it to any number of pools as their ``listener``.

    Each pool name has series for its first ``max_origins`` origins, and one more for the rest.
    """

    def __init__(
        self, *, meter_provider: MeterProvider | None = None, max_origins: int | float = 50
    ) -> None:
        check_count("max_origins", max_origins, least=1)
        meter = get_meter("greenpool", meter_provider=meter_provider)
        self._bookkeeper = Bookkeeper(_Instruments(meter), max_origins)
        for name, text in catalog.GAUGES.items():
            # An up-down counter, unlike a gauge, may be summed over processes.
            meter.create_observable_up_down_counter(
                f"greenpool.{name}", [partial(self._observe, name)], description=text
            )
        name, text = catalog.ENDPOINTS
        meter.create_observable_up_down_counter(
            f"greenpool.{name}", [self._observe_endpoints], description=text
        )

    def __call__(self, event: Event) -> None:
        self._bookkeeper.record(event)

    def _observe(self, name: str, options: CallbackOptions) -> list[Observation]:
        return [
            Observation(figures[name], _attributes(labels))
            for labels, figures in self._bookkeeper.gauges().items()
        ]

    def _observe_endpoints(self, options: CallbackOptions) -> list[Observation]:
        return [
            Observation(count, dict(zip(catalog.ENDPOINT_LABELS, labels, strict=True)))
            for labels, count in self._bookkeeper.endpoints().items()
        ]


class _Instruments:
    def __init__(self, meter: Meter) -> None:
        self._counters = {
            name: meter.create_counter(f"greenpool.{name}", description=text)
            for name, text in (*catalog.COUNTERS.values(), catalog.RETIRED)
        }
        self._histograms = {
            name: meter.create_histogram(
                f"greenpool.{name}", "s", text, explicit_bucket_boundaries_advisory=catalog.BUCKETS
            )
            for name, (text, _) in catalog.HISTOGRAMS.items()
        }

    def counter(self, name: str, labels: tuple[str, ...]) -> Callable[[], object]:
        add, attributes = self._counters[name].add, _attributes(labels)
        add(0, attributes)
        return partial(add, 1, attributes)

    def histogram(self, name: str, labels: Labels) -> Callable[[float], object]:
        return partial(self._histograms[name].record, attributes=_attributes(labels))


def _attributes(labels: tuple[str, ...]) -> dict[str, str]:
    return dict(zip(("pool", "origin", "reason"), labels, strict=False))
