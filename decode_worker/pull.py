"""Leases a prompt's blocks from a peer, and reads them chunk by chunk as they are announced."""

import asyncio
from typing import Any

import grpc

from splitserve.decode_worker.jobs import claim_of
from splitserve.engine.engine import clock_ms
from splitserve.engine.sequence import Score, Sequence
from splitserve.kv_transfer.transport import TransferError
from splitserve.telemetry.tracing import NO_SPAN, Span, ending
from splitserve.v1.decode_pb2 import JobStart
from splitserve.v1.prefill_pb2 import LeaseRequest, LeaseResponse, Origin, Source
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from splitserve.worker.context import WorkerContext
from splitserve.worker.writes import Writes


class Pull:
    """What it has read counts only once `run` has returned."""

    def __init__(
        self,
        host: WorkerContext,
        sequence: Sequence,
        source: Source,
        writes: Writes,
        request_id: str,
    ) -> None:
        self.blocks = 0
        self.cached_tokens = len(sequence.tokens)  # up to the first that the peer computed
        self.scores: list[Score] = []
        self.outcome = JobStart()
        self._host, self._sequence, self._source, self._writes = host, sequence, source, writes
        self._request_id, self._span = request_id, NO_SPAN

    async def run(self, first_block: int, blocks: list[int], parent: Span) -> None:
        peer, wire = self._source.peer, self._host.wire
        if self._source.HasField("max_blocks"):
            blocks = blocks[: max(self._source.max_blocks - first_block, 0)]
        if not blocks:
            return
        connection = self._host.channels.use(peer.boot_id, lambda: wire.channel(peer.address))
        with ending(parent.child("pull")) as self._span:
            self._span.note({"peer": peer.id})
            async with connection as channel:
                call = PrefillStub(channel).Lease(metadata=wire.metadata)
                try:
                    await self._lease(call, first_block, blocks)
                finally:
                    call.cancel()
        if self._sequence.scoring and len(self.scores) != self.blocks * self._host.block_size:
            raise TransferError("the peer sent blocks without their scores")
        self.outcome.transferred_tokens = self.blocks * self._host.block_size
        self._host.counters["transfers"] += bool(self.blocks)

    async def _lease(self, call: Any, first_block: int, blocks: list[int]) -> None:
        host, sequence, source, outcome = self._host, self._sequence, self._source, self.outcome
        end = (first_block + len(blocks)) * host.block_size
        request = LeaseRequest(
            boot_id=source.peer.boot_id,
            fingerprint=host.info.fingerprint,
            token_ids=sequence.tokens[:end],
            first_block=first_block,
            claim=claim_of(sequence),
            origin=Origin(request_id=self._request_id, traceparent=self._span.traceparent),
            lends_only=source.lends_only,
            source=source.source if source.HasField("source") else None,
        )
        if sequence.scoring:
            request.num_top_logprobs, request.next_token_id = (
                sequence.scoring.num_top_logprobs,
                sequence.tokens[end],
            )
        async with asyncio.timeout(host.peer_timeout_s):
            await call.write(request)
        while self.blocks < len(blocks):
            async with asyncio.timeout(host.peer_timeout_s):
                chunk = await call.read()
            if not isinstance(chunk, LeaseResponse):
                raise TransferError("the peer ended the lease early")
            if chunk.blocks:
                await self._read(chunk, blocks[self.blocks : self.blocks + len(chunk.blocks)])
                outcome.queue_ms, outcome.prefill_ms = chunk.queue_ms, chunk.prefill_ms
            if chunk.HasField("computed_from"):
                self.cached_tokens = chunk.computed_from
            if source.lends_only:
                break
        async with asyncio.timeout(host.peer_timeout_s):
            await call.done_writing()
            if (code := await call.code()) != grpc.StatusCode.OK:
                raise TransferError(_describe_status(code, await call.details()))

    async def _read(self, chunk: LeaseResponse, blocks: list[int]) -> None:
        host, began_ms = self._host, clock_ms()
        with ending(self._span.child("transfer")) as span:
            span.note({"blocks": len(blocks), "bytes": len(blocks) * host.block_bytes})
            await self._writes.wait(host.transport.read(chunk.pool, chunk.blocks, blocks))
        took_ms = clock_ms() - began_ms
        self.blocks += len(blocks)
        self.outcome.transfer_ms += took_ms
        self.scores += [
            Score(s.logprob, list(s.top_ids), list(s.top_logprobs)) for s in chunk.scores
        ]
        host.note_read(len(blocks), took_ms)


def describe(error: Exception) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return _describe_status(error.code(), error.details())
    if isinstance(error, TransferError):
        return str(error)
    return "timed out" if isinstance(error, TimeoutError) else type(error).__name__


def _describe_status(code: grpc.StatusCode, details: str | None) -> str:
    """The details of gRPC's own codes may name the peer's address, which clients must not see."""
    ours = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.ABORTED)
    return str(details) if code in ours else code.name.lower()
