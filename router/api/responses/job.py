"""One background response, for as long as this router has its lease."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from splitserve.core.errors import (
    AuthenticationError,
    RouterUnavailableError,
    SplitserveError,
    UnavailableError,
)
from splitserve.core.tasks import first_to_end
from splitserve.router.api.responses.archive import Archive, TooLargeError
from splitserve.router.api.responses.intake import Generation
from splitserve.router.api.responses.journal import Journal
from splitserve.router.api.responses.output_items import Event
from splitserve.router.api.responses.reply import failure, failure_of, last_event
from splitserve.router.api.responses.store.port import BEAT_S, Key, Progress, Record, State
from splitserve.router.api.responses.store.records import Checkpoint, read_response, with_end

logger = logging.getLogger(__name__)
# Gives the response's chunks, and puts what they hold on the stack.
Start = Callable[[AsyncExitStack], Awaitable[Generation]]
_MAX_ADOPTIONS = 5
# Another router may not meet these. This one may lack workers, or a tenant that is new.
_OWN_FAULTS = (RouterUnavailableError, AuthenticationError)


class Job:
    def __init__(self, archive: Archive, key: Key, record: Record, journal: Journal) -> None:
        self.key = key
        self.journal = journal
        self.stopped = asyncio.Event()  # it was cancelled, deleted or adopted
        self._archive = archive
        self._record = record
        self._end: tuple[dict[str, Any], list[Event]] | None = None

    async def save(self) -> None:
        progress = self.journal.whole()
        await self._archive.save(self.key, self._record, State.RUNNING, progress)
        self.journal.note_stored(progress)

    def log(self, generation: Generation, token_ids: list[int], events: list[Event]) -> None:
        """Leaves out the events that an earlier router has logged."""
        cursor, journal = generation.cursor, self.journal
        journal.add_tokens(token_ids)
        for event in events:
            if resume_token := cursor.mark():
                journal.add_event(event, Checkpoint(resume_token, cursor.revision, journal.fence))

    async def run(self, start: Start, holds: AsyncExitStack) -> bool:
        """Returns false if it is left for another router."""
        async with holds:
            await first_to_end(self._generate(start, holds), self.stopped.wait())
            if self.stopped.is_set() or not self._end:
                return self.stopped.is_set()
            await self._save_end(*self._end)
            return True

    async def _generate(self, start: Start, holds: AsyncExitStack) -> None:
        generation = None
        try:
            if self.journal.adoptions > _MAX_ADOPTIONS:
                raise UnavailableError(f"{_MAX_ADOPTIONS} routers in a row were lost with it")
            generation = await start(holds)
            async with contextlib.aclosing(generation.chunks):
                await self._follow(generation)
        except Exception as error:
            if not isinstance(error, SplitserveError):
                logger.exception("a background response failed")
            may_pass = self._archive.store.is_shared and self.journal.adoptions < _MAX_ADOPTIONS
            if may_pass and isinstance(error, _OWN_FAULTS):
                return
            if generation:
                self._end = generation.reply.response, generation.reply.fail(error)
            else:
                self._end = read_response(self._record.response).response | failure_of(error), []

    async def _follow(self, generation: Generation) -> None:
        reply, position, logged = generation.reply, 0, len(self.journal.logged_ids())
        async for chunk in generation.chunks:
            events = reply.add(chunk)
            if reply.has_ended:
                self._end = reply.response, events
                continue
            self.log(generation, chunk.token_ids[max(logged - position, 0) :], events)
            position += len(chunk.token_ids)
            self._archive.check_log(self.journal.size)

    async def _save_end(self, response: dict[str, Any], events: list[Event]) -> None:
        try:
            progress = self.journal.ended_by([*events, last_event(response)])
            self._archive.check_log(progress.size)
            await self._insist(response, progress)
        except TooLargeError as error:
            response |= failure(str(error)) | {"output": []}
            progress = self.journal.ended_by([last_event(response)])
            try:
                await self._insist(response, progress)
            except TooLargeError:  # left as it is, it would be adopted again and again
                with contextlib.suppress(UnavailableError):
                    await self._archive.store.delete(self.key)

    async def _insist(self, response: dict[str, Any], progress: Progress) -> None:
        """Nobody may be listening, so the answer is kept until the store takes it."""
        record = with_end(self._record, response, self.journal.has_events)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._archive.limits.ttl_s):
                while True:
                    with contextlib.suppress(UnavailableError):
                        await self._archive.save(self.key, record, State.DONE, progress)
                        return
                    await asyncio.sleep(BEAT_S)
