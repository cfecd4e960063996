"""The back end of the general path: plain torch operations, on the CPU or a GPU."""
