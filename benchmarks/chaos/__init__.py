"""Mixed requests under seeded faults, each checked against its undisturbed answer."""
