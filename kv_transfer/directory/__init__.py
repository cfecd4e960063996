"""The prefix directory in Redis. It holds hints only: losing it costs hit rate."""
