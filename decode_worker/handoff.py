"""Fills a request's reserved blocks from a peer, chunk by chunk as they are announced."""

import asyncio
import logging
from typing import Any

import grpc

from splitserve.engine.engine import clock_ms
from splitserve.engine.sequence import Reserved, Score
from splitserve.kv_transfer.connections import Connections
from splitserve.kv_transfer.transport import TransferError
from splitserve.network import internal_channel
from splitserve.v1.decode_pb2 import JobStart, Peer
from splitserve.v1.prefill_pb2 import LeaseRequest, LeaseResponse
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from splitserve.worker.host import Host

logger = logging.getLogger(__name__)


class Handoff:
    """Starts when made. However it ends, the sequence goes on and the blocks are given back."""

    def __init__(
        self, host: Host, channels: Connections[grpc.aio.Channel], peer: Peer, reserved: Reserved
    ) -> None:
        self.outcome = JobStart()
        self.ended_ms = 0.0
        self._host = host
        self._peer = peer
        self._reserved = reserved
        self._scores: list[Score] = []
        self._read: asyncio.Task[None] | None = None
        self._task = asyncio.create_task(self._run(channels))
        # A callback, because a task cancelled before its first turn runs no `finally`.
        self._task.add_done_callback(self._release_when_quiet)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, channels: Connections[grpc.aio.Channel]) -> None:
        host, peer, sequence = self._host, self._peer, self._reserved.sequence
        began_ms = clock_ms()
        try:
            async with channels.use(peer.boot_id, lambda: internal_channel(peer.address)) as link:
                call = PrefillStub(link).Lease()
                try:
                    self.outcome = await self._pull(call)
                finally:
                    call.cancel()
        except Exception as error:  # whatever went wrong, local prefill is the way on
            self.outcome = JobStart(
                handoff_error=_describe(error), transfer_ms=clock_ms() - began_ms
            )
            logger.warning("hand-off from %s failed: %s", peer.id, self.outcome.handoff_error)
            host.counters["transfer_failures"] += 1
            host.engine.call(host.engine.scheduler.abandon_fill, sequence)
        else:
            host.counters["transfers"] += 1
            complete = host.engine.scheduler.complete_fill
            host.engine.call(complete, sequence, self.outcome.cached_tokens, self._scores)
        self.ended_ms = clock_ms()

    async def _pull(self, call: Any) -> JobStart:
        host, (sequence, first_block, missing) = self._host, self._reserved
        end = (first_block + len(missing)) * host.block_size
        request = LeaseRequest(
            boot_id=self._peer.boot_id,
            fingerprint=host.info.fingerprint,
            token_ids=sequence.tokens[:end],
            first_block=first_block,
            rivals=sequence.scoring.rivals if sequence.scoring else None,
            next_token_id=sequence.tokens[end],
        )
        outcome = JobStart(transferred_tokens=len(missing) * host.block_size)
        async with asyncio.timeout(host.peer_timeout_s):
            await call.write(request)
        while missing:
            async with asyncio.timeout(host.peer_timeout_s):
                chunk = await call.read()
            if not isinstance(chunk, LeaseResponse):
                raise TransferError("the peer ended the lease early")
            if count := len(chunk.blocks):
                outcome.transfer_ms += await self._read_chunk(chunk, missing[:count])
                outcome.cached_tokens = chunk.cached_tokens
                outcome.queue_ms, outcome.prefill_ms = chunk.queue_ms, chunk.prefill_ms
                self._scores += [
                    Score(s.logprob, list(s.rival_ids), list(s.rival_logprobs))
                    for s in chunk.scores
                ]
                missing = missing[count:]
        async with asyncio.timeout(host.peer_timeout_s):
            await call.done_writing()
            if (code := await call.code()) != grpc.StatusCode.OK:
                raise TransferError(_describe_status(code, await call.details()))
        return outcome

    async def _read_chunk(self, chunk: LeaseResponse, blocks: list[int]) -> float:
        host, began_ms = self._host, clock_ms()
        self._read = asyncio.create_task(host.transport.read(chunk.pool, chunk.blocks, blocks))
        await asyncio.wait([self._read], timeout=host.peer_timeout_s)  # never cancels the read
        if not self._read.done():
            raise TimeoutError
        self._read.result()
        took_ms = clock_ms() - began_ms
        host.counters["transfer_bytes"] += len(blocks) * host.block_bytes
        host.counters["transfer_seconds"] += took_ms / 1e3
        return took_ms

    def _release_when_quiet(self, _: object) -> None:
        if self._read and not self._read.done():
            self._read.add_done_callback(self._release_when_quiet)
            return
        if self._read and not self._read.cancelled():
            self._read.exception()  # nobody else is left to look at it
        self._host.engine.call(self._host.engine.scheduler.release_fill, self._reserved)


def _describe(error: Exception) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return _describe_status(error.code(), error.details())
    if isinstance(error, TransferError):
        return str(error)
    return "timed out" if isinstance(error, TimeoutError) else type(error).__name__


def _describe_status(code: grpc.StatusCode, details: str | None) -> str:
    """The details of gRPC's own codes may name the peer's address, which clients must not see."""
    ours = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.ABORTED)
    return str(details) if code in ours else code.name.lower()
