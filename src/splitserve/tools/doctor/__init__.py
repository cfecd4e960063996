"""Checks this machine's kernels against the reference, with no cluster."""
