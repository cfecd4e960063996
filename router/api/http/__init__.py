"""What every HTTP protocol shares: connections, bodies, errors and request ids."""
