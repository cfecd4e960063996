"""Takes up the background responses of routers that have died, frozen or stopped."""

import asyncio
import contextlib
import logging
import math
import time
from contextlib import AsyncExitStack
from functools import partial

from splitserve.core.errors import (
    InvalidRequestError,
    OverloadedError,
    ResumedElsewhereError,
    SplitserveError,
    UnavailableError,
)
from splitserve.core.tasks import restart_on_error
from splitserve.router.admission.keys import AdmittedTenant
from splitserve.router.api.responses.archive import Archive
from splitserve.router.api.responses.background import Background
from splitserve.router.api.responses.intake import Generation, Intake
from splitserve.router.api.responses.job import Job
from splitserve.router.api.responses.journal import Journal
from splitserve.router.api.responses.requests import read_request
from splitserve.router.api.responses.store.port import BEAT_S, Orphan
from splitserve.router.api.responses.store.records import read_response
from splitserve.router.core import Router
from splitserve.router.streams.cursor import KnownOutput
from splitserve.router.telemetry.reporter import Call

logger = logging.getLogger(__name__)
_AT_ONCE = 8  # so that the routers share a dead one's responses
_LOOKS_PER_LEASE = 5
_LONGEST_PAUSE_S = 1.0


class Adoption:
    def __init__(
        self, router: Router, archive: Archive, intake: Intake, background: Background
    ) -> None:
        self._router = router
        self._archive = archive
        self._intake = intake
        self._background = background

    @restart_on_error
    async def watch(self) -> None:
        """While Redis is away, every lease runs out. So after a gap, owners get time to renew."""
        router, store, lease_s = self._router, self._archive.store, self._archive.limits.lease_s
        pause_s = min(lease_s / _LOOKS_PER_LEASE, _LONGEST_PAUSE_S)
        heard_s = trusts_s = -math.inf
        while not router.is_draining:
            if (now_s := time.monotonic()) - heard_s > lease_s / 2:
                trusts_s = now_s + lease_s
            orphans = []
            with contextlib.suppress(UnavailableError):
                # It would take back what it has just released, and use up that one's adoptions.
                stands_back = now_s - self._background.released_s < lease_s
                most = _AT_ONCE if router.registry.takes_work and not stands_back else 0
                orphans = await store.adopt(most, only_released=now_s < trusts_s)
                heard_s = now_s
            for orphan in orphans:
                self._adopt(orphan)
            await asyncio.sleep(BEAT_S if orphans else pause_s)

    def _adopt(self, orphan: Orphan) -> None:
        key, record, progress = orphan
        try:
            journal = Journal(progress, read_response(record.response).is_streamed)
        except UnavailableError:  # its format is a later release's, whose routers will take it
            return
        logger.info("adopted the background response %s", key.response_id)
        job = Job(self._archive, key, record, journal)
        self._background.run(job, partial(self._start, job, record.request), AsyncExitStack())

    async def _start(self, job: Job, body: bytes, holds: AsyncExitStack) -> Generation:
        """It was admitted once, so a quota delays it and does not fail it."""
        while True:
            try:
                async with AsyncExitStack() as attempt:
                    generation = await self._resume(job, body, attempt)
                    holds.push_async_exit(attempt.pop_all())
                    return generation
            except OverloadedError as error:
                await asyncio.sleep(error.retry_after_s)
            except ResumedElsewhereError:  # by a router that thawed, and whose lease has gone
                raise
            except InvalidRequestError as error:
                cause = str(error).partition("; ")[0]  # without the advice to a resuming client
                problem = f"its router was lost, and no other can go on with it, because {cause}"
                raise SplitserveError(f"{problem}; send the request again") from None

    async def _resume(self, job: Job, body: bytes, holds: AsyncExitStack) -> Generation:
        router, checkpoint = self._router, job.journal.checkpoint
        admission = router.admit(AdmittedTenant(job.key.tenant), call=Call.mint("resp", {}))
        context = holds.enter_context(admission)
        asked = await router.read(context, body, read_request)
        known = KnownOutput(job.journal.logged_ids(), checkpoint.revision)
        generation = await self._intake.accept(asked, context, checkpoint.resume_token, known)
        holds.push_async_callback(generation.chunks.aclose)
        job.log(generation, [], generation.reply.begin())
        return generation
