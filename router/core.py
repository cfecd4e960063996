"""A request from validation to its last chunk. Both fronts are thin layers over this."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

from splitserve.config import Config
from splitserve.core.errors import UnavailableError
from splitserve.core.outputs import Chunk, Route, Usage
from splitserve.core.requests.sampling import Sampling, TokenIds
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.admission.grammar_trial import GrammarTrial
from splitserve.router.admission.keys import Keys
from splitserve.router.admission.prompts import ModelLimits, Prompt
from splitserve.router.admission.quotas import Queue, RefusalError, RequestContext
from splitserve.router.admission.threads import in_thread
from splitserve.router.admission.validation import Validator, ValidRequest
from splitserve.router.routing.canary import CanarySplit
from splitserve.router.routing.dispatch import Booker, Dispatcher
from splitserve.router.streams.answer import Answer
from splitserve.router.streams.searches import Search, search_of
from splitserve.router.streams.shadow import Shadow
from splitserve.router.streams.time_slice import TimeSlice
from splitserve.router.telemetry.call import Call
from splitserve.router.telemetry.client_faults import ClientFaults
from splitserve.router.telemetry.metrics import Metrics, RequestTimer
from splitserve.router.telemetry.recorder import TraceEntry, TraceRecorder
from splitserve.router.telemetry.reporter import Reporter
from splitserve.router.telemetry.revision_metrics import Revision
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.text.tokenizer import Tokenizer

Asked = TypeVar("Asked")
_INLINE_BYTES = 8192  # a larger request is parsed in a thread
_PLACE_BYTES = 256 * 1024  # a large request counts as several in the queue, which so bounds memory
# Larger requests are parsed and tokenised one at a time, since that takes many times their size.
_LARGE_BYTES = 1 << 20


class Accepted(NamedTuple):
    chunks: AsyncGenerator[Chunk, None]  # closing it frees the request
    prompt_tokens: int


class Router:
    def __init__(
        self,
        config: Config,
        keys: Keys,
        tokenizer: Tokenizer,
        fleet: WorkerRegistry,
        directory: Directory | None,
    ) -> None:
        self.config = config
        self.fleet = fleet
        self.directory = directory
        self.keys = keys
        self.dispatcher = Dispatcher(config, fleet, directory)
        self.metrics = Metrics(config, fleet, self.dispatcher.placer)
        self.client_faults = ClientFaults(self.metrics.registry)
        self.special_ids = tokenizer.special_ids
        self._tokenizer = tokenizer
        self._queue = Queue(config.max_queued_requests)
        self._large_request = asyncio.Lock()
        self._trial = GrammarTrial(tokenizer)
        self._validator = Validator(tokenizer, self._trial)
        path = config.record_trace
        self._recorder = TraceRecorder(path, config.keyed_tenants) if path else None
        self._reporter = Reporter(config)
        self._split: CanarySplit | None = None
        self._shadow: Shadow | None = None
        if config.canary_share and config.canary_mode == "serve":
            self._split = CanarySplit(config, fleet, directory, self.dispatcher)
        elif config.canary_share:
            self._shadow = Shadow(config, fleet, self._queue, tokenizer, self.metrics.revisions)

    @contextlib.contextmanager
    def admit(
        self, authorization: str, timeout_s: float | None = None, call: Call | None = None
    ) -> Iterator[RequestContext]:
        """Before the request has even arrived whole, so that refusing a flood costs little."""
        now_s = time.monotonic()
        deadline_s = None if timeout_s is None else now_s + timeout_s
        ticket = RequestContext(self.keys.quota(authorization), self._queue, deadline_s)
        ticket.request_id = call.id if call else ""
        report = self._reporter.reporting(ticket, call) if call else None
        try:
            with report or contextlib.nullcontext():
                with self._recording_refusal(ticket, now_s):
                    ticket.check(1, now_s)  # it holds nothing yet: its upload may stall
                yield ticket
        except RefusalError as refusal:
            self.metrics.refusals.labels(ticket.tenancy.name, refusal.cause).inc()
            raise
        finally:
            ticket.close()

    async def read(
        self, ticket: RequestContext, body: bytes, parse: Callable[[bytes, set[str]], Asked]
    ) -> Asked:
        """`parse` notes the unknown fields that it ignores."""
        now_s, ignored = time.monotonic(), set[str]()
        with self._recording_refusal(ticket, now_s):
            ticket.claim(1, 1 + len(body) // _PLACE_BYTES, now_s)
        if len(body) > _LARGE_BYTES:
            await self._large_request.acquire()
            ticket.until_tokenized.callback(self._large_request.release)
        if len(body) <= _INLINE_BYTES:
            asked = parse(body, ignored)
        else:
            async with self._validator.threads[ticket.tenancy]:
                asked = await in_thread(lambda: parse(body, ignored))
        self.client_faults.ignore(ignored)
        return asked

    async def accept(
        self, prompts: Sequence[Prompt], sampling: Sampling, ticket: RequestContext
    ) -> Accepted:
        """Raises for all that is known before the first token."""
        arrived_s = time.monotonic()
        try:
            with self._recording_refusal(ticket, arrived_s):
                requests = await self._validator.validate(prompts, sampling, self._limits(), ticket)
                booker = self._split.draw(requests) if self._split else self.dispatcher
            for request in requests:
                self.dispatcher.suspects.check(request)
        except UnavailableError:  # a later one counts as a request that failed
            self.metrics.refusals.labels(ticket.tenancy.name, "unavailable").inc()
            raise
        answers, tokens = len(requests) * sampling.n, sum(len(r.prompt_ids) for r in requests)
        try:
            ticket.claim(answers, answers, time.monotonic())
        except RefusalError:
            for request in requests:
                self._record(request, arrived_s, "refused")
            raise
        ticket.quota.spent_tokens += tokens
        chunks = self._stream(requests, arrived_s, booker)
        try:
            await anext(chunks)
        except RefusalError:
            ticket.quota.spent_tokens -= tokens
            raise
        return Accepted(cast(AsyncGenerator[Chunk, None], chunks), tokens)

    async def tokenize(
        self, prompt: Prompt, ticket: RequestContext, add_special_tokens: bool | None = None
    ) -> list[int]:
        read = await self._validator.tokenize(prompt, self._limits(), ticket, add_special_tokens)
        ticket.quota.spent_tokens += len(read.ids)
        return read.ids

    async def detokenize(self, token_ids: TokenIds, ticket: RequestContext) -> str:
        return await asyncio.to_thread(
            self._tokenizer.decode, await self.tokenize(token_ids, ticket)
        )

    def stop_copying(self) -> None:
        if self._shadow:
            self._shadow.close()

    async def close(self) -> None:
        self.stop_copying()
        await self._trial.close()
        await self._reporter.close()
        if self._recorder:
            await asyncio.to_thread(self._recorder.close)

    @contextlib.contextmanager
    def _recording_refusal(self, ticket: RequestContext, arrived_s: float) -> Iterator[None]:
        try:
            yield
        except UnavailableError:
            if self._recorder:
                self._recorder.add(TraceEntry(arrived_s, ticket.tenancy, "unread"))
            raise

    def _record(
        self, request: ValidRequest, arrived_s: float, outcome: str, answers: Sequence[Answer] = ()
    ) -> None:
        """A client that was not served is taken to have wanted an answer of the usual length."""
        if not self._recorder:
            return
        ids, n = request.prompt_ids, request.sampling.n
        tokens = round(sum(len(answer.token_ids) for answer in answers) / n)
        if not tokens or outcome == "failed":
            tokens = max(tokens, self.dispatcher.expected_tokens(request, len(ids)))
        tenancy, salt = request.ticket.tenancy, request.cache_salt
        self._recorder.add(TraceEntry(arrived_s, tenancy, outcome, ids, tokens, n, salt))

    def _finish(
        self, last: Chunk, searches: list[Search], timer: RequestTimer, booker: Booker
    ) -> None:
        last.usage, last.route = _usage(searches), _route(searches[0])
        assert timer.revision
        on_canary = timer.revision.track == "canary"
        timer.was_rescued = on_canary and any(_revision(s).track == "stable" for s in searches)
        self.dispatcher.placer.count_finished(*timer.finish(last), on_canary)
        for search in searches:
            request, first_start = search.first.request, search.first.first_start
            assert first_start
            self.metrics.count_hits(request, _cached_tokens(search), first_start[1].hit_tokens)
            for answer in search.answers:
                booker.learn(request, len(answer.token_ids))

    def _limits(self) -> ModelLimits:
        if not self.fleet.takes_work:
            raise UnavailableError("no worker is ready")
        return ModelLimits(
            vocab_size=self.fleet.vocab_size,
            max_model_len=self.fleet.max_model_len,
            long_input_tokens=self.config.handoff_min_tokens,
        )

    async def _stream(
        self, requests: list[ValidRequest], arrived_s: float, booker: Booker
    ) -> AsyncGenerator[Chunk | None, None]:
        """It first gives None, once every prompt is placed."""
        changed, turn, copy = asyncio.Event(), TimeSlice(), None
        searches = [search_of(request, changed, self._tokenizer) for request in requests]
        answers = [(answer, search.first) for search in searches for answer in search.answers]
        unfinished, outcome = len(answers), "cancelled"
        timer, queued = self.metrics.begin(requests[0].shape, arrived_s), True
        try:
            for search in searches:
                await turn.pass_if_over()
                await search.advance(booker)
            timer.revision = _revision(searches[0])
            copy = self._shadow.draw(requests, arrived_s) if self._shadow else None
            yield None
            while unfinished:
                changed.clear()
                turn.begin()
                if queued and all(search.first.first_start for search in searches):
                    queued = False
                    requests[0].ticket.leave_queue()
                for search in searches:
                    await turn.pass_if_over()
                    await search.advance(booker)
                for index, (answer, first) in enumerate(answers):
                    if chunk := answer.take_chunk(first):
                        chunk.index = index
                        timer.saw(chunk)
                        unfinished -= chunk.finish_reason is not None
                        if not unfinished:
                            self._finish(chunk, searches, timer, booker)
                        yield chunk
                        if len(answers) > 1:
                            await turn.pass_if_over()
                if unfinished:
                    await changed.wait()
        except Exception as error:
            outcome = "refused" if isinstance(error, RefusalError) else "failed"
            raise
        finally:
            timer.end(outcome)
            if (facts := requests[0].ticket.facts) is not None:
                facts |= timer.facts() | _facts(searches)
            if copy and unfinished:
                copy.end("cancelled")
            outcome = outcome if unfinished else "finished"
            for request, search in zip(requests, searches, strict=True):
                search.close()
                self._record(request, arrived_s, outcome, search.answers)


def _facts(searches: list[Search]) -> dict[str, object]:
    usage, search = _usage(searches), searches[0]
    facts: dict[str, object] = {"prompt_tokens": usage.prompt_tokens}
    facts["completion_tokens"] = usage.completion_tokens
    if all(each.first.first_start for each in searches):
        facts["cached_tokens"] = usage.cached_tokens
    if search.first.first_start and search.last.booking:
        facts["route"] = dataclasses.asdict(_route(search))
    elif search.last.booking:
        facts["route"] = {"decode_worker": search.last.booking.decode.info.id}
    return facts


def _revision(search: Search) -> Revision:
    assert search.last.booking
    link = search.last.booking.decode
    return Revision(link.info.config_version, link.track)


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
    way, notes = booking.way, [booking.charge.reason]
    source = way.prefill or way.holder
    if start.fill_error:
        origin = f"the hand-off from {source.id}" if source else "a reload"
        notes.append(f"{origin} failed ({start.fill_error})")
    elif source and not start.transferred_tokens:
        notes.append(f"{source.id} had no whole block that the decode worker lacked")
    notes += last.notes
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
