"""What a router's metrics say of its cluster. It does no I/O."""
