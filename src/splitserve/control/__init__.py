"""Keeps workers alive on Ray, and runs a whole cluster on one machine."""
