"""Runs responses that go on without their clients, and keeps their leases and logs in the store."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack

from splitserve.core.errors import UnavailableError
from splitserve.core.tasks import restart_on_error
from splitserve.router.api.responses.archive import Archive, TooLargeError
from splitserve.router.api.responses.intake import Generation
from splitserve.router.api.responses.job import Job, Start
from splitserve.router.api.responses.journal import Journal
from splitserve.router.api.responses.requests import ResponseRequest
from splitserve.router.api.responses.store.port import BATCH_BYTES, BEAT_S, Key, Progress, State
from splitserve.router.api.responses.store.records import write_record
from splitserve.router.core import Router


class Background:
    def __init__(self, router: Router, archive: Archive) -> None:
        self.released_s = -math.inf  # when it last left a response for another router
        self._router = router
        self._archive = archive
        self._jobs: dict[Key, Job] = {}
        self._beating: asyncio.Task[None] | None = None

    async def begin(
        self, asked: ResponseRequest, generation: Generation, holds: AsyncExitStack
    ) -> None:
        """Once the response is stored, its job takes over what the request `holds`."""
        reply, has_events = generation.reply, asked.options.stream
        record = write_record(reply.response, generation.input_items, asked.body, has_events)
        job = Job(self._archive, generation.key, record, Journal(Progress(), has_events))
        job.log(generation, [], reply.begin())
        await job.save()

        async def start(_: AsyncExitStack) -> Generation:
            return generation

        self.run(job, start, holds.pop_all())

    def run(self, job: Job, start: Start, holds: AsyncExitStack) -> None:
        if earlier := self._jobs.get(job.key):  # whose lease this router let run out
            earlier.stopped.set()
        self._jobs[job.key] = job
        self._router.detach(self._run(job, start, holds))
        if not self._beating or self._beating.done():
            self._beating = self._router.detach(self._beat())

    async def _run(self, job: Job, start: Start, holds: AsyncExitStack) -> None:
        try:
            is_settled = await job.run(start, holds)
        finally:
            if self._jobs.get(job.key) is job:
                del self._jobs[job.key]
        if not is_settled:
            self.released_s = time.monotonic()
            with contextlib.suppress(UnavailableError):  # the lease then ends by itself
                await self._archive.store.release(job.key, job.journal.fence)

    @restart_on_error
    async def _beat(self) -> None:
        """One write renews every lease, adds to every log, and tells which jobs must stop."""
        while self._jobs:
            with contextlib.suppress(UnavailableError):
                for batch in self._batches():
                    await self._renew(batch)
            await asyncio.sleep(BEAT_S)

    def _batches(self) -> Iterator[dict[Job, Progress]]:
        batch, size = dict[Job, Progress](), 0
        for job in list(self._jobs.values()):
            if self._jobs.get(job.key) is job:
                batch[job] = job.journal.unstored()
                size += batch[job].size
            if size > BATCH_BYTES:
                yield batch
                batch, size = {}, 0
        if batch:
            yield batch

    async def _renew(self, batch: dict[Job, Progress]) -> None:
        states = await self._archive.store.renew({job.key: batch[job] for job in batch})
        for (job, progress), state in zip(batch.items(), states, strict=True):
            if state == State.RUNNING:
                job.journal.note_stored(progress)
            elif state != State.MISSING:
                job.stopped.set()
            else:
                with contextlib.suppress(TooLargeError):
                    await job.save()
