"""Computes a prompt's blocks, announces each chunk, and holds them while the stream lasts."""

import asyncio
from typing import Any

import grpc

from splitserve.engine.engine import clock_ms
from splitserve.engine.sequence import Computed, Event, PromptScoring, Sequence
from splitserve.v1.prefill_pb2 import LeaseRequest, LeaseResponse
from splitserve.v1.prefill_pb2_grpc import PrefillServicer
from splitserve.v1.score_pb2 import Score
from splitserve.worker.host import Host

Context = grpc.aio.ServicerContext[LeaseRequest, LeaseResponse]


class PrefillService(PrefillServicer):
    def __init__(self, host: Host) -> None:
        self._host = host

    async def Lease(self, _: Any, context: Context) -> None:  # type: ignore[override]
        request = await context.read()
        if not isinstance(request, LeaseRequest):
            return
        if problem := self._problem(request):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        sequence = Sequence(list(request.token_ids), len(request.token_ids), params=None)
        if request.HasField("rivals"):
            targets = [*sequence.tokens[1:], request.next_token_id]
            sequence.scoring = PromptScoring(targets, request.rivals)
        events: asyncio.Queue[Event] = asyncio.Queue()
        self._host.engine.submit(sequence, events.put_nowait)
        try:
            await self._announce(sequence, request.first_block, events, context)
            async with asyncio.timeout(self._host.peer_timeout_s):
                await context.read()  # the caller closes its side once it has read everything
        except TimeoutError:
            await context.abort(grpc.StatusCode.ABORTED, "the lease expired")
        finally:
            self._host.engine.release(sequence)

    async def _announce(
        self, sequence: Sequence, announced: int, events: asyncio.Queue[Event], context: Context
    ) -> None:
        arrived_ms, size = clock_ms(), self._host.block_size
        scores = sequence.scoring.scores if sequence.scoring else []
        while announced < len(sequence.tokens) // size:
            try:
                async with asyncio.timeout(self._host.peer_timeout_s / 4):
                    event = await events.get()
            except TimeoutError:
                await context.write(LeaseResponse())
                continue
            assert isinstance(event, Computed) and sequence.admitted_ms is not None
            new_scores = scores[announced * size : len(event.blocks) * size]
            response = LeaseResponse(
                pool=self._host.transport.endpoint,
                blocks=event.blocks[announced:],
                cached_tokens=sequence.cached_tokens or 0,
                queue_ms=max(sequence.admitted_ms - arrived_ms, 0),
                prefill_ms=clock_ms() - sequence.admitted_ms,
                scores=[Score(**score._asdict()) for score in new_scores],
            )
            announced += len(response.blocks)
            await context.write(response)

    def _problem(self, request: LeaseRequest) -> str | None:
        info = self._host.info
        if request.boot_id != info.boot_id:
            return f"{info.id} has restarted"
        for name, ours in sorted(info.fingerprint.items()):
            if (theirs := request.fingerprint.get(name)) != ours:
                return f"{name} is {ours} on {info.id} and {theirs} on its peer"
        return self._host.refusal(
            request.token_ids, len(request.token_ids), [request.next_token_id]
        )
