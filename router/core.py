"""A request from validation to its last chunk. Both fronts are thin layers over this."""

import asyncio
import time
from collections.abc import AsyncGenerator

from splitserve.config import Config
from splitserve.directory.lookup import Directory
from splitserve.errors import UnavailableError
from splitserve.outputs import Chunk, Route, Usage
from splitserve.router.answer import Answer
from splitserve.router.detokenizer import Detokenizer
from splitserve.router.dispatch import Dispatcher
from splitserve.router.fleet import Fleet
from splitserve.router.inputs import Prompt, Sampling
from splitserve.router.metrics import Metrics
from splitserve.router.tokenizer import Tokenizer
from splitserve.router.validation import Limits, ValidRequest, validate

_MAX_LOSSES = 3  # so that a request that kills workers cannot kill them all


class Router:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, fleet: Fleet, directory: Directory | None
    ) -> None:
        self.config = config
        self.fleet = fleet
        self.metrics = Metrics(fleet)
        self._tokenizer = tokenizer
        self._dispatcher = Dispatcher(config, fleet, directory)

    async def accept(self, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        """Raises before any work is done. Closing the stream frees the request."""
        arrived_s = time.monotonic()
        if not self.fleet.links:
            raise UnavailableError("no worker is ready")
        limits = Limits(
            vocab_size=self.fleet.vocab_size,
            max_model_len=self.fleet.max_model_len,
            long_input_tokens=self.config.handoff_min_tokens,
        )
        return self._stream(await validate(prompt, sampling, self._tokenizer, limits), arrived_s)

    async def _stream(self, request: ValidRequest, arrived_s: float) -> AsyncGenerator[Chunk, None]:
        changed = asyncio.Event()
        backend = self._tokenizer.backend
        answers = [
            Answer(request, i, Detokenizer(backend, request.prompt_ids, request.stop), changed)
            for i in range(request.choices)
        ]
        unfinished = len(answers)
        timer = self.metrics.begin(request.shape, arrived_s)
        try:
            while unfinished:
                changed.clear()
                for answer in answers:
                    if chunk := answer.take_chunk():
                        timer.saw(chunk)
                        unfinished -= chunk.finish_reason is not None
                        if not unfinished:
                            chunk.usage, chunk.route = _account(request, answers)
                            timer.finish(chunk)
                        yield chunk
                    if not (answer.running or answer.finish_reason):
                        await self._start(request, answer, answers[0])
                if unfinished:
                    await changed.wait()
        except Exception:
            timer.end("failed")
            raise
        finally:
            timer.end("cancelled")
            for answer in answers:
                answer.stop()

    async def _start(self, request: ValidRequest, answer: Answer, first: Answer) -> None:
        if len(answer.losses) >= _MAX_LOSSES:
            raise UnavailableError(f"the request was given up: {'; '.join(answer.losses)}")
        if answer is not first and not first.token_ids:
            return  # once the first has a token, the prompt's blocks are there to share
        remaining = request.max_tokens - len(answer.token_ids)
        if not answer.booking and first.booking and first.booking.decode.alive:
            answer.start(self._dispatcher.book_beside(first.booking, remaining))
        else:
            token_ids = request.prompt_ids + answer.token_ids
            answer.start(await self._dispatcher.book(token_ids, remaining))


def _account(request: ValidRequest, answers: list[Answer]) -> tuple[Usage, Route]:
    first = answers[0]
    assert first.first_start and first.booking
    booking, start = first.first_start
    source = booking.prefill.info.id if booking.prefill else None
    notes = [booking.reason]
    if start.handoff_error:
        notes.append(f"the hand-off from {source} failed ({start.handoff_error})")
    elif source and not start.transferred_tokens:
        notes.append("the decode worker lacked no whole block")
    notes += [f"resumed after {loss}" for loss in first.losses]
    usage = Usage(
        prompt_tokens=len(request.prompt_ids),
        completion_tokens=sum(len(answer.token_ids) for answer in answers),
        cached_tokens=min(answer.cached_tokens for answer in answers),
    )
    route = Route(
        shape=request.shape,
        reason="; ".join(notes),
        prefill_worker=source if start.transferred_tokens else None,
        decode_worker=first.booking.decode.info.id,
        transferred_tokens=start.transferred_tokens,
        queue_ms=round(start.queue_ms, 3),
        prefill_ms=round(start.prefill_ms, 3),
        transfer_ms=round(start.transfer_ms, 3),
    )
    return usage, route
