"""Benchmarks beside greenpool's peers. Run them with ``python -m benchmarks``."""
