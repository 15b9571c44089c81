"""What the Prometheus and OpenTelemetry listeners share. It imports neither library."""
