"""Runs responses that go on without their clients. The store is all that they share."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack

from splitserve.core.errors import SplitserveError, UnavailableError
from splitserve.core.tasks import first_to_end, restart_on_error
from splitserve.router.api.responses.archive import Archive, TooLargeError
from splitserve.router.api.responses.foreground import Generation
from splitserve.router.api.responses.reply import failure
from splitserve.router.api.responses.store.port import Key, State
from splitserve.router.core import Router

logger = logging.getLogger(__name__)
_BEAT_S = 0.25
_STOPPED = (State.CANCELLED, State.DELETED)


class Job:
    def __init__(self, archive: Archive, generation: Generation, patience_s: float) -> None:
        self.key = Key(generation.tenant, generation.reply.id)
        self.stopped = asyncio.Event()
        self.listener: Callable[[bytes], None] | None = None  # gets events, and b"" after the last
        self._archive = archive
        self._generation = generation
        self._reply = generation.reply
        self._patience_s = patience_s
        self._closing = b""  # the events that wait until the response is stored

    async def save(self) -> State:
        generation = self._generation
        return await self._archive.save(
            generation.tenant, self._reply.response, generation.input_items
        )

    async def run(self) -> None:
        reply = self._reply
        self._tell(reply.begin())
        try:
            await first_to_end(self._generate(), self.stopped.wait())
            await self._generation.chunks.aclose()
            if self.stopped.is_set() or await self._save_end() in _STOPPED:
                self._closing += reply.cancel()
            self._tell(self._closing + reply.last_event())
        finally:
            if self.listener:
                self.listener(b"")

    async def _generate(self) -> None:
        try:
            async for chunk in self._generation.chunks:
                events = self._reply.add(chunk)
                if self._reply.has_ended:
                    self._closing = events
                else:
                    self._tell(events)
        except Exception as error:
            if not isinstance(error, SplitserveError):
                logger.exception("a background response failed")
            self._closing += self._reply.fail(error)

    async def _save_end(self) -> State:
        """Nobody may be listening, so the answer is kept until the store takes it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience_s):
                while True:
                    try:
                        return await self.save()
                    except TooLargeError as error:
                        if not self._reply.response["output"]:
                            break
                        self._reply.response |= failure(str(error)) | {"output": []}
                    except UnavailableError:
                        await asyncio.sleep(_BEAT_S)
        return State.MISSING

    def _tell(self, events: bytes) -> None:
        if self.listener and events:
            self.listener(events)


class Background:
    def __init__(self, router: Router, archive: Archive) -> None:
        self._router = router
        self._archive = archive
        self._jobs: dict[Key, Job] = {}
        self._beating: asyncio.Task[None] | None = None

    async def start(self, generation: Generation, holds: AsyncExitStack) -> Job:
        """Once the response is stored, the job takes over what the request `holds`."""
        job = Job(self._archive, generation, self._router.config.response_ttl_s)
        await job.save()
        self._jobs[job.key] = job
        self._router.detach(self._run(job, holds.pop_all()))
        if not self._beating or self._beating.done():
            self._beating = self._router.detach(self._beat())
        return job

    async def _run(self, job: Job, holds: AsyncExitStack) -> None:
        try:
            async with holds:
                await job.run()
        finally:
            del self._jobs[job.key]

    @restart_on_error
    async def _beat(self) -> None:
        """Shows other routers that the jobs live, and learns which of them have been stopped."""
        while jobs := list(self._jobs.values()):
            with contextlib.suppress(UnavailableError):
                states = await self._archive.store.renew([job.key for job in jobs])
                for job, state in zip(jobs, states, strict=True):
                    if state in _STOPPED:
                        job.stopped.set()
                    elif state == State.MISSING:  # Redis has lost it
                        with contextlib.suppress(TooLargeError):
                            await job.save()
            await asyncio.sleep(_BEAT_S)
