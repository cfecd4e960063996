"""Fills a sequence's reserved blocks: from this worker's lower tiers first, then from a peer."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc
from opentelemetry.trace import Span

from splitserve.core.cache_layout import BlockRun, BlockSlot
from splitserve.engine.engine import clock_ms
from splitserve.engine.port import EnginePort
from splitserve.engine.sequence import Reserved, Score
from splitserve.kv_transfer.connections import Connections
from splitserve.kv_transfer.lease import Announcement, FillProgress, Read
from splitserve.kv_transfer.messages import claim_of
from splitserve.kv_transfer.tiers.stack import TierStack
from splitserve.kv_transfer.transport import TransferError, Transport
from splitserve.rpc.channels import Channels
from splitserve.telemetry.logs import fields
from splitserve.telemetry.tracing import Tracer, annotate, ending, traceparent_of
from splitserve.v1.decode_pb2 import JobStart, WorkerInfo
from splitserve.v1.prefill_pb2 import LeaseRequest, LeaseResponse, Origin, Source
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from splitserve.v1.transfer_pb2 import PoolEndpoint

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
_RELOAD_BLOCKS = 32  # under one deadline
_FIRST_BYTES_PER_MS = 4e6  # of a read from a peer, until one has been timed
_TIMING_BLOCKS = 512  # the timing follows about so many of the last blocks read


@dataclass(kw_only=True)
class Transfers:
    """A worker's means of moving blocks, and what it has measured of them."""

    info: WorkerInfo
    engine: EnginePort
    transport: Transport
    tiers: TierStack
    channels: Channels
    tracer: Tracer
    peer_timeout_s: float
    counters: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __post_init__(self) -> None:
        self.block_bytes = self.engine.layout.groups[0].whole_bytes
        self.pull_block_ms = self.block_bytes / _FIRST_BYTES_PER_MS
        self.peers: Connections[grpc.aio.Channel] = Connections(lambda channel: channel.close())

    def note_read(self, blocks: int, read_bytes: int, took_ms: float) -> None:
        self.counters["transfer_bytes"] += read_bytes
        self.counters["transfer_seconds"] += took_ms / 1e3
        # Bounded, or one stalled read would keep this worker from the reads that correct it.
        block_ms = min(took_ms / blocks, 4 * self.pull_block_ms)
        self.pull_block_ms += min(blocks / _TIMING_BLOCKS, 0.25) * (block_ms - self.pull_block_ms)


class BlockWrites:
    """Writes into held blocks, one after another. None can be cancelled, only left behind."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._last: asyncio.Task[Any] | None = None

    async def wait(self, write: Coroutine[Any, Any, Result]) -> Result:
        self._last = task = asyncio.create_task(write)
        await asyncio.wait([task], timeout=self._transfers.peer_timeout_s)
        if not task.done():
            raise TimeoutError
        return task.result()

    async def reload(self, slots: list[BlockSlot]) -> list[str]:
        """Gives the tier of each block, up to the first that none has."""
        tiers: list[str] = []
        for start in range(0, len(slots), _RELOAD_BLOCKS):
            if len(tiers) < start:
                break
            part = slots[start : start + _RELOAD_BLOCKS]
            tiers += await self.wait(asyncio.to_thread(self._transfers.tiers.reload, part))
        return tiers

    def when_quiet(self, callback: Callable[[], None]) -> None:
        """Only then may the blocks be freed."""
        if self._last and not self._last.done():
            self._last.add_done_callback(lambda _: self.when_quiet(callback))
            return
        if self._last and not self._last.cancelled():
            self._last.exception()  # nobody else is left to look at it
        callback()


class Fill:
    """Starts when made. However it ends, the sequence goes on and the blocks are given back."""

    def __init__(
        self,
        transfers: Transfers,
        reserved: Reserved,
        source: Source,
        outcome: JobStart,
        request_id: str,
        span: Span,
    ) -> None:
        """What came from where, and how long it took, is added to `outcome`."""
        self.ended_ms = 0.0
        self._transfers = transfers
        self._reserved = reserved
        self._source = source
        self._request_id = request_id
        self._progress = FillProgress(transfers.engine, reserved)
        self._writes = BlockWrites(transfers)
        self._task = asyncio.create_task(self._run(outcome, span))
        # A callback, because a task cancelled before its first turn runs no `finally`.
        self._task.add_done_callback(lambda _: self._writes.when_quiet(self._progress.release))

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, outcome: JobStart, span: Span) -> None:
        began_ms = clock_ms()
        try:
            if self._source.HasField("max_blocks") and self._reserved.from_peer:
                self._progress.stop_at(self._source.max_blocks)
            await self._reload()
            if self._reserved.from_peer and self._progress.has_more:
                outcome.MergeFrom(await self._pull(span))
            for origin in self._progress.hit_origins():
                outcome.hit_tokens[origin] += self._transfers.engine.block_size
            self._progress.complete()
        except Exception as error:  # whatever went wrong, computing here is the way on
            outcome.fill_error = _describe(error)
            outcome.transfer_ms = clock_ms() - began_ms
            origin = self._source.peer.id if self._reserved.from_peer else "a lower tier"
            about = fields(request_id=self._request_id, worker=self._transfers.info.id)
            logger.warning(
                "blocks from %s did not arrive: %s", origin, outcome.fill_error, extra=about
            )
            self._transfers.counters["transfer_failures"] += 1
            self._progress.abandon()
        self.ended_ms = clock_ms()

    async def _reload(self) -> None:
        reserved, depth = self._reserved, self._reserved.end_block
        if reserved.from_peer:
            first = reserved.first_block
            depth = first + self._transfers.engine.reloadable(reserved.hashes, first)
        slots = self._progress.reloads(depth)
        self._progress.note_reloaded(slots, await self._writes.reload(slots))

    async def _pull(self, parent: Span) -> JobStart:
        transfers, peer, progress = self._transfers, self._source.peer, self._progress
        channels, first_block = transfers.channels, progress.next_block
        connection = transfers.peers.use(peer.boot_id, lambda: channels.channel(peer.address))
        with ending(transfers.tracer.child("pull", parent)) as span:
            annotate(span, {"peer": peer.id})
            async with connection as channel:
                call = PrefillStub(channel).Lease(metadata=channels.metadata)
                try:
                    outcome = await self._read_lease(call, span)
                finally:
                    call.cancel()
        tokens = (progress.next_block - first_block) * transfers.engine.block_size
        if self._reserved.sequence.scoring and len(progress.scores) != tokens:
            raise TransferError("the peer sent blocks without their scores")
        outcome.transferred_tokens = tokens
        transfers.counters["transfers"] += 1 if tokens else 0
        return outcome

    async def _read_lease(self, call: Any, span: Span) -> JobStart:
        timeout_s, outcome = self._transfers.peer_timeout_s, JobStart()
        async with asyncio.timeout(timeout_s):
            await call.write(self._lease_request(span))
        while self._progress.has_more:
            async with asyncio.timeout(timeout_s):
                response = await call.read()
            if not isinstance(response, LeaseResponse):
                raise TransferError("the peer ended the lease early")
            announcement = _announcement_of(response)
            if reads := self._progress.reads(announcement):
                outcome.transfer_ms += await self._read_blocks(response.pool, reads, span)
                outcome.queue_ms = response.queue_ms
                outcome.prefill_ms = response.prefill_ms
            self._progress.note_read(announcement, reads)
            if self._source.lends_only:  # it has announced all that it has
                break
        async with asyncio.timeout(timeout_s):  # the peer confirms that the lease held throughout
            await call.done_writing()
            code = await call.code()
            if code != grpc.StatusCode.OK:
                raise TransferError(_describe_status(code, await call.details()))
        return outcome

    def _lease_request(self, span: Span) -> LeaseRequest:
        sequence, source = self._reserved.sequence, self._source
        end = self._progress.end_block * self._transfers.engine.block_size
        request = LeaseRequest(
            boot_id=source.peer.boot_id,
            fingerprint=self._transfers.info.fingerprint,
            token_ids=sequence.tokens[:end],
            first_block=self._progress.next_block,
            claim=claim_of(sequence),
            origin=Origin(request_id=self._request_id, traceparent=traceparent_of(span)),
            lends_only=source.lends_only,
            source=source.source if source.HasField("source") else None,
        )
        if sequence.scoring:
            request.num_top_logprobs = sequence.scoring.num_top_logprobs
            request.next_token_id = sequence.tokens[end]
        return request

    async def _read_blocks(self, pool: PoolEndpoint, reads: list[Read], parent: Span) -> float:
        """Gives the time that it took, in milliseconds."""
        transfers, began_ms = self._transfers, clock_ms()
        groups = transfers.engine.layout.groups
        blocks = sum(len(slot.blocks) for read in reads for slot in read.slots)
        read_bytes = sum(len(read.slots) * groups[read.group].whole_bytes for read in reads)
        with ending(transfers.tracer.child("transfer", parent)) as span:
            annotate(span, {"blocks": blocks, "bytes": read_bytes})
            for read in reads:
                await self._writes.wait(
                    transfers.transport.read(groups[read.group], pool, read.sources, read.targets)
                )
        took_ms = clock_ms() - began_ms
        transfers.note_read(blocks, read_bytes, took_ms)
        return took_ms


def _announcement_of(response: LeaseResponse) -> Announcement:
    computed_from = response.computed_from if response.HasField("computed_from") else None
    scores = [Score(s.logprob, list(s.top_ids), list(s.top_logprobs)) for s in response.scores]
    runs = [BlockRun(run.group, run.first, run.blocks) for run in response.runs]
    return Announcement(response.depth, runs, computed_from, scores)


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
