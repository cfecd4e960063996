"""Runs jobs together, in the background, in threads, and in slices that share the event loop."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0
Result = TypeVar("Result")
# Another stream's token needs a few rounds of the loop, and waits this long in each.
_TURN_S = 0.002


async def first_to_end(*jobs: Awaitable[object]) -> None:
    """Runs the jobs until one ends. It then cancels the others, and raises what that one raised."""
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


def restart_on_error(
    job: Callable[Arguments, Awaitable[None]],
) -> Callable[Arguments, Coroutine[Any, Any, None]]:
    """Decorates a job that nobody awaits, which an error would otherwise end unseen."""

    @functools.wraps(job)
    async def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        loop, pause_s = asyncio.get_running_loop(), 0.0
        while True:
            began_s = loop.time()
            try:
                return await job(*args, **kwargs)
            except Exception:
                logger.exception("%s failed, and starts again", job.__qualname__)
            is_repeated = loop.time() - began_s < _LONGEST_PAUSE_S
            pause_s = 2 * pause_s if is_repeated else 0
            pause_s = min(max(pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s)

    return run


async def in_thread(work: Callable[[], Result]) -> Result:
    """A thread cannot be cancelled, so a cancelled caller keeps its limits until it ends."""
    thread = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.gather(thread, return_exceptions=True)
        raise


class TimeSlice:
    """Keeps one request's long stretch of work from holding the event loop."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._ends_s = time.monotonic() + _TURN_S

    async def pass_if_over(self) -> None:
        if time.monotonic() > self._ends_s:
            await asyncio.sleep(0)
            self.begin()
