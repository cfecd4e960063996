"""A real Kubernetes of one node, in namespaces of its own. `scripts/in-cluster` starts it."""
