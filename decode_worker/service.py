"""Runs a router's jobs and streams their tokens back, one message a step."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import grpc
from opentelemetry.trace import Span

from splitserve.config import Role
from splitserve.decode_worker.jobs import edited_ids, sequence_of
from splitserve.decode_worker.outbox import Outbox
from splitserve.decode_worker.outputs import KeptOutputs, Output, TakenOverError
from splitserve.decode_worker.routers import AttachedRouters, Reporting
from splitserve.engine.engine import clock_ms
from splitserve.engine.processors import Processor, ProcessorError
from splitserve.engine.sequence import Event, Failed, Reserved, Sequence, Token
from splitserve.engine.step import SchedulerLimits
from splitserve.engine.thread import EngineThread
from splitserve.kv_transfer.fill import Fill, Transfers
from splitserve.kv_transfer.messages import score_message, token_problem
from splitserve.telemetry.logs import fields
from splitserve.telemetry.tracing import annotate, end_span
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.decode_pb2_grpc import DecodeServicer
from splitserve.v1.prefill_pb2 import Source
from splitserve.v1.score_pb2 import Score

logger = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[pb.AttachRequest, pb.AttachResponse]


class ReportedStatus(Reporting, Protocol):
    """What routers read and change of the worker as a whole."""

    info: pb.WorkerInfo
    profiles: dict[Role, SchedulerLimits]
    draining: asyncio.Event
    routers: int


class GrammarMasks(Protocol):
    async def mask(self, grammar: str, tokens: list[int], prompt_tokens: int) -> Processor: ...


class DecodeService(DecodeServicer):
    def __init__(
        self,
        engine: EngineThread,
        transfers: Transfers,
        grammars: GrammarMasks,
        status: ReportedStatus,
    ) -> None:
        self.engine = engine
        self.transfers = transfers
        self.grammars = grammars
        self.status = status
        self.outputs = KeptOutputs()
        self.routers = AttachedRouters(status)
        status.info.job_fields.extend(pb.Job.DESCRIPTOR.fields_by_name)

    async def Attach(  # type: ignore[override]
        self, requests: AsyncIterator[pb.AttachRequest], context: Context
    ) -> None:
        status = self.status
        if status.state:
            return await context.write(pb.AttachResponse(info=status.info, report=status.report()))
        router = self.routers.attach()
        session = _Session(self, router.outbox)
        status.routers += 1
        jobs = router.send(context.write), router.keep_reporting()
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            async for request in requests:
                router.hear(request)
                self.outputs.note_counted(each.key for each in request.closed if each.was_counted)
                for job in request.jobs:
                    try:
                        session.start(job)
                    except Exception as error:
                        session.give_back(job.id, job.origin.request_id, error)
                for job_id in request.cancelled:
                    session.end(job_id)
                for closed in request.closed:
                    self.outputs.close(closed.key, closed.attempt, session)
                if request.drain:
                    status.draining.set()
        finally:
            self.routers.detach(router)
            status.routers -= 1
            for task in tasks:
                task.cancel()
            for job_id in list(session.jobs):
                session.end(job_id)
            self.outputs.close_all(session)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def ChangeRole(
        self, request: pb.ChangeRoleRequest, context: Any
    ) -> pb.ChangeRoleResponse:
        info, profiles = self.status.info, self.status.profiles
        role = next((role for role in profiles if role == request.role), None)
        if not role or (info.pool and role != info.role):
            problem = f"belongs to the pool {info.pool}" if role else "has no such role"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"{info.id} {problem}")
        elif role != info.role:
            logger.info("%s: from %s to %s", info.id, info.role, role)
            info.role = role
            self.engine.change_limits(profiles[role])
            self.routers.report_to_all()  # the role now, and the limits after the step under way
            self.engine.after_orders(self.routers.report_to_all)
        return pb.ChangeRoleResponse()


@dataclass(slots=True)
class _RunningJob:
    id: int
    sequence: Sequence
    source: Source
    arrived_ms: float
    request_id: str
    span: Span
    start: pb.JobStart = field(default_factory=pb.JobStart)
    compiling: asyncio.Task[None] | None = None
    fill: Fill | None = None
    expiry: asyncio.TimerHandle | None = None
    output: Output | None = None
    started: bool = False


class _Session:
    """One router's jobs."""

    def __init__(self, service: DecodeService, outbox: Outbox) -> None:
        self.jobs: dict[int, _RunningJob] = {}
        self._outbox = outbox
        self._engine = service.engine
        self._transfers = service.transfers
        self._grammars = service.grammars
        self._outputs = service.outputs
        self._status = service.status

    def start(self, job: pb.Job) -> None:
        longest = job.prompt_tokens + job.max_tokens
        info = self._status.info
        if problem := token_problem(info, job.token_ids, longest, edited_ids(job)):
            self._warn(job.origin.request_id, f"refused a job: {problem}")
            self._outbox.message.refused[job.id] = problem
            self._outbox.wake()
            return
        try:
            output = self._outputs.open(job, self) if job.HasField("keep") else None
        except TakenOverError:
            return self._give_up(job.id)
        recalled = self._recall(job, output) if output else []
        is_whole = len(job.token_ids) >= longest
        if recalled and (is_whole or recalled[-1] in job.stop_token_ids):
            return
        parent = self.jobs.get(job.parent_id) if job.HasField("parent_id") else None
        sequence = sequence_of(job, parent.sequence if parent else None, info.vocab_size)
        request_id = job.origin.request_id
        span = self._transfers.tracer.follow("decode", job.origin.traceparent)
        annotate(span, {"request_id": request_id, "choice": job.choice})
        running = _RunningJob(job.id, sequence, job.source, clock_ms(), request_id, span)
        self.jobs[job.id] = running
        running.output, running.started = output, bool(recalled)
        if output:
            output.on_takeover = functools.partial(self._give_up, job.id)
        if job.HasField("timeout_ms"):
            loop = asyncio.get_running_loop()
            running.expiry = loop.call_later(job.timeout_ms / 1e3, self.end, job.id)
        if job.grammar:
            running.compiling = asyncio.create_task(self._compile(running, job.grammar))
        else:
            self._submit(running)

    def end(self, job_id: int) -> None:
        if running := self.jobs.pop(job_id, None):
            sequence = running.sequence
            self._engine.release(sequence)
            if running.output:
                running.output.on_takeover = None
            annotate(running.span, {"output_tokens": len(sequence.tokens) - sequence.prompt_tokens})
            end_span(running.span)
            for pending in (running.compiling, running.fill, running.expiry):
                if pending:
                    pending.cancel()

    def give_back(self, job_id: int, request_id: str, error: Exception) -> None:
        """An unexpected error ends this job alone, and its router may place it again."""
        about = fields(request_id=request_id, worker=self._status.info.id)
        logger.error("%s: a job met an error", self._status.info.id, exc_info=error, extra=about)
        self._outbox.message.refused[job_id] = f"an internal {type(error).__name__}"
        self._outbox.hurry(job_id)
        self.end(job_id)

    def _recall(self, job: pb.Job, output: Output) -> list[int]:
        """Sends the kept tokens that the job lacks, and makes it go on after them."""
        known = len(job.token_ids) - job.prompt_tokens
        if recalled := output.token_ids[known:].tolist():
            start = self._outbox.message.starts.add()
            start.ParseFromString(output.start)
            start.job_id, start.recalled_tokens = job.id, len(recalled)
            start.was_counted = self._outputs.was_counted(job.keep.key)
            scores = map(Score.FromString, output.scores[known:])
            for token_id in recalled:
                self._outbox.add_token(job.id, token_id, next(scores, None))
            self._outbox.hurry(job.id)
            job.token_ids.extend(recalled)
            job.score_prompt, job.claim.slack_ms = False, 0
            job.ClearField("source")
        return recalled

    def _give_up(self, job_id: int) -> None:
        self._outbox.message.taken_over.append(job_id)
        self._outbox.hurry(job_id)
        self.end(job_id)

    async def _compile(self, running: _RunningJob, grammar: str) -> None:
        sequence = running.sequence
        try:
            mask = await self._grammars.mask(grammar, sequence.tokens, sequence.prompt_tokens)
            sequence.processors.append(mask)
            self._submit(running)
        except ProcessorError as error:
            self._on_event(running, Failed(sequence, str(error)))
        except Exception as error:
            self.give_back(running.id, running.request_id, error)

    def _submit(self, running: _RunningJob) -> None:
        self._engine.submit(running.sequence, functools.partial(self._on_event, running))

    def _on_event(self, running: _RunningJob, event: Event) -> None:
        try:
            self._pass_on(running, event)
        except Exception as error:  # or the other jobs' tokens of this step would be lost
            self.give_back(running.id, running.request_id, error)

    def _pass_on(self, running: _RunningJob, event: Event) -> None:
        if isinstance(event, Token):
            output = running.output
            if not running.started:
                running.started = True
                running.span.add_event("first token")
                self._outbox.message.starts.append(start := _job_start(running))
                self._outbox.hurry(running.id)
                if output:
                    self._outputs.add_start(output, start)
            score = score_message(event.score) if event.score else None
            if output and score is not None:
                self._outputs.add_score(output, score)
            if output and output.is_kept:
                output.token_ids.append(event.token_id)
            self._outbox.add_token(running.id, event.token_id, score)
            if event.finish_reason:
                self._outbox.hurry(running.id)
            if event.finish_reason and event.sequence.parks:
                self._engine.ignore(event.sequence)
            elif event.finish_reason:
                self.end(running.id)
        elif isinstance(event, Failed):
            self._fail(running, event)
        elif isinstance(event, Reserved):
            running.fill = Fill(
                self._transfers,
                event,
                running.source,
                running.start,
                running.request_id,
                running.span,
            )

    def _fail(self, running: _RunningJob, event: Failed) -> None:
        if event.may_resume:
            self._warn(running.request_id, f"gave a job back: {event.cause}")
            self._outbox.message.refused[running.id] = event.cause
        elif event.is_server_fault:
            self._warn(running.request_id, f"a job failed: {event.cause}")
            self._outbox.message.failed[running.id] = event.cause
            self._outbox.message.server_faults.append(running.id)
        else:
            self._warn(running.request_id, "a job failed")  # its cause may quote the request
            self._outbox.message.failed[running.id] = event.cause
        end_span(running.span, "failed")
        self._outbox.hurry(running.id)
        self.end(running.id)

    def _warn(self, request_id: str, message: str) -> None:
        worker = self._status.info.id
        logger.warning(
            "%s: %s", worker, message, extra=fields(request_id=request_id, worker=worker)
        )


def _job_start(running: _RunningJob) -> pb.JobStart:
    sequence, fill, start = running.sequence, running.fill, running.start
    assert sequence.admitted_ms is not None
    start.job_id = running.id
    start.cached_tokens = sequence.cached_tokens
    start.queue_ms += max(sequence.admitted_ms - running.arrived_ms, 0)
    start.prefill_ms += clock_ms() - (fill.ended_ms if fill else sequence.admitted_ms)
    if sequence.scoring:
        start.prompt_scores.extend(map(score_message, sequence.scoring.scores))
    return start
