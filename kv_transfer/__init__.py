"""Moves KV blocks into and out of a worker's pool: from peers, and to and from lower tiers."""
