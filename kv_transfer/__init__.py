"""Moves blocks between pools. It knows buffers and peers, not requests."""
