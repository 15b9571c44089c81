"""A listener that turns pools' events and figures into Prometheus metrics."""

from greenpool.integrations import needs

with needs("prometheus-client", extra="prometheus"):
    import prometheus_client  # noqa: F401

from greenpool.integrations.prometheus.metrics import PoolMetrics

__all__ = ["PoolMetrics"]
