"""Benchmarks and the chaos run. They run from a checkout, and are not in the wheel."""
