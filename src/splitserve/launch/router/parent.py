"""Keeps a router's processes running, and tells each when to listen. No request passes here."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Container, Iterator

from splitserve.config import Config
from splitserve.control.children import next_backoff_s
from splitserve.core.errors import StartupError
from splitserve.core.tasks import first_to_end
from splitserve.launch.router.process import RouterProcess
from splitserve.router.processes.link import LinkError
from splitserve.router.processes.siblings import Assignment
from splitserve.router.telemetry.catalog import render
from splitserve.router.telemetry.merged_metrics import MergedMetrics
from splitserve.router.telemetry.recorder import begin_trace
from splitserve.rpc.network import reserved_port

logger = logging.getLogger(__name__)
_COLLECT_S, _RENDER_S = 2, 20
_REAP_S = 5


@contextlib.contextmanager
def router_parent(config: Config, count: int) -> Iterator["RouterParent"]:
    with (
        reserved_port(config.host, config.http_port, "--http-port") as http_port,
        reserved_port(config.host, config.grpc_port, "--grpc-port") as grpc_port,
    ):
        settled = {"http_port": http_port, "grpc_port": grpc_port, "api_server_count": count}
        settled["max_connections"] = math.ceil(config.max_connections / count)
        yield RouterParent(config.model_copy(update=settled), count)


class RouterParent:
    def __init__(self, config: Config, count: int) -> None:
        self.config, self._count = config, count
        self._trace_origin = begin_trace(config.record_trace) if config.record_trace else None
        self._processes: list[RouterProcess] = []  # the oldest first
        self._loaded, self._started = asyncio.Event(), asyncio.Event()  # one has; all have
        self._draining = asyncio.Event()
        self._was_ready = False
        self._metrics = MergedMetrics()
        self._scraping = asyncio.Lock()

    async def serve(self, on_started: Callable[[], None], draining: asyncio.Event) -> None:
        """Runs until cancelled or drained. A process that cannot start at first ends them all."""
        self._draining = draining

        async def announce() -> None:
            await self._started.wait()
            on_started()

        async def drain() -> None:
            await draining.wait()
            self._loaded.set()  # or those that wait for the first would never end
            for process in self._processes:
                process.stop(signal.SIGTERM)

        try:
            async with asyncio.TaskGroup() as group:
                chores = [group.create_task(job()) for job in (announce, drain, self._reap_orphans)]
                await asyncio.wait([group.create_task(self._keep(n)) for n in range(self._count)])
                for chore in chores:
                    chore.cancel()
        except* StartupError as errors:
            raise errors.exceptions[0] from None

    async def _keep(self, number: int) -> None:
        if number:  # so that only one downloads the tokenizer, or finds it broken
            await self._loaded.wait()
        backoff_s = 0.0
        while not self._draining.is_set():
            began_s = time.monotonic()
            assignment = Assignment(self.config, self._trace_origin, self._was_ready)
            process = RouterProcess(number, assignment, self._note_change, self._scrape)
            status = await self._run(process)
            if self._draining.is_set():
                return
            ending = f"it ended with status {status}"
            if not self._started.is_set():
                raise StartupError(process.failure or f"a router process did not start: {ending}")
            logger.warning("replacing router process %d: %s", number, process.failure or ending)
            was_drained = not (status or process.failure)
            backoff_s = next_backoff_s(backoff_s, time.monotonic() - began_s, was_drained)
            await first_to_end(asyncio.sleep(backoff_s), self._draining.wait())

    async def _run(self, process: RouterProcess) -> int:
        self._processes.append(process)
        try:
            return await process.run()
        finally:
            self._processes.remove(process)
            self._metrics.note_end(process.number)
            self._note_change()

    def _note_change(self) -> None:
        loaded = {each: each.link for each in self._processes if each.link}
        if loaded:
            self._loaded.set()
        if sum(each.is_listening for each in loaded) == self._count:
            self._started.set()
        for process, link in loaded.items():
            if not process.is_invited and self._may_listen(process, len(loaded)):
                process.is_invited = True
                link.tell("listen")
        listening = [each.is_ready for each in loaded if each.is_listening]
        is_ready = self._started.is_set() and bool(listening) and all(listening)
        self._was_ready |= is_ready
        for link in loaded.values():
            link.tell("note_ready", is_ready)

    def _may_listen(self, process: RouterProcess, loaded: int) -> bool:
        """The first ones begin together, so that early connections spread too.

        A replacement takes no connection that a sibling could serve better.
        """
        if self._draining.is_set():
            return False
        if not self._started.is_set():
            return loaded == self._count
        return process.is_ready or not any(each.is_invited for each in self._processes)

    async def _scrape(self) -> bytes:
        """A process that is late counts with its last values."""
        async with self._scraping:
            processes = [each for each in self._processes if each.is_listening]
            answered = await asyncio.gather(*map(self._collect, processes))
            text = render(self._metrics.collect())
            # From the oldest: each hears a worker at other moments, so counters could go back.
            for process, has_answered in zip(processes, answered, strict=True):
                if has_answered and process.link:
                    with contextlib.suppress(LinkError):
                        return text + bytes(await process.link.call("render_workers", _RENDER_S))
            return text

    async def _collect(self, process: RouterProcess) -> bool:
        assert process.link
        with contextlib.suppress(LinkError):
            families = await process.link.call("collect", _COLLECT_S)
            if process in self._processes:
                self._metrics.update(process.number, families)
                return True
        return False

    async def _reap_orphans(self) -> None:
        """A container's first process inherits the grammar compiler of one that was killed."""
        while os.getpid() == 1:
            await asyncio.sleep(_REAP_S)
            _reap_one({each.pid for each in self._processes})


def _reap_one(spared: Container[int | None]) -> None:
    with contextlib.suppress(ChildProcessError):
        found = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if found and found.si_pid not in spared:
            os.waitid(os.P_PID, found.si_pid, os.WEXITED)
