"""Has a prompt's blocks ready for a peer, announces them, and holds them while the stream lasts."""

import asyncio
import logging
from typing import Any

import grpc
from opentelemetry.trace import Span

from splitserve.engine.engine import clock_ms
from splitserve.engine.sequence import (
    Cached,
    Computed,
    Event,
    Failed,
    PromptScoring,
    Reserved,
    Sequence,
)
from splitserve.engine.thread import EngineThread
from splitserve.kv_transfer.fill import BlockWrites, Fill, Transfers
from splitserve.kv_transfer.lease import Announcement, Lease
from splitserve.kv_transfer.messages import apply_claim, score_message, token_problem
from splitserve.telemetry.logs import fields
from splitserve.telemetry.tracing import annotate, end_span, ending
from splitserve.v1.decode_pb2 import JobStart
from splitserve.v1.prefill_pb2 import BlockRun, LeaseRequest, LeaseResponse
from splitserve.v1.prefill_pb2_grpc import PrefillServicer

logger = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[LeaseRequest, LeaseResponse]
_INLINE_TOKENS = 4096  # hashing more on the event loop would delay this worker's streams
_EVICTED = "the blocks were evicted"


class PrefillService(PrefillServicer):
    def __init__(self, engine: EngineThread, transfers: Transfers) -> None:
        self._engine = engine
        self._transfers = transfers
        self._info = transfers.info

    async def Lease(self, _: Any, context: Context) -> None:  # type: ignore[override]
        request = await context.read()
        if not isinstance(request, LeaseRequest):
            return
        request_id, worker = request.origin.request_id, self._info.id
        name = "lend" if request.lends_only else "prefill"
        with ending(self._transfers.tracer.follow(name, request.origin.traceparent)) as span:
            annotate(span, {"request_id": request_id, "prompt_tokens": len(request.token_ids)})
            code = grpc.StatusCode.FAILED_PRECONDITION
            problem = self._problem(request)
            if not problem:
                code = grpc.StatusCode.ABORTED
                call = _LeaseCall(self._engine, self._transfers, request, context, span)
                problem = await call.run()
            end_span(span, problem)
        if problem:
            about = fields(request_id=request_id, worker=worker)
            logger.warning("%s: a lease failed: %s", worker, problem, extra=about)
            await context.abort(code, problem)

    def _problem(self, request: LeaseRequest) -> str | None:
        info = self._info
        if request.boot_id != info.boot_id:
            return f"{info.id} has restarted"
        for name, ours in sorted(info.fingerprint.items()):
            if (theirs := request.fingerprint.get(name)) != ours:
                return f"{name} is {ours} on {info.id} and {theirs} on its peer"
        if request.lends_only:  # its tokens are only hashed
            return None
        token_ids = request.token_ids
        return token_problem(info, token_ids, len(token_ids), [request.next_token_id])


class _LeaseError(Exception):
    """The engine does not hold the blocks that the lease was for."""


class _LeaseCall:
    """Serves one lease over its gRPC stream."""

    def __init__(
        self,
        engine: EngineThread,
        transfers: Transfers,
        request: LeaseRequest,
        context: Context,
        span: Span,
    ) -> None:
        self._engine = engine
        self._transfers = transfers
        self._request = request
        self._context = context
        self._span = span
        self._tokens = list(request.token_ids)
        self._hashes: list[bytes] = []
        self._lease = Lease(engine, request.first_block)
        self._writes = BlockWrites(transfers)
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._fill: Fill | None = None

    async def run(self) -> str | None:
        """Gives the reason, if the lease did not hold throughout."""
        try:
            self._hashes = await self._hash_prompt()
            if self._request.lends_only or not await self._compute():
                await self._lend()
            async with asyncio.timeout(self._transfers.peer_timeout_s):
                await self._context.read()  # the reader closes its side once it has everything
            return None if self._lease.is_intact() else _EVICTED
        except TimeoutError:
            return "the lease expired"
        except _LeaseError as error:
            return str(error)
        finally:
            if self._fill:
                self._fill.cancel()
            self._writes.when_quiet(self._lease.release)

    async def _hash_prompt(self) -> list[bytes]:
        tokens, salt = self._tokens, self._request.claim.salt
        if len(tokens) <= _INLINE_TOKENS:
            return self._engine.hash_prefix(tokens, salt)
        return await asyncio.to_thread(self._engine.hash_prefix, tokens, salt)

    async def _lend(self) -> None:
        """Announce what is cached. Only a reload from a tier waits for the running step."""
        engine, hashes = self._engine, self._hashes
        cached = engine.count_cached(hashes)
        if reloadable := engine.reloadable(hashes, cached):
            pinned = self._lease.pin(hashes, cached + reloadable)
            await engine.wait_for_orders()
            tiers = await self._writes.reload(pinned.missing)
            engine.commit_pinned(pinned, len(tiers))
            await engine.wait_for_orders()
        else:
            self._lease.pin(hashes)
        announcement = self._lease.announce_pinned()
        if not self._request.lends_only and announcement.depth < len(hashes):
            raise _LeaseError(_EVICTED)  # or the reader would wait for the rest until its timeout
        await self._context.write(self._response(announcement))

    async def _compute(self) -> bool:
        """False, with nothing announced, if all the blocks are cached before it gets a slot.

        Otherwise two workers whose slots all wait for each other's blocks would stand still.
        """
        sequence = self._sequence()
        if not sequence.scoring:  # the cache holds no scores
            if self._engine.is_cached(self._hashes):
                return False
            self._engine.watch_cache(sequence)
        self._lease.compute(sequence, self._on_event)
        arrived_ms = clock_ms()
        while self._lease.has_more:
            event = await self._next_event()
            if isinstance(event, Cached):
                return False
            if isinstance(event, Failed):
                raise _LeaseError(event.cause)
            assert isinstance(event, Computed) and sequence.admitted_ms is not None
            response = self._response(self._lease.announce_computed(event))
            response.queue_ms = max(sequence.admitted_ms - arrived_ms, 0)
            response.prefill_ms = clock_ms() - sequence.admitted_ms
            await self._context.write(response)
        return True

    def _sequence(self) -> Sequence:
        request, tokens = self._request, self._tokens
        sequence = Sequence(tokens, len(tokens), params=None, hashes=self._hashes)
        sequence.wants_fill = request.HasField("source")
        apply_claim(request.claim, sequence)
        if request.HasField("num_top_logprobs"):
            targets = [*tokens[1:], request.next_token_id]
            sequence.scoring = PromptScoring(targets, request.num_top_logprobs)
        return sequence

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Reserved):
            source, request_id = self._request.source, self._request.origin.request_id
            self._fill = Fill(self._transfers, event, source, JobStart(), request_id, self._span)
        else:
            self._events.put_nowait(event)

    async def _next_event(self) -> Event:
        """Meanwhile it tells the reader to go on waiting, but only while the engine is at work.

        Two idle workers could each be waiting for the other's slots, and silence ends that.
        """
        while True:
            steps = self._engine.counters["steps"]
            try:
                async with asyncio.timeout(self._transfers.peer_timeout_s / 4):
                    return await self._events.get()
            except TimeoutError:
                if self._engine.stepping or self._engine.counters["steps"] > steps:
                    await self._context.write(LeaseResponse())

    def _response(self, announcement: Announcement) -> LeaseResponse:
        return LeaseResponse(
            pool=self._transfers.transport.endpoint,
            runs=[BlockRun(**run._asdict()) for run in announcement.runs],
            depth=announcement.depth,
            computed_from=announcement.computed_from,
            scores=map(score_message, announcement.scores),
        )
