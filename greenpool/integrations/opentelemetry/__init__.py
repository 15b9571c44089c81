"""OpenTelemetry spans for a client's requests, and metrics for pools."""

from greenpool.integrations import needs

with needs("opentelemetry-api", extra="opentelemetry"):
    import opentelemetry.trace  # noqa: F401

from greenpool.integrations.opentelemetry.metrics import PoolMetrics
from greenpool.integrations.opentelemetry.tracing import Tracing

__all__ = ["PoolMetrics", "Tracing"]
