"""The one way to talk to Redis: a single server, a primary behind Sentinels, or a cluster."""
