"""Wakes streams a few at a time, so that a round of the event loop stays short under any load.

gRPC's server takes in only one call every few rounds. New requests over HTTP, and
first tokens also wait for a round at each stage. A stream that waits here only gets a longer chunk.
"""

import asyncio
from collections import OrderedDict

_STREAMS_A_ROUND = 4


class WakeQueue:
    def __init__(self) -> None:
        self._waiting = OrderedDict[asyncio.Event, None]()
        self._woken = 0  # in this round

    def wake(self, changed: asyncio.Event) -> None:
        if self._woken >= _STREAMS_A_ROUND:
            self._waiting[changed] = None
            return
        if not self._woken:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._woken += 1
        changed.set()

    def _next_round(self) -> None:
        self._woken = 0
        for _ in range(min(len(self._waiting), _STREAMS_A_ROUND)):
            self.wake(self._waiting.popitem(last=False)[0])
