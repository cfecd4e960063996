"""The CPU path: Numba kernels over packed weights, replayed from a table without the GIL."""
