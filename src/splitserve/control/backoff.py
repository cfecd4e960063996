"""How long to pause before starting again something that has ended."""

_MAX_BACKOFF_S = 30
_STABLE_S = 30  # one that lived this long is replaced at once


def next_backoff_s(backoff_s: float, lived_s: float, was_drained: bool) -> float:
    """The pause before a process is replaced, given the pause before it was started."""
    return 0.1 if was_drained or lived_s > _STABLE_S else min(2 * backoff_s + 0.1, _MAX_BACKOFF_S)
