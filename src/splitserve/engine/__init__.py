"""The inference engine that every worker runs, whatever its role."""
