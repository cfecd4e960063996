"""The CPU benchmark behind docs/performance.md: `python -m benchmarks.cpu`."""
