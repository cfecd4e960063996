"""Runs a router as several processes behind the same ports."""
