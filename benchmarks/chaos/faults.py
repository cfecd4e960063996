"""Does harm to a local cluster from outside: by signals, cuts, and its admin route."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import aiohttp

from benchmarks.cpu.servers import call
from splitserve.core.errors import SplitserveError

Worker = dict[str, Any]
_RECOVERY_S = 300


class Saboteur:
    def __init__(self, http: aiohttp.ClientSession, admin_token: str = "") -> None:
        self._token = admin_token
        self._http = http
        self._harmed: set[int] = set()  # the status may still call these ready

    async def wait_for(self, condition: Callable[[list[Worker]], bool], what: str) -> list[Worker]:
        """The condition is given the workers that are ready."""
        deadline_s = time.monotonic() + _RECOVERY_S
        while True:
            listed = (await call(self._http, "/admin/status", key=self._token))["workers"]
            ready = [w for w in listed if w["state"] == "ready" and w["pid"] not in self._harmed]
            if condition(ready):
                return ready
            if time.monotonic() > deadline_s:
                raise SplitserveError(f"after {_RECOVERY_S} s the cluster is not {what}: {listed}")
            await asyncio.sleep(0.1)

    def kill(self, worker: Worker) -> None:
        self._harmed.add(worker["pid"])
        os.kill(worker["pid"], signal.SIGKILL)

    async def drain(self, worker: Worker, by_signal: bool) -> None:
        self._harmed.add(worker["pid"])
        if by_signal:
            return os.kill(worker["pid"], signal.SIGTERM)
        await call(self._http, "/admin/drain", {"worker": worker["id"]}, self._token)

    async def freeze(self, worker: Worker, duration_s: float) -> None:
        await self.sustain(frozen(worker), duration_s, [worker])

    async def sustain(
        self, harm: AbstractContextManager[None], duration_s: float, victims: Sequence[Worker] = ()
    ) -> None:
        """The victims do not count as ready meanwhile."""
        self._harmed |= (pids := {worker["pid"] for worker in victims})
        try:
            with harm:
                await asyncio.sleep(duration_s)
        finally:
            self._harmed -= pids


@contextlib.contextmanager
def frozen(worker: Worker) -> Iterator[None]:
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker["pid"], signal.SIGCONT)
