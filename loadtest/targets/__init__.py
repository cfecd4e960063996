"""The servers that load can be sent to."""
