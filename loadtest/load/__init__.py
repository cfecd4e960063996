"""Seeded workloads and replayed traces, from their description to planned requests."""
