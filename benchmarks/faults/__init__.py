"""The same faults against greenpool and its peers: ``python -m benchmarks.faults``."""
