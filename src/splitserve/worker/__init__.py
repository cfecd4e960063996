"""The process that hosts an engine in a role."""
