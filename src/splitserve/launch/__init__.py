"""Runs a whole cluster on one machine."""
