"""Notices that something has stopped making progress."""

import asyncio
from collections.abc import Callable

FATAL_TIMEOUTS = 10  # a worker that is stalled for so many liveness timeouts is replaced
TICK_S = 0.25


async def watch_for_stall(
    progress: Callable[[], object],
    limit_s: Callable[[], float],
    weight: Callable[[], float] = lambda: 1,
) -> None:
    """Returns once `progress` has given one value for `limit_s`.

    It counts its own turns, not the clock, so a stall of this process is not blamed on another.
    `weight` tells how much of the last turn counts: less than 1 if there was an excuse.
    """
    seen = progress()
    stalled_s = allowed_s = 0.0
    while not stalled_s or stalled_s < allowed_s:
        await asyncio.sleep(TICK_S)
        allowed_s = limit_s()  # first, since another thread may shorten it as it makes progress
        latest = progress()
        stalled_s = stalled_s + TICK_S * weight() if latest == seen else 0
        seen = latest
