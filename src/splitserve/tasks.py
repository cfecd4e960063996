"""Runs jobs that stand and fall together."""

import asyncio
from collections.abc import Awaitable


async def first_to_end(*jobs: Awaitable[object]) -> None:
    """Cancels the others and waits for them, and raises what the first raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        if not task.cancelled():
            task.result()
