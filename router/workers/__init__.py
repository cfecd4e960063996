"""The router's connections to the workers."""
