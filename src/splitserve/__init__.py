"""Serve language models with prefill and decode on separate workers."""
