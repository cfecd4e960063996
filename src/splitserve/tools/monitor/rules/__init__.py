"""The diagnoses. Each takes a window and goals, and yields findings."""
