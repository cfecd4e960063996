"""Has a prompt's blocks ready for a peer, announces them, and holds them while the stream lasts."""

import asyncio
import logging
from contextlib import ExitStack
from typing import Any

import grpc

from splitserve.core.block_hash import extend_hashes, salted
from splitserve.decode_worker.fill import Fill
from splitserve.decode_worker.jobs import read_claim
from splitserve.engine.engine import clock_ms
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.pinned_prefix import PinnedPrefix
from splitserve.engine.sequence import Computed, Event, Failed, PromptScoring, Reserved, Sequence
from splitserve.telemetry.logs import fields
from splitserve.telemetry.tracing import Span, ending
from splitserve.v1.decode_pb2 import JobStart
from splitserve.v1.prefill_pb2 import LeaseRequest, LeaseResponse
from splitserve.v1.prefill_pb2_grpc import PrefillServicer
from splitserve.v1.score_pb2 import Score
from splitserve.worker.context import WorkerContext
from splitserve.worker.writes import Writes

logger = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[LeaseRequest, LeaseResponse]
Events = asyncio.Queue[Computed | Failed | None]
_POLL_S = 0.02


class _ComputeError(Exception):
    """The engine has ended the lease's sequence, and no longer holds its blocks."""


class PrefillService(PrefillServicer):
    def __init__(self, host: WorkerContext) -> None:
        self._host = host

    async def Lease(self, _: Any, context: Context) -> None:  # type: ignore[override]
        request = await context.read()
        if not isinstance(request, LeaseRequest):
            return
        request_id, worker = request.origin.request_id, self._host.info.id
        name = "lend" if request.lends_only else "prefill"
        with ending(self._host.tracer.follow(name, request.origin.traceparent)) as span:
            span.note({"request_id": request_id, "prompt_tokens": len(request.token_ids)})
            code, problem = grpc.StatusCode.FAILED_PRECONDITION, self._problem(request)
            if not problem:
                code, problem = grpc.StatusCode.ABORTED, await self._hold(request, context, span)
            span.end(problem or "")
        if problem:
            about = fields(request_id=request_id, worker=worker)
            logger.warning("%s: a lease failed: %s", worker, problem, extra=about)
            await context.abort(code, problem)

    async def _hold(self, request: LeaseRequest, context: Context, span: Span) -> str | None:
        """Gives the reason, if the lease did not hold throughout."""
        lent: list[CacheEntry] = []
        try:
            with ExitStack() as holds:
                if request.lends_only or not await self._compute(request, holds, context, span):
                    lent = await self._lend(request, holds, context)
                async with asyncio.timeout(self._host.peer_timeout_s):
                    await context.read()  # the caller closes its side once it has read everything
                intact = self._host.engine.scheduler.pool.still_lists(lent)
        except TimeoutError:
            return "the lease expired"
        except _ComputeError as error:
            return str(error)
        return None if intact else "the blocks were evicted"

    async def _lend(
        self, request: LeaseRequest, holds: ExitStack, context: Context
    ) -> list[CacheEntry]:
        """Only a reload waits for the running step. Other blocks are held from that step's end."""
        host, engine = self._host, self._host.engine
        pool, root = engine.scheduler.pool, salted(engine.scheduler.root, request.claim.salt)
        hashes = extend_hashes([], root, request.token_ids, host.block_size)
        loan, writes = PinnedPrefix(pool, hashes), Writes(host)
        holds.callback(writes.when_quiet, lambda: engine.call(loan.release))
        held = len(pool.prefix_entries(hashes))
        if not pool.is_suspect(hashes, held) and (below := host.tiers.reloadable(hashes, held)):
            await engine.ask(loan.take, held + below)
            missing = slice(loan.ready, len(loan.blocks))
            tiers = await writes.reload(hashes[missing], loan.blocks[missing])
            await engine.ask(loan.commit, len(tiers))
        else:
            engine.call(loan.take, 0)
        lent = pool.prefix_entries(hashes)[request.first_block :]
        blocks = [entry.block for entry in lent]
        await context.write(LeaseResponse(pool=host.transport.endpoint, blocks=blocks))
        return lent

    async def _compute(
        self, request: LeaseRequest, holds: ExitStack, context: Context, span: Span
    ) -> bool:
        """False, with nothing announced, if others compute the blocks while it waits for a seat."""
        sequence = Sequence(list(request.token_ids), len(request.token_ids), params=None)
        sequence.tenancy, sequence.due_ms = read_claim(request.claim)
        sequence.cache_salt = request.claim.salt
        sequence.wants_fill = request.HasField("source")
        if request.HasField("num_top_logprobs"):
            targets = [*sequence.tokens[1:], request.next_token_id]
            sequence.scoring = PromptScoring(targets, request.num_top_logprobs)
        events: Events = asyncio.Queue()

        def on_event(event: Event) -> None:
            if isinstance(event, Reserved):
                request_id = request.origin.request_id
                fill = Fill(self._host, event, request.source, JobStart(), request_id, span)
                holds.callback(fill.cancel)
            elif isinstance(event, Computed | Failed):
                events.put_nowait(event)

        self._host.engine.submit(sequence, on_event)
        holds.callback(self._host.engine.release, sequence)
        if not sequence.scoring:
            holds.callback(asyncio.create_task(self._watch_cache(sequence, events)).cancel)
        return await self._announce(sequence, request.first_block, events, context)

    async def _watch_cache(self, sequence: Sequence, events: Events) -> None:
        """Or two workers whose seats all wait for the other's blocks would both stand still."""
        scheduler, hashes = self._host.engine.scheduler, list[bytes]()
        root = salted(scheduler.root, sequence.cache_salt)
        await asyncio.sleep(_POLL_S)
        while sequence.admitted_ms is None:
            extend_hashes(hashes, root, sequence.tokens, scheduler.block_size)
            if len(scheduler.pool.prefix_entries(hashes)) == len(hashes):
                return events.put_nowait(None)
            await asyncio.sleep(_POLL_S)

    async def _announce(
        self, sequence: Sequence, first_block: int, events: Events, context: Context
    ) -> bool:
        host, arrived_ms, size = self._host, clock_ms(), self._host.block_size
        scores = sequence.scoring.scores if sequence.scoring else []
        announced = first_block
        while announced < len(sequence.tokens) // size:
            steps = host.engine.counters["steps"]
            try:
                async with asyncio.timeout(host.peer_timeout_s / 4):
                    event = await events.get()
            except TimeoutError:
                # Two workers could each wait for the other's seats. Silence ends that.
                if host.engine.stepping or host.engine.counters["steps"] > steps:
                    await context.write(LeaseResponse())
                continue
            if event is None:  # which comes before any other
                return False
            if isinstance(event, Failed):
                raise _ComputeError(event.cause)
            assert sequence.admitted_ms is not None
            new_scores = scores[announced * size : len(event.blocks) * size]
            response = LeaseResponse(
                pool=host.transport.endpoint,
                blocks=event.blocks[announced:],
                queue_ms=max(sequence.admitted_ms - arrived_ms, 0),
                prefill_ms=clock_ms() - sequence.admitted_ms,
                scores=[Score(**score._asdict()) for score in new_scores],
            )
            if sequence.cached_tokens < len(sequence.tokens):
                response.computed_from = sequence.cached_tokens
            announced += len(response.blocks)
            await context.write(response)
        return True

    def _problem(self, request: LeaseRequest) -> str | None:
        info = self._host.info
        if request.boot_id != info.boot_id:
            return f"{info.id} has restarted"
        for name, ours in sorted(info.fingerprint.items()):
            if (theirs := request.fingerprint.get(name)) != ours:
                return f"{name} is {ours} on {info.id} and {theirs} on its peer"
        if request.lends_only:  # its tokens are only hashed
            return None
        return self._host.refusal(
            request.token_ids, len(request.token_ids), [request.next_token_id]
        )
