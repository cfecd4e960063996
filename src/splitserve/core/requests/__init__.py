"""What a client may ask for. Every protocol parses into these types."""
