"""How the parts of a cluster reach each other: addresses, TLS and gRPC channels."""
