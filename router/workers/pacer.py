"""Lets a busy router send fewer, longer chunks instead of falling behind its workers.

Sending a chunk costs several times more than taking in a token.
"""

import asyncio
import time

_LARGE_BATCH = 32  # fewer streams are never held
_BUSY_SHARE = 0.6  # of the time since streams were last woken
_MAX_INTERVAL_S = 0.05


class Pacer:
    def __init__(self) -> None:
        self.held: dict[asyncio.Event, None] = {}  # of the streams that have new tokens
        self._woken_s = self._busy_at_wake_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def release(self) -> None:
        """Wake the held streams, now or as soon as the event loop has had some rest."""
        if self._timer:
            self._timer.cancel()
        busy_s = time.thread_time() - self._busy_at_wake_s
        wait_s = self._woken_s + min(busy_s / _BUSY_SHARE, _MAX_INTERVAL_S) - time.monotonic()
        if wait_s > 0 and len(self.held) >= _LARGE_BATCH:
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._wake)
        else:
            self._wake()

    def _wake(self) -> None:
        self._woken_s, self._busy_at_wake_s = time.monotonic(), time.thread_time()
        for changed in self.held:
            changed.set()
        self.held.clear()
