"""The planner: a cluster in virtual time, and capacity arithmetic."""
