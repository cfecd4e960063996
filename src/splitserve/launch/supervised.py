"""A child process that is started again when it ends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from subprocess import Popen

from splitserve.control.backoff import next_backoff_s

logger = logging.getLogger(__name__)
_POLL_S = 0.1


class Supervised:
    """Use it on the main thread: Linux ends a child with the thread that started it."""

    def __init__(
        self, name: str, start: Callable[[], contextlib.AbstractContextManager[Popen[bytes]]]
    ) -> None:
        self._name, self._start = name, start
        self._running = contextlib.ExitStack()
        self.process = self._running.enter_context(start())

    async def keep_running(self) -> None:
        backoff_s = 0.0
        while True:
            began_s = time.monotonic()
            status = await ended(self.process)
            logger.warning("restarting %s: it ended with status %d", self._name, status)
            backoff_s = next_backoff_s(backoff_s, time.monotonic() - began_s, not status)
            await asyncio.sleep(backoff_s)
            self._running.close()
            self.process = self._running.enter_context(self._start())

    def close(self) -> None:
        self._running.close()


async def ended(process: Popen[bytes]) -> int:
    """Gives its exit status."""
    while (status := process.poll()) is None:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    return status
