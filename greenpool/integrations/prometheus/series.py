"""The metrics, and which event or figure feeds each."""

from __future__ import annotations

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from greenpool.core.events import Event
from greenpool.integrations.prometheus.labels import Labels

_LABELS = ("pool", "origin")
_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_GAUGES = {
    "size": "Open connections.",
    "max_size": "The limit on open and connecting connections.",
    "idle": "Connections that are ready to lend.",
    "borrowed": "Loans that are out.",
    "waiting": "Callers in the queue.",
    "connecting": "Connects in progress.",
}
#: By the kind of event.
_COUNTERS = {
    "borrowed": ("borrows", "Loans begun."),
    "connected": ("created", "Connections made."),
    "connect_failed": ("connect_failures", "Connects that failed or timed out."),
    "timed_out": ("borrow_timeouts", "Borrows that timed out."),
    "rejected": ("rejected", "Borrows that were refused because the queue was full."),
    "late_closed": ("late_closed", "Connections that came after connect_timeout."),
    "reclaimed": ("reclaimed", "Tokens that were dropped without being restored."),
}
#: With the kinds of event that each observes. Without the timeouts, waits would look their best
#: when the pool was at its worst.
_HISTOGRAMS = {
    "wait": ("Time that a borrow took, or took to time out.", ("borrowed", "timed_out")),
    "hold": ("Time from borrow to restore.", ("restored",)),
    "connect": ("Time that a successful connect took.", ("connected",)),
}


class Families:
    """Every metric, registered."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.gauges = {
            name: Gauge(
                f"greenpool_{name}", text, _LABELS, registry=registry, multiprocess_mode="livesum"
            )
            for name, text in _GAUGES.items()
        }
        self.counters = {
            kind: Counter(f"greenpool_{name}", text, _LABELS, registry=registry)
            for kind, (name, text) in _COUNTERS.items()
        }
        self.retired = Counter(
            "greenpool_retired", "Connections retired.", (*_LABELS, "reason"), registry=registry
        )
        self.histograms = {
            kinds: Histogram(
                f"greenpool_{name}_seconds", text, _LABELS, registry=registry, buckets=_BUCKETS
            )
            for name, (text, kinds) in _HISTOGRAMS.items()
        }


class Series:
    """The metrics of one pool name and origin. They start at 0, so ``rate()`` sees a first rise."""

    def __init__(self, families: Families, labels: Labels) -> None:
        self._labels = labels
        self._retired = families.retired
        self._gauges = {name: one.labels(*labels) for name, one in families.gauges.items()}
        self._counters = {kind: one.labels(*labels) for kind, one in families.counters.items()}
        self._histograms = {
            kind: one.labels(*labels)
            for kinds, one in families.histograms.items()
            for kind in kinds
        }

    def record(self, event: Event) -> None:
        if (counter := self._counters.get(event.kind)) is not None:
            counter.inc()
        if (histogram := self._histograms.get(event.kind)) is not None:
            histogram.observe(event.seconds)
        elif event.kind == "retired":
            self._retired.labels(*self._labels, event.reason).inc()

    def show(self, figures: Mapping[str, float]) -> None:
        """Set every gauge. One that ``figures`` lacks is 0."""
        for name, gauge in self._gauges.items():
            gauge.set(figures.get(name, 0))
