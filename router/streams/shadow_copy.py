"""One request, run again on canary workers for its timings alone."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Sequence

from splitserve.core.errors import SplitserveError
from splitserve.router.admission.quotas import Queue, Quota, RefusalError, RequestContext
from splitserve.router.admission.validation import ValidRequest
from splitserve.router.routing.dispatch import Dispatcher
from splitserve.router.streams.searches import Search, search_of
from splitserve.router.telemetry.revision_metrics import Revision, RevisionMetrics
from splitserve.telemetry.logs import fields
from splitserve.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Copy:
    """Starts when made. It is never resumed or moved, and shares no state with its original."""

    def __init__(
        self,
        requests: Sequence[ValidRequest],
        arrived_s: float,
        tokenizer: Tokenizer,
        dispatcher: Dispatcher,
        metrics: RevisionMetrics,
        revision: Revision,
    ) -> None:
        self.answers = len(requests) * requests[0].sampling.n
        self._ticket = RequestContext(
            Quota(requests[0].ticket.tenancy, self.answers), Queue(0), None
        )
        self._ticket.request_id = requests[0].ticket.request_id
        self._dispatcher, self._metrics, self._revision = dispatcher, metrics, revision
        self._arrived_s = self._first_s = self._last_s = arrived_s
        self._tokens = 0  # of its first answer, as for a real request's latencies
        self._searches: list[Search] = []
        self._has_ended = False
        self.task = asyncio.create_task(self._run(requests, tokenizer))

    @property
    def holds_up_a_drain(self) -> bool:
        bookings = (search.last.booking for search in self._searches)
        return any(booking and booking.decode.draining for booking in bookings)

    def end(self, outcome: str) -> None:
        """Only the first outcome counts."""
        if not self._has_ended:
            self._has_ended = True
            self.task.cancel()
            for search in self._searches:
                search.close()
            self._metrics.count(self._revision, outcome)

    async def _run(self, requests: Sequence[ValidRequest], tokenizer: Tokenizer) -> None:
        try:
            changed = asyncio.Event()
            copies = (dataclasses.replace(request, ticket=self._ticket) for request in requests)
            self._searches = [search_of(request, changed, tokenizer) for request in copies]
            self.end(await self._generate(changed))
        except RefusalError:
            self.end("dropped")
        except SplitserveError:
            self.end("failed")
        except Exception:
            logger.exception("a copy failed", extra=fields(request_id=self._ticket.request_id))
            self.end("failed")

    async def _generate(self, changed: asyncio.Event) -> str:
        await self._advance()
        booking = self._searches[0].first.booking
        assert booking
        self._revision = Revision(booking.decode.info.config_version, "shadow")
        answers = [(answer, s.first) for s in self._searches for answer in s.answers]
        unfinished = len(answers)
        while True:
            await changed.wait()
            changed.clear()
            if self._ticket.losses:
                return "failed"
            if self.holds_up_a_drain:
                return "dropped"
            await self._advance()
            for index, (answer, first) in enumerate(answers):
                if chunk := answer.take_chunk(first):
                    if not index and chunk.token_ids:
                        self._saw(len(chunk.token_ids))
                    unfinished -= chunk.finish_reason is not None
                    if chunk.finish_reason and not unfinished:
                        self._finish()
                        return chunk.finish_reason

    async def _advance(self) -> None:
        for search in self._searches:
            await search.advance(self._dispatcher)

    def _saw(self, tokens: int) -> None:
        self._last_s = time.monotonic()
        if not self._tokens:
            self._first_s = self._last_s
            self._metrics.observe_ttft(self._revision, self._first_s - self._arrived_s)
        self._tokens += tokens

    def _finish(self) -> None:
        if self._tokens > 1:
            tpot_s = (self._last_s - self._first_s) / (self._tokens - 1)
            self._metrics.observe_tpot(self._revision, tpot_s)
        for search in self._searches:
            for answer in search.answers:
                self._dispatcher.learn(answer.request, len(answer.token_ids))
