"""Copies a share of the requests to canary workers, for as long as there is room to spare."""

import asyncio
import dataclasses
import logging
import random
import time
from contextlib import aclosing

from splitserve.config import Config
from splitserve.core.errors import SplitserveError, WorkerError
from splitserve.core.outputs import Chunk
from splitserve.core.tasks import restart_on_error
from splitserve.router.admission.quotas import Queue, Quota, RefusalError, RequestContext
from splitserve.router.admission.request import ValidRequest
from splitserve.router.placement.shedding import Pressure, may_start, to_drop
from splitserve.router.routing.candidates import ready_canaries
from splitserve.router.routing.dispatch import Dispatcher
from splitserve.router.streams.stream import Stream
from splitserve.router.telemetry.revision_metrics import Revision, RevisionMetrics
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.telemetry.logs import fields
from splitserve.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_INTERVAL_S = 0.25  # that of the workers' reports


class ShadowCopy(Stream):
    """A request that runs again on canary workers, for its timings alone. It starts when made.

    It is never resumed or moved, and it has its own quota, so it costs its tenant nothing.
    """

    def __init__(
        self,
        original: ValidRequest,
        dispatcher: Dispatcher,
        tokenizer: Tokenizer,
        metrics: RevisionMetrics,
        revision: Revision,
    ) -> None:
        context = RequestContext(Quota(original.context.tenancy, original.answers), Queue(0), None)
        context.request_id = original.context.request_id
        copies = [dataclasses.replace(each, context=context) for each in original.subrequests]
        request = dataclasses.replace(original, subrequests=copies, context=context)
        super().__init__(request, dispatcher, tokenizer)
        self._metrics = metrics
        self._revision = revision
        self._first_s = self._last_s = original.arrived_s
        self._tokens = 0  # of its first answer, as for a real request's latencies
        self._has_ended = False
        self.task = asyncio.create_task(self._discard_chunks())

    @property
    def holds_up_a_drain(self) -> bool:
        assignments = (search.last.assignment for search in self._searches)
        return any(assignment and assignment.decode.draining for assignment in assignments)

    def end(self, outcome: str) -> None:
        self._count(outcome)
        self.task.cancel()

    def _on_placed(self) -> None:
        assignment = self._searches[0].first.assignment
        assert assignment
        self._revision = Revision(assignment.decode.info.config_version, "shadow")

    def _on_wake(self) -> None:
        if self.request.context.losses:
            raise WorkerError("a copy is not resumed")
        if self.holds_up_a_drain:
            raise RefusalError("drain", "a copy is not moved")

    def _on_chunk(self, chunk: Chunk, is_last: bool) -> None:
        if chunk.token_ids and not chunk.index:
            self._last_s = time.monotonic()
            if not self._tokens:
                self._first_s = self._last_s
                self._metrics.observe_ttft(self._revision, self._first_s - self.request.arrived_s)
            self._tokens += len(chunk.token_ids)
        if is_last:
            if self._tokens > 1:
                tpot_s = (self._last_s - self._first_s) / (self._tokens - 1)
                self._metrics.observe_tpot(self._revision, tpot_s)
            self._learn_lengths()
            self._count(str(chunk.finish_reason))

    def _on_end(self, outcome: str) -> None:
        self._count("dropped" if outcome == "refused" else outcome)

    def _count(self, outcome: str) -> None:
        """Only the first outcome counts."""
        if not self._has_ended:
            self._has_ended = True
            self._metrics.count(self._revision, outcome)

    async def _discard_chunks(self) -> None:
        try:
            async with aclosing(await self.start()) as chunks:
                async for _ in chunks:
                    pass
        except SplitserveError:
            pass  # `_on_end` has counted it
        except Exception:
            request_id = self.request.context.request_id
            logger.exception("a copy failed", extra=fields(request_id=request_id))


class Shadow:
    def __init__(
        self,
        config: Config,
        registry: WorkerRegistry,
        queue: Queue,
        tokenizer: Tokenizer,
        metrics: RevisionMetrics,
    ) -> None:
        self._share = config.canary_share
        self._registry = registry
        self._queue = queue
        self._tokenizer = tokenizer
        self._metrics = metrics
        # It has no directory, where a copy's look-up would be ahead of a real request's.
        self._dispatcher = Dispatcher(config, registry, None, canary=True)
        self._copies: dict[ShadowCopy, None] = {}  # oldest first
        self._loop_share = self._canary_queue_s = 0.0
        self._is_closed = False
        self._watching = asyncio.create_task(self._watch())

    def draw(self, request: ValidRequest) -> ShadowCopy | None:
        """Call it once the request itself has been placed."""
        if random.random() >= self._share:
            return None
        canaries = ready_canaries(self._registry, request.longest_tokens)
        slots: float = sum(each.worker.max_num_seqs for each in canaries)
        other_loads = (each.worker.account.others for each in canaries)
        slots -= sum(load.streams for load in other_loads if load)
        open_answers = sum(copy.request.answers for copy in self._copies)
        known = canaries or self._registry.canaries
        revision = Revision(known[0].info.config_version if known else "none", "shadow")
        if self._is_closed or not may_start(self._pressure(), request.answers, open_answers, slots):
            self._metrics.count(revision, "dropped")
            return None
        copy = ShadowCopy(request, self._dispatcher, self._tokenizer, self._metrics, revision)
        self._copies[copy] = None
        copy.task.add_done_callback(lambda _: self._copies.pop(copy))
        return copy

    def close(self) -> None:
        self._is_closed = True
        self._watching.cancel()
        for copy in self._copies:
            copy.end("dropped")

    def _pressure(self) -> Pressure:
        queue_share = self._queue.places.total() / self._queue.limit
        return Pressure(self._loop_share, queue_share, self._canary_queue_s)

    @restart_on_error
    async def _watch(self) -> None:
        while True:
            began_s, busy_s = time.monotonic(), time.thread_time()
            await asyncio.sleep(_INTERVAL_S)
            passed_s = time.monotonic() - began_s
            self._loop_share = (time.thread_time() - busy_s) / passed_s
            canaries = ready_canaries(self._registry, 0)
            has_queue = canaries and all(each.report.waiting for each in canaries)
            self._canary_queue_s = self._canary_queue_s + passed_s if has_queue else 0
            dropped = to_drop(self._pressure(), len(self._copies))
            for age, copy in enumerate(reversed(self._copies)):
                if age < dropped or copy.holds_up_a_drain:
                    copy.end("dropped")
