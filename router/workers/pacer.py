"""Lets a busy router send fewer, longer chunks instead of falling behind its workers.

A message from a worker and a chunk to a client each cost many times more than a token in them.
So the workers are asked to hold this router's tokens, and to send them in runs.
"""

import contextlib
import time
from pathlib import Path

MAX_HOLD_MS = 50
_STEP_MS = 10
_MANY_STREAMS = 32  # holding fewer would save little
_BUSY_SHARE, _CALM_SHARE = 0.6, 0.4  # of the event loop's time
_SCHEDULING = Path("/proc/thread-self/schedstat")


def busy_s() -> float:
    """For how long this thread has had work. That includes its waits for a core."""
    with contextlib.suppress(OSError):  # some kernels and sandboxes do not tell
        return time.thread_time() + int(_SCHEDULING.read_bytes().split()[1]) / 1e9
    return time.thread_time()


def next_hold_ms(hold_ms: int, busy_share: float, streams: int) -> int:
    """It rises fast and falls slowly, since falling behind delays tokens more than holding does."""
    if streams < _MANY_STREAMS:
        return 0
    if busy_share > _BUSY_SHARE:
        return min(2 * hold_ms + 2 * _STEP_MS, MAX_HOLD_MS)
    return max(hold_ms - _STEP_MS, 0) if busy_share < _CALM_SHARE else hold_ms
