"""Times the GPU path against the limits of the card. See docs/gpu.md."""
