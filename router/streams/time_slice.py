"""Keeps one request's long stretch of work from holding the event loop."""

import asyncio
import time

_TURN_S = (
    0.002  # another stream's token needs a few rounds of the loop, and waits this long in each
)


class TimeSlice:
    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._ends_s = time.monotonic() + _TURN_S

    async def pass_if_over(self) -> None:
        if time.monotonic() > self._ends_s:
            await asyncio.sleep(0)
            self.begin()
