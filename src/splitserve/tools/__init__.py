"""The operator's tools: planner, monitor, doctor, audit and quality."""
