"""Reads a `vllm serve` command line as our settings."""
