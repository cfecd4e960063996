"""Fills a sequence's reserved blocks: from this worker's lower tiers first, then from a peer."""

import asyncio
import logging

from splitserve.decode_worker.pull import Pull, describe
from splitserve.engine.engine import clock_ms
from splitserve.engine.sequence import Reserved
from splitserve.telemetry.logs import fields
from splitserve.telemetry.tracing import Span
from splitserve.v1.decode_pb2 import JobStart
from splitserve.v1.prefill_pb2 import Source
from splitserve.worker.context import WorkerContext
from splitserve.worker.writes import Writes

logger = logging.getLogger(__name__)


class Fill:
    """Starts when made. However it ends, the sequence goes on and the blocks are given back."""

    def __init__(
        self,
        host: WorkerContext,
        reserved: Reserved,
        source: Source,
        outcome: JobStart,
        request_id: str,
        span: Span,
    ) -> None:
        self.ended_ms = 0.0
        self._host = host
        self._reserved = reserved
        self._outcome = outcome
        self._writes = Writes(host)
        self._task = asyncio.create_task(self._run(source, request_id, span))
        # A callback, because a task cancelled before its first turn runs no `finally`.
        release = host.engine.scheduler.release_fill
        self._task.add_done_callback(
            lambda _: self._writes.when_quiet(lambda: host.engine.call(release, reserved))
        )

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, source: Source, request_id: str, span: Span) -> None:
        host, outcome, (sequence, first, blocks, from_peer) = (
            self._host,
            self._outcome,
            self._reserved,
        )
        began_ms, pull = clock_ms(), Pull(host, sequence, source, self._writes, request_id)
        try:
            hashes = sequence.hashes[: sequence.cacheable_blocks(host.block_size)]
            count = host.tiers.reloadable(hashes, first) if from_peer else len(blocks)
            tiers = await self._writes.reload(hashes[first : first + count], blocks[:count])
            if from_peer:
                await pull.run(first + len(tiers), blocks[len(tiers) :], span)
            outcome.MergeFrom(pull.outcome)
            for depth, tier in enumerate([*tiers, *["peer"] * pull.blocks], first):
                if depth * host.block_size < pull.cached_tokens:
                    outcome.hit_tokens[tier] += host.block_size
            end = first + len(tiers) + pull.blocks
            complete = host.engine.scheduler.complete_fill
            host.engine.call(complete, sequence, end, pull.cached_tokens, pull.scores)
        except Exception as error:  # whatever went wrong, computing here is the way on
            outcome.fill_error, outcome.transfer_ms = describe(error), clock_ms() - began_ms
            origin = source.peer.id if from_peer else "a lower tier"
            about = fields(request_id=request_id, worker=host.info.id)
            logger.warning(
                "blocks from %s did not arrive: %s", origin, outcome.fill_error, extra=about
            )
            host.counters["transfer_failures"] += 1
            host.engine.call(host.engine.scheduler.abandon_fill, sequence)
        self.ended_ms = clock_ms()
