"""Compares kernels with the reference on made-up data, for the doctor and for a worker's start."""
