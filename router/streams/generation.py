"""A sequence of tokens that some worker is continuing, and the one way to start or resume it."""

import asyncio
import time

from splitserve.router.admission.validation import ValidRequest
from splitserve.router.routing.assignment import Assignment
from splitserve.router.routing.candidates import Bounds
from splitserve.router.routing.dispatch import Booker
from splitserve.router.streams.retries import Retries
from splitserve.router.workers.connection import WorkerConnection
from splitserve.v1.decode_pb2 import Job, JobStart
from splitserve.v1.score_pb2 import Score


class Generation:
    """Tokens are taken in as they arrive, whether or not its client reads them."""

    def __init__(self, request: ValidRequest, changed: asyncio.Event, choice: int = 0) -> None:
        self.request = request
        self.changed = changed
        self.token_ids: list[int] = []
        self.scores: list[Score] = []
        self.max_tokens = max(request.max_tokens, 1)
        self.parks = False  # whether its worker keeps its blocks, for heirs, until `close`
        self.finish_reason: str | None = None
        self.booking: Assignment | None = None  # of the latest attempt
        self.running = False
        self.first_start: tuple[Assignment, JobStart] | None = None
        self.cached_tokens = len(request.prompt_ids)  # that no attempt has computed
        self.retries = Retries(request)
        self.notes: list[str] = []  # of the workers that it has left
        self._choice = choice
        self._job_id = 0
        self._failure: Exception | None = None
        self._scout: Generation | None = None
        self._scouted_blocks: int | None = None  # that it had when its scout ended

    async def keep_running(self, dispatcher: Booker, parent: "Generation | None") -> None:
        """A parent has computed all but this one's last token. It starts where those blocks are."""
        if self.finish_reason:
            return
        if self.running:
            assert self.booking
            if self.booking.decode.draining and self.booking.started:
                self._move(dispatcher, self.booking.decode)
            return
        if self._failure:
            raise self._failure
        await self.retries.begin_try(dispatcher.suspects, not (self.booking or parent))
        request, sampling = self.request, self.request.sampling
        token_ids = request.prompt_ids + self.token_ids
        job = Job(score_prompt=sampling.scores_prompt and not (parent or self.token_ids))
        booking, home = None, parent.booking if parent and not self.booking else None
        if home and home.decode.draining:
            booking = dispatcher.book_move(request, token_ids, home.decode)
        if parent and home and home.decode.alive and not booking:
            booking = dispatcher.book_beside(home, request, len(token_ids))
            job.parent_id = parent._job_id
        self._submit(booking or await self._book(dispatcher, parent, not job.score_prompt), job)

    def close(self) -> None:
        """Free whatever a worker still holds for it."""
        self.stop()
        self.parks = False

    def stop(self) -> None:
        """End this attempt. `keep_running` makes another."""
        if self.booking and (self.running or self.parks):
            self.booking.decode.cancel(self._job_id)
            self.booking.decode.release(self)
        self._settle()

    def on_start(self, start: JobStart) -> None:
        assert self.booking
        self.booking.start()
        self._release_sources()
        self.first_start = self.first_start or (self.booking, start)
        self.cached_tokens = min(self.cached_tokens, start.cached_tokens)

    def on_score(self, score: Score) -> None:
        self.scores.append(score)

    def on_token(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        if self.running:
            self.request.ticket.quota.spent_tokens += 1
        stop_token = token_id in self.request.stop_token_ids
        if stop_token or len(self.token_ids) >= self.max_tokens:
            self.finish_reason = "stop" if stop_token else "length"
            self._settle()
        self.retries.note_token(is_last=bool(self.finish_reason))

    def on_lost(self, link: WorkerConnection, cause: str) -> None:
        """Of a source too, for which the decode worker would otherwise wait out its timeout."""
        if not self.running:
            return
        assert self.booking
        self.request.ticket.losses += 1
        self.notes.append(f"resumed after {link.info.id} {cause}")
        if link in (self.booking.decode, self.booking.computer):
            self.retries.note_loss(self.booking, link, cause)
            if link is not self.booking.decode:  # which has begun the prompt itself
                self.request.ticket.refuge = self.booking.decode.info.boot_id
        self.stop()
        self.changed.set()

    def on_error(self, error: Exception) -> None:
        self._failure, self.finish_reason = error, None
        self.stop()
        self.changed.set()

    async def _book(
        self, dispatcher: Booker, parent: "Generation | None", cacheable: bool
    ) -> Assignment:
        """An answer is wholly one revision's, and a request that may crash workers keeps to one."""
        request, is_suspect = self.request, self.retries.is_suspect
        first = self.first_start or (parent and parent.first_start)
        revision = first[0].decode.revision if first else None
        bounds = Bounds(
            revision, request.ticket.refuge if is_suspect else "", self.retries.may_hand_off
        )
        booking = await dispatcher.book(
            request, request.prompt_ids + self.token_ids, cacheable, bounds
        )
        if is_suspect:
            request.ticket.refuge = booking.decode.info.boot_id
        return booking

    def _submit(self, booking: Assignment, job: Job) -> None:
        request = self.request
        job.MergeFrom(request.job)
        job.token_ids.extend(request.prompt_ids + self.token_ids)
        job.prompt_tokens, job.max_tokens = len(request.prompt_ids), self.max_tokens
        job.choice, job.parks = self._choice, self.parks
        job.origin.request_id = request.ticket.request_id
        if not (request.sampling.use_beam_search and self.token_ids):  # or each token has a span
            job.origin.traceparent = request.ticket.traceparent
        if source := booking.source():
            job.source.CopyFrom(source)
        if (deadline_s := request.ticket.deadline_s) is not None:
            job.timeout_ms = (deadline_s - time.monotonic()) * 1e3
            job.claim.slack_ms = job.timeout_ms - booking.service_ms
        if self.token_ids:  # a stream is waiting
            job.claim.slack_ms = 0
        self.booking, self.running = booking, True
        self._job_id = booking.decode.submit(job, self)
        for link in (booking.decode, *booking.sources):
            link.hold(self)

    def _move(self, dispatcher: Booker, origin: WorkerConnection) -> None:
        """It goes on while a scout gets its blocks to a peer, and follows as it begins a block.

        So it pauses only for the few blocks that are newer, and has one token to compute.
        """
        prompt_ids, scout, size = self.request.prompt_ids, self._scout, origin.worker.block_size
        token_ids = prompt_ids + self.token_ids
        blocks = (len(token_ids) - 1) // size
        if not scout or not scout.booking or not scout.booking.decode.takes_work:
            self._dismiss_scout()
            token_ids = token_ids[: max(blocks * size + 1, len(prompt_ids))]
            if booking := dispatcher.book_move(self.request, token_ids, origin):
                self._scout = scout = Generation(self.request, self.changed, self._choice)
                scout.token_ids, scout.parks = token_ids[len(prompt_ids) :], True
                scout.max_tokens = len(scout.token_ids) + 1
                scout._submit(booking, Job())
        elif self._scouted_blocks is None:
            self._scouted_blocks = None if scout.running else blocks
        elif blocks > self._scouted_blocks:
            booking = dispatcher.book_move(self.request, token_ids, origin, scout.booking.decode)
            assert booking
            self.stop()
            self.notes.append(f"moved from {origin.info.id}, which was draining")
            self._submit(booking, Job())

    def _dismiss_scout(self) -> None:
        if self._scout:
            self._scout.close()
        self._scout = self._scouted_blocks = None

    def _release_sources(self) -> None:
        for link in self.booking.sources if self.booking else ():
            link.release(self)

    def _settle(self) -> None:
        self.retries.end_try()
        self._dismiss_scout()
        if self.booking and self.running:
            self.running = False
            self._release_sources()
            self.booking.decode.forget(self._job_id)
            if not self.parks:
                self.booking.decode.release(self)
            self.booking.end(self.request.prompt_ids, self.token_ids, self.request.cache_salt)
