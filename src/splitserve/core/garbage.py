"""Sets how often Python looks for cyclic garbage."""

import gc

_ALLOCATIONS = 50_000  # between two collections; Python's default is 700


def collect_seldom() -> None:
    """Or an import, a large request body or a step of many streams sets off full collections."""
    gc.set_threshold(_ALLOCATIONS)
