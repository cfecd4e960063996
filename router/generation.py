"""A sequence of tokens that some worker is continuing, and the one way to start or resume it."""

import asyncio

from splitserve.errors import InvalidRequestError, UnavailableError
from splitserve.router.booking import Booking
from splitserve.router.dispatch import Dispatcher
from splitserve.router.validation import ValidRequest
from splitserve.v1.decode_pb2 import Job, JobStart
from splitserve.v1.score_pb2 import Score

_MAX_LOSSES = 3  # so that a request that kills workers cannot kill them all


class Generation:
    """Tokens are taken in as they arrive, so that a client that does not read holds no worker."""

    def __init__(self, request: ValidRequest, changed: asyncio.Event, choice: int = 0) -> None:
        self.request = request
        self.changed = changed
        self.token_ids: list[int] = []
        self.scores: list[Score] = []
        self.max_tokens = max(request.max_tokens, 1)
        self.parks = False  # whether its worker keeps its blocks, for heirs, until `close`
        self.finish_reason: str | None = None
        self.booking: Booking | None = None  # of the latest attempt
        self.running = False
        self.first_start: tuple[Booking, JobStart] | None = None
        self.cached_tokens = len(request.prompt_ids)  # that no attempt has computed
        self.losses: list[str] = []
        self._choice = choice
        self._job_id = 0
        self._failure: str | None = None

    async def keep_running(self, dispatcher: Dispatcher, parent: "Generation | None") -> None:
        """A parent has computed all but this one's last token. It starts where those blocks are."""
        if self.running or self.finish_reason:
            return
        if self._failure:
            raise InvalidRequestError(self._failure)
        if len(self.losses) >= _MAX_LOSSES:
            raise UnavailableError(f"the request was given up: {'; '.join(self.losses)}")
        request, sampling = self.request, self.request.sampling
        token_ids = request.prompt_ids + self.token_ids
        job = Job(
            token_ids=token_ids,
            prompt_tokens=len(request.prompt_ids),
            max_tokens=self.max_tokens,
            choice=self._choice,
            parks=self.parks,
            score_prompt=sampling.echo and sampling.logprobs and not (parent or self.token_ids),
        )
        job.MergeFrom(request.job)
        if not self.booking and parent and parent.booking and parent.booking.decode.alive:
            booking = dispatcher.book_beside(parent.booking, request, len(token_ids))
            job.parent_id = parent._job_id
        else:
            booking = await dispatcher.book(request, token_ids, cacheable=not job.score_prompt)
        if source := booking.source():
            job.source.CopyFrom(source)
        self.booking, self.running = booking, True
        self._job_id = booking.decode.submit(job, self)

    def close(self) -> None:
        """Free whatever a worker still holds for it."""
        if self.booking and (self.running or self.parks):
            self.booking.decode.cancel(self._job_id)
        self.parks = False
        self._settle()

    def on_start(self, start: JobStart) -> None:
        assert self.booking
        self.booking.start()
        self.first_start = self.first_start or (self.booking, start)
        self.cached_tokens = min(self.cached_tokens, start.cached_tokens)

    def on_score(self, score: Score) -> None:
        self.scores.append(score)

    def on_token(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        stop_token = token_id in self.request.stop_token_ids
        if stop_token or len(self.token_ids) >= self.max_tokens:
            self.finish_reason = "stop" if stop_token else "length"
            self._settle()

    def on_lost(self, cause: str) -> None:
        assert self.booking
        self.losses.append(f"{self.booking.decode.info.id} {cause}")
        self._settle()
        self.changed.set()

    def on_failed(self, cause: str) -> None:
        self._failure = cause
        self._settle()
        self.changed.set()

    def _settle(self) -> None:
        if self.booking and self.running:
            self.running = False
            self.booking.decode.forget(self._job_id)
            self.booking.end(self.request.prompt_ids, self.token_ids)
