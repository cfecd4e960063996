"""One of a request's answers: its tokens so far, and the worker that is continuing them."""

import asyncio

from splitserve.outputs import Chunk
from splitserve.router.detokenizer import Detokenizer
from splitserve.router.dispatch import Booking
from splitserve.router.validation import ValidRequest
from splitserve.v1.decode_pb2 import Job, JobStart, Peer


class Answer:
    """Tokens are taken in as they arrive, so that a client that does not read holds no worker."""

    def __init__(
        self, request: ValidRequest, index: int, detokenizer: Detokenizer, changed: asyncio.Event
    ) -> None:
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.booking: Booking | None = None  # of the latest attempt
        self.running = False
        self.first_start: tuple[Booking, JobStart] | None = None
        self.cached_tokens = len(request.prompt_ids)  # that no attempt has computed
        self.losses: list[str] = []
        self._request = request
        self._index = index
        self._detokenizer = detokenizer
        self.changed = changed
        self._job_id = 0
        self._unsent_text = ""
        self._sent_tokens = 0

    def start(self, booking: Booking) -> None:
        """Begin, or resume: a worker needs only the parameters and the tokens so far."""
        request, prefill = self._request, booking.prefill
        job = Job(
            token_ids=request.prompt_ids + self.token_ids,
            prompt_tokens=len(request.prompt_ids),
            max_tokens=request.max_tokens,
            min_tokens=request.min_tokens,
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            seed=request.seed,
            choice=self._index,
            stop_token_ids=request.stop_token_ids,
        )
        if prefill:
            peer = Peer(id=prefill.info.id, boot_id=prefill.info.boot_id, address=prefill.address)
            job.prefill.CopyFrom(peer)
        self.booking, self.running = booking, True
        self._job_id = booking.decode.submit(job, self)

    def stop(self, cancel: bool = True) -> None:
        if self.booking and self.running:
            self.running = False
            self.booking.decode.end(self._job_id, cancel)
            self.booking.prompt.settle()
            self.booking.output.settle()

    def take_chunk(self) -> Chunk | None:
        if self._sent_tokens == len(self.token_ids):
            return None
        chunk = Chunk(
            text=self._unsent_text,
            token_ids=self.token_ids[self._sent_tokens :],
            index=self._index,
            finish_reason=self.finish_reason,
        )
        self._unsent_text, self._sent_tokens = "", len(self.token_ids)
        return chunk

    def on_start(self, start: JobStart) -> None:
        assert self.booking
        self.booking.prompt.settle()
        self.first_start = self.first_start or (self.booking, start)
        self.cached_tokens = min(self.cached_tokens, start.cached_tokens)

    def on_token(self, token_id: int) -> None:
        request, text = self._request, self._detokenizer
        self.token_ids.append(token_id)
        stop_token = token_id in request.stop_token_ids
        if not stop_token:
            self._unsent_text += text.push(token_id, len(self.token_ids) >= request.min_tokens)
        worker_ends = stop_token or len(self.token_ids) >= request.max_tokens
        if worker_ends or text.stopped:
            self._unsent_text += text.flush()
            self.finish_reason = "stop" if stop_token or text.stopped else "length"
            self.stop(cancel=not worker_ends)

    def on_lost(self, cause: str) -> None:
        assert self.booking
        self.losses.append(f"{self.booking.decode.info.id} {cause}")
        self.stop(cancel=False)
        self.changed.set()
