"""Checks the GPU path and times it against the card's limits. See docs/gpu.md."""
