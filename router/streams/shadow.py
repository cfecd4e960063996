"""Copies a share of the requests to canary workers, for as long as there is room to spare."""

import asyncio
import random
import time
from collections.abc import Sequence

from splitserve.config import Config
from splitserve.core.tasks import restart_on_error
from splitserve.router.admission.quotas import Queue
from splitserve.router.admission.validation import ValidRequest
from splitserve.router.routing.candidates import ready_canaries
from splitserve.router.routing.dispatch import Dispatcher
from splitserve.router.routing.placement.shedding import Pressure, may_start, to_drop
from splitserve.router.streams.shadow_copy import Copy
from splitserve.router.telemetry.revision_metrics import Revision, RevisionMetrics
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.text.tokenizer import Tokenizer

_INTERVAL_S = 0.25  # that of the workers' reports


class Shadow:
    def __init__(
        self,
        config: Config,
        fleet: WorkerRegistry,
        queue: Queue,
        tokenizer: Tokenizer,
        metrics: RevisionMetrics,
    ) -> None:
        self._share, self._fleet, self._queue = config.canary_share, fleet, queue
        self._tokenizer, self._metrics = tokenizer, metrics
        # Without the directory, where a copy's look-up would be ahead of a real request's.
        self._dispatcher = Dispatcher(config, fleet, None, canary=True)
        self._copies: dict[Copy, None] = {}  # oldest first
        self._loop_share = self._canary_queue_s = 0.0
        self._is_closed = False
        self._watching = asyncio.create_task(self._watch())

    def draw(self, requests: Sequence[ValidRequest], arrived_s: float) -> Copy | None:
        """Call it once the request itself has been placed."""
        if random.random() >= self._share:
            return None
        links = ready_canaries(self._fleet, max(request.longest_tokens for request in requests))
        others = (link.worker.account.others for link in links)
        seats = sum(x.worker.max_num_seqs for x in links) - sum(x.streams for x in others if x)
        answers = len(requests) * requests[0].sampling.n
        open_answers = sum(copy.answers for copy in self._copies)
        known = links or [link for link in self._fleet.links.values() if link.is_canary]
        revision = Revision(known[0].info.config_version if known else "none", "shadow")
        if self._is_closed or not may_start(self._pressure(), answers, open_answers, seats):
            self._metrics.count(revision, "dropped")
            return None
        copy = Copy(requests, arrived_s, self._tokenizer, self._dispatcher, self._metrics, revision)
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
            passed_s, links = time.monotonic() - began_s, ready_canaries(self._fleet, 0)
            self._loop_share = (time.thread_time() - busy_s) / passed_s
            has_queue = links and all(link.report.waiting for link in links)
            self._canary_queue_s = self._canary_queue_s + passed_s if has_queue else 0
            dropped = to_drop(self._pressure(), len(self._copies))
            for age, copy in enumerate(reversed(self._copies)):
                if age < dropped or copy.holds_up_a_drain:
                    copy.end("dropped")
