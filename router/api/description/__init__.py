"""The routes that say what this server is: its release, and its HTTP API as OpenAPI."""
