"""Where responses are kept: in Redis, or without one in the router's memory."""
