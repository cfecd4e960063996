"""What every HTTP protocol shares: connections, bodies, errors, the probes and the metrics."""
