"""The GPU path: cuBLAS through torch, Triton for the rest, and CUDA graphs for small steps."""
