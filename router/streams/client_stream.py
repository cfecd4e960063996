"""A stream that a client reads. It is timed and reported, and its last chunk tells its route."""

import dataclasses
from collections.abc import Iterator

from splitserve.core.outputs import Chunk, Route, Usage
from splitserve.router.admission.request import ValidRequest
from splitserve.router.routing.dispatch import Assigner
from splitserve.router.streams.cursor import Cursor, KnownOutput, checksum_of
from splitserve.router.streams.resume_token import ResumePoint, resume_error
from splitserve.router.streams.searches import Search
from splitserve.router.streams.shadow import Shadow, ShadowCopy
from splitserve.router.streams.stream import Stream
from splitserve.router.telemetry.metrics import RequestTimer
from splitserve.router.telemetry.reporter import Reporter
from splitserve.router.telemetry.revision_metrics import Revision
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import Keep


class ClientStream(Stream):
    def __init__(
        self,
        request: ValidRequest,
        assigner: Assigner,
        tokenizer: Tokenizer,
        reporter: Reporter,
        shadow: Shadow | None,
        cursor: Cursor,
    ) -> None:
        super().__init__(request, assigner, tokenizer)
        self._reporter = reporter
        self._shadow = None if cursor.resumed else shadow
        self._cursor = cursor
        self._copy: ShadowCopy | None = None
        self._is_queued = True
        shape = request.subrequests[0].shape
        self._timer = RequestTimer(reporter.metrics, shape, request.arrived_s)
        for prompt, search in enumerate(self._searches):
            keep = Keep(key=cursor.key, attempt=cursor.stream.attempt, prompt=prompt)
            for answer in search.answers:
                answer.keep = keep

    def resume(
        self, point: ResumePoint, registry: WorkerRegistry, known: KnownOutput | None
    ) -> None:
        """Call it before `start`. Each answer goes first to the worker that keeps its output."""
        keepers = {connection.tag: connection for connection in registry.connections.values()}
        for index, answer in enumerate(self._answers):
            position, is_last = point.positions[index], index == point.progress.last_index
            answer.resume(position, point.progress.last_start if is_last else position)
            answer.last_keeper = keepers.get(point.worker_tags[index])
        self._searches[0].last.notes.append("its client resumed it")
        first = self._answers[0]
        if known and known.token_ids and not first.request.sampling.logprobs:  # it has no scores
            first.revision = self._cursor.revision = known.revision
            first.on_tokens(known.token_ids)

    def _has_caught_up(self) -> bool:
        if not (point := self._cursor.resumed):
            return True
        outputs = []
        for answer, position in zip(self._answers, point.positions, strict=True):
            if (token_ids := answer.had_ids()) is None or (position and not answer.token_ids):
                return False
            outputs.append(token_ids)
        if checksum_of(outputs) != point.progress.checksum:
            self._timer.end("refused")
            raise resume_error("is stale: no worker has its output, which came out differently")
        for search in self._searches:  # a kept output's prompt was charged the first time
            start = search.first.first_start
            if search.first.revision or (start and start.start.recalled_tokens):
                self.request.context.quota.spent_tokens -= len(search.first.request.prompt_ids)
        return True

    def _replay_order(self) -> Iterator[int]:
        """The client's last chunk comes last, as it may have had only some of its events."""
        if point := self._cursor.resumed:
            last = point.progress.last_index
            for index in sorted(range(len(self._answers)), key=last.__eq__):
                answer = self._answers[index]
                while answer.position < point.positions[index] and answer.has_chunk:
                    yield index

    def _on_placed(self) -> None:
        self._timer.revision = _revision(self._searches[0])
        if self._shadow:
            self._copy = self._shadow.draw(self.request)

    def _on_wake(self) -> None:
        if self._is_queued and self._has_begun():
            self._is_queued = False
            if start := self._searches[0].first.first_start:
                self._cursor.revision = start.assignment.decode.revision
            self.request.context.leave_queue()

    def _on_chunk(self, chunk: Chunk, is_last: bool) -> None:
        answer = self._answers[chunk.index]
        tag = answer.assignment.decode.tag if answer.assignment else 0
        if not self._cursor.advance(chunk.index, answer.position, chunk.token_ids, tag):
            self._timer.saw(chunk)
        chunk.cached_tokens = self._searches[0].first.cached_tokens
        if not is_last:
            return
        searches = self._searches
        chunk.usage = _usage(searches)
        chunk.route = _route(searches[0])
        assert searches[0].first.first_start and chunk.finish_reason
        if searches[0].first.first_start.start.was_counted:
            return self._timer.end(chunk.finish_reason)
        self._timer.finish(chunk, any(_revision(each).track == "stable" for each in searches))
        for search in searches:
            first = search.first
            assert first.first_start
            hit_tokens = first.first_start.start.hit_tokens
            self._reporter.metrics.count_hits(first.request, _cached_tokens(search), hit_tokens)
        self._learn_lengths()

    def _on_end(self, outcome: str) -> None:
        self._timer.end(outcome)
        for keeper in {keeper for answer in self._answers for keeper in answer.keepers}:
            keeper.close_stream(
                self._cursor.key, self._cursor.stream.attempt, outcome == "finished"
            )
        if (facts := self.request.context.facts) is not None:
            facts |= self._timer.facts() | self._facts()
        if self._copy and outcome != "finished":
            self._copy.end("cancelled")
        for search in self._searches:
            output_tokens = sum(len(answer.token_ids) for answer in search.answers)
            arrived_s = self.request.arrived_s
            self._reporter.record(search.first.request, arrived_s, outcome, output_tokens)

    def _has_begun(self) -> bool:
        """Every prompt has had its first token."""
        return all(search.first.first_start for search in self._searches)

    def _facts(self) -> dict[str, object]:
        usage, search = _usage(self._searches), self._searches[0]
        facts: dict[str, object] = {"prompt_tokens": usage.prompt_tokens}
        facts["completion_tokens"] = usage.completion_tokens
        if self._cursor.resumed:
            facts["resumed_request_id"] = self._cursor.reply_id
        if self._has_begun():
            facts["cached_tokens"] = usage.cached_tokens
        if search.first.first_start and search.last.assignment:
            facts["route"] = dataclasses.asdict(_route(search))
        elif search.last.assignment:
            facts["route"] = {"decode_worker": search.last.assignment.decode.info.id}
        return facts


def _revision(search: Search) -> Revision:
    assert search.last.assignment
    connection = search.last.assignment.decode
    return Revision(connection.info.config_version, connection.track)


def _usage(searches: list[Search]) -> Usage:
    answers = [answer for search in searches for answer in search.answers]
    return Usage(
        prompt_tokens=sum(len(search.first.request.prompt_ids) for search in searches),
        completion_tokens=sum(len(a.token_ids) for a in answers if a.request.max_tokens),
        cached_tokens=sum(map(_cached_tokens, searches)),
        reasoning_tokens=sum(a.reasoning_tokens for a in answers if a.request.max_tokens),
    )


def _cached_tokens(search: Search) -> int:
    return min(generation.cached_tokens for generation in (search.first, *search.answers))


def _route(search: Search) -> Route:
    first, last = search.first, search.last
    assert first.first_start and last.assignment
    assignment, start = first.first_start
    planned = assignment.route
    source = planned.prefill or planned.holder
    notes = [assignment.reservation.reason]
    if start.fill_error:
        origin = f"the hand-off from {source.id}" if source else "a reload"
        notes.append(f"{origin} failed ({start.fill_error})")
    elif source and not start.transferred_tokens:
        notes.append(f"{source.id} had no whole block that the decode worker lacked")
    took_part = (source if start.transferred_tokens else None, planned.decode)
    return Route(
        shape=first.request.shape,
        reason="; ".join(notes + last.notes),
        prefill_worker=next((w.id for w in took_part if w and w.role == "prefill"), None),
        decode_worker=last.assignment.decode.info.id,
        transferred_tokens=start.transferred_tokens,
        queue_ms=round(start.queue_ms, 3),
        prefill_ms=round(start.prefill_ms, 3),
        transfer_ms=round(start.transfer_ms, 3),
        predicted_ttft_ms=round(planned.ttft_ms, 3),
    )
