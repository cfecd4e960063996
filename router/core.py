"""A request from validation to its last chunk. Both fronts are thin layers over this."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from splitserve.config import Config
from splitserve.directory.lookup import Directory
from splitserve.errors import UnavailableError
from splitserve.outputs import Chunk, Route, Usage
from splitserve.router.dispatch import Dispatcher
from splitserve.router.fleet import Fleet
from splitserve.router.grammar_trial import GrammarTrial
from splitserve.router.inputs import Sampling, TokenIds
from splitserve.router.metrics import Metrics
from splitserve.router.prompts import Limits, Prompt, tokenize
from splitserve.router.searches import BeamSearch, Draws, Search
from splitserve.router.tokenizer import Tokenizer
from splitserve.router.validation import Validator, ValidRequest


class Accepted(NamedTuple):
    chunks: AsyncGenerator[Chunk, None]  # closing it frees the request
    prompt_tokens: int


class Router:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, fleet: Fleet, directory: Directory | None
    ) -> None:
        self.config = config
        self.fleet = fleet
        self.metrics = Metrics(fleet)
        self.special_ids = tokenizer.special_ids
        self._tokenizer = tokenizer
        self._trial = GrammarTrial(tokenizer)
        self._validator = Validator(tokenizer, self._trial)
        self.dispatcher = Dispatcher(config, fleet, directory)

    async def accept(self, prompts: Sequence[Prompt], sampling: Sampling) -> Accepted:
        """Raises before any work is done."""
        arrived_s = time.monotonic()
        requests = await self._validator.validate(prompts, sampling, self._limits())
        return Accepted(self._stream(requests, arrived_s), sum(len(r.prompt_ids) for r in requests))

    async def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        return (await tokenize(prompt, self._tokenizer, self._limits(), add_special_tokens)).ids

    async def detokenize(self, token_ids: TokenIds) -> str:
        return await asyncio.to_thread(self._tokenizer.decode, await self.tokenize(token_ids))

    async def close(self) -> None:
        await self._trial.close()

    def _learn(self, searches: list[Search]) -> None:
        for search in searches:
            request, first_start = search.first.request, search.first.first_start
            assert first_start
            self.metrics.count_hits(request, _cached_tokens(search), first_start[1].hit_tokens)
            for answer in search.answers:
                self.dispatcher.learn(request, len(answer.token_ids))

    def _limits(self) -> Limits:
        if not self.fleet.links:
            raise UnavailableError("no worker is ready")
        return Limits(
            vocab_size=self.fleet.vocab_size,
            max_model_len=self.fleet.max_model_len,
            long_input_tokens=self.config.handoff_min_tokens,
        )

    async def _stream(
        self, requests: list[ValidRequest], arrived_s: float
    ) -> AsyncGenerator[Chunk, None]:
        changed, sampling = asyncio.Event(), requests[0].sampling
        kind = BeamSearch if sampling.use_beam_search else Draws
        searches: list[Search] = [kind(request, changed, self._tokenizer) for request in requests]
        answers = [(answer, search.first) for search in searches for answer in search.answers]
        unfinished = len(answers)
        timer = self.metrics.begin(requests[0].shape, arrived_s)
        try:
            while unfinished:
                changed.clear()
                for search in searches:
                    await search.advance(self.dispatcher)
                for index, (answer, first) in enumerate(answers):
                    if chunk := answer.take_chunk(first):
                        chunk.index = index
                        timer.saw(chunk)
                        unfinished -= chunk.finish_reason is not None
                        if not unfinished:
                            chunk.usage, chunk.route = _usage(searches), _route(searches[0])
                            timer.finish(chunk)
                            self._learn(searches)
                        yield chunk
                if unfinished:
                    await changed.wait()
        except Exception:
            timer.end("failed")
            raise
        finally:
            timer.end("cancelled")
            for search in searches:
                search.close()


def _usage(searches: list[Search]) -> Usage:
    answers = [answer for search in searches for answer in search.answers]
    return Usage(
        prompt_tokens=sum(len(search.first.request.prompt_ids) for search in searches),
        completion_tokens=sum(len(a.token_ids) for a in answers if a.request.max_tokens),
        cached_tokens=sum(map(_cached_tokens, searches)),
    )


def _cached_tokens(search: Search) -> int:
    return min(generation.cached_tokens for generation in (search.first, *search.answers))


def _route(search: Search) -> Route:
    first, last = search.first, search.last
    assert first.first_start and last.booking
    booking, start = first.first_start
    way, notes = booking.way, [booking.reason]
    source = way.prefill or way.holder
    if start.fill_error:
        origin = f"the hand-off from {source.id}" if source else "a reload"
        notes.append(f"{origin} failed ({start.fill_error})")
    elif source and not start.transferred_tokens:
        notes.append(f"{source.id} had no whole block that the decode worker lacked")
    notes += [f"resumed after {loss}" for loss in last.losses]
    took_part = (source if start.transferred_tokens else None, way.decode)
    return Route(
        shape=first.request.shape,
        reason="; ".join(notes),
        prefill_worker=next((w.id for w in took_part if w and w.role == "prefill"), None),
        decode_worker=last.booking.decode.info.id,
        transferred_tokens=start.transferred_tokens,
        queue_ms=round(start.queue_ms, 3),
        prefill_ms=round(start.prefill_ms, 3),
        transfer_ms=round(start.transfer_ms, 3),
        predicted_ttft_ms=round(way.ttft_ms, 3),
    )
