"""Writes into held blocks from outside the engine. None can be cancelled, only left behind."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from splitserve.worker.context import WorkerContext

Result = TypeVar("Result")
_RELOAD_BLOCKS = 32  # under one deadline


class Writes:
    """One after another. Their blocks may be freed only `when_quiet`."""

    def __init__(self, host: WorkerContext) -> None:
        self._host = host
        self._last: asyncio.Task[Any] | None = None

    async def wait(self, write: Coroutine[Any, Any, Result]) -> Result:
        self._last = task = asyncio.create_task(write)
        await asyncio.wait([task], timeout=self._host.peer_timeout_s)
        if not task.done():
            raise TimeoutError
        return task.result()

    async def reload(self, hashes: list[bytes], blocks: list[int]) -> list[str]:
        """The tier of each block, up to the first that none has."""
        tiers: list[str] = []
        for start in range(0, len(blocks), _RELOAD_BLOCKS):
            if len(tiers) == start:
                part = slice(start, start + _RELOAD_BLOCKS)
                reload = asyncio.to_thread(self._host.tiers.reload, hashes[part], blocks[part])
                tiers += await self.wait(reload)
        return tiers

    def when_quiet(self, callback: Callable[[], None]) -> None:
        if self._last and not self._last.done():
            self._last.add_done_callback(lambda _: self.when_quiet(callback))
            return
        if self._last and not self._last.cancelled():
            self._last.exception()  # nobody else is left to look at it
        callback()
