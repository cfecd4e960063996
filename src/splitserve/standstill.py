"""Notices that something has stopped making progress."""

import asyncio
from collections.abc import Callable

FATAL_TIMEOUTS = 10  # a worker that stands still for so many liveness timeouts is replaced
_TICK_S = 0.25


async def standstill(progress: Callable[[], object], limit_s: Callable[[], float]) -> None:
    """Returns once `progress` has given one value for `limit_s`.

    It counts its own turns, not the clock, so a stall of this process is not blamed on another.
    """
    seen, ticks = progress(), 0
    while not ticks or ticks * _TICK_S < limit_s():
        await asyncio.sleep(_TICK_S)
        before, seen = seen, progress()
        ticks = ticks + 1 if seen == before else 0
