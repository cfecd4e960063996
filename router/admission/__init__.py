"""Decides whether a request may run: keys, quotas and validation."""
