"""What a router reports: metrics, request logs, spans and recorded traces."""
