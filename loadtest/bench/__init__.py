"""The CPU benchmark behind docs/performance.md: `python -m splitserve.loadtest.bench`."""
