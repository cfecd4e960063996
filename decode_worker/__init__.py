"""The decode role: pulls a prompt's blocks, then generates."""
