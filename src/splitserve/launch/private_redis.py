"""A Redis that only this user's processes can reach."""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from splitserve.control.children import Supervised, child
from splitserve.core.errors import StartupError
from splitserve.core.stall_watchdog import watch_for_stall
from splitserve.core.tasks import first_to_end
from splitserve.kv_transfer.directory.check import check_redis

logger = logging.getLogger(__name__)
_CHECKS = 10  # in the time for which Redis may be silent


class PrivateRedis:
    def __init__(self, url: str, server: Supervised) -> None:
        self.url, self._server = url, server

    async def keep_running(self, silence_s: float) -> None:
        """Restarts Redis if it ends or is silent for so long. That loses stored responses."""
        answers = 0

        async def ask() -> None:
            nonlocal answers
            while True:
                if (await check_redis(self.url)).status == "ok":
                    answers += 1
                await asyncio.sleep(silence_s / _CHECKS)

        async def kill_if_silent() -> None:
            while True:
                await watch_for_stall(lambda: (answers, self._server.process), lambda: silence_s)
                if self._server.process.poll() is None:
                    logger.warning("Redis has not answered for %g s", silence_s)
                    self._server.process.kill()

        await first_to_end(self._server.keep_running(), ask(), kill_if_silent())


@contextlib.contextmanager
def supervised_redis(program: str, folder: Path | None = None) -> Iterator[PrivateRedis]:
    """Listens on a socket in a private folder, so that there is no port to collide on."""
    with tempfile.TemporaryDirectory(prefix="splitserve-", dir="/tmp") as own:
        socket = Path(folder or own, "redis.sock")
        command = [program, "--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", own]
        with contextlib.closing(Supervised("Redis", lambda: child(command))) as server:
            while not socket.exists():
                if server.process.poll() is not None:
                    raise StartupError(f"{program} ended with status {server.process.returncode}")
                time.sleep(0.01)
            yield PrivateRedis(f"unix://{socket}", server)


@contextlib.contextmanager
def private_redis(program: str, folder: Path | None = None) -> Iterator[str]:
    """Gives the URL of one that is never restarted."""
    with supervised_redis(program, folder) as redis:
        yield redis.url
