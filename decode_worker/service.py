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
from splitserve.core.tasks import restart_on_error
from splitserve.decode_worker.jobs import edited_ids, sequence_of
from splitserve.decode_worker.outputs import KeptOutputs, Output, TakenOverError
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
_REPORT_INTERVAL_S = 0.25
_RELAY_INTERVAL_S = 0.01  # between two messages that tell a router of the others' loads
Context = grpc.aio.ServicerContext[pb.AttachRequest, pb.AttachResponse]


class ReportedStatus(Protocol):
    """What routers read and change of the worker as a whole."""

    info: pb.WorkerInfo
    profiles: dict[Role, SchedulerLimits]
    draining: asyncio.Event
    routers: int

    @property
    def state(self) -> str: ...

    def current_info(self) -> pb.WorkerInfo: ...

    def report(self) -> pb.WorkerReport: ...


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
        self._sessions: set[_Session] = set()
        status.info.job_fields.extend(pb.Job.DESCRIPTOR.fields_by_name)

    async def Attach(  # type: ignore[override]
        self, requests: AsyncIterator[pb.AttachRequest], context: Context
    ) -> None:
        status = self.status
        if status.state:
            return await context.write(pb.AttachResponse(info=status.info, report=status.report()))
        session = _Session(self)
        self._sessions.add(session)
        status.routers += 1
        self._note_load_change()
        jobs = session.send(context), self._report(session), self._relay(session)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            async for request in requests:
                for job in request.jobs:
                    try:
                        session.start(job)
                    except Exception as error:
                        session.give_back(job.id, job.origin.request_id, error)
                for job_id in request.cancelled:
                    session.end(job_id)
                for closed in request.closed:
                    self.outputs.close(closed.key, session, closed.was_counted)
                if request.drain:
                    status.draining.set()
                if request.HasField("load"):
                    session.load = request.load
                    session.load_ms = clock_ms()
                    self._note_load_change(session)
        finally:
            self._sessions.remove(session)
            status.routers -= 1
            self._note_load_change()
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
            self._report_to_all()  # the role now, and the limits after the step under way
            self.engine.after_orders(self._report_to_all)
        return pb.ChangeRoleResponse()

    def _report_to_all(self) -> None:
        for session in self._sessions:
            session.report()

    @restart_on_error
    async def _report(self, session: "_Session") -> None:
        while True:
            await asyncio.sleep(_REPORT_INTERVAL_S)
            session.report()

    @restart_on_error
    async def _relay(self, session: "_Session") -> None:
        while await session.others_changed.wait():
            session.others_changed.clear()
            loads = [other.aged_load() for other in self._sessions - {session}]
            session.tell(pb.AttachResponse(others=pb.RouterLoads(loads=loads)))
            await asyncio.sleep(_RELAY_INTERVAL_S)

    def _note_load_change(self, origin: "_Session | None" = None) -> None:
        for session in self._sessions - {origin}:
            session.others_changed.set()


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
    """One router's stream. Whatever happens between two writes goes out in one message."""

    def __init__(self, service: DecodeService) -> None:
        self.jobs: dict[int, _RunningJob] = {}
        self.load = pb.Load()  # that this router has put on the worker
        self.load_ms = clock_ms()  # when that came
        self.others_changed = asyncio.Event()
        self._engine = service.engine
        self._transfers = service.transfers
        self._grammars = service.grammars
        self._outputs = service.outputs
        self._status = status = service.status
        self._outgoing = pb.AttachResponse(info=status.current_info(), report=status.report())
        self._told_info = self._outgoing.info
        self._has_news = asyncio.Event()

    def aged_load(self) -> pb.Load:
        self.load.age_ms = clock_ms() - self.load_ms
        return self.load

    def report(self) -> None:
        news = pb.AttachResponse(report=self._status.report())
        info = self._status.current_info()
        if info != self._told_info:
            news.info.CopyFrom(info)
            self._told_info = news.info
        self.tell(news)

    def start(self, job: pb.Job) -> None:
        longest = job.prompt_tokens + job.max_tokens
        info = self._status.info
        if problem := token_problem(info, job.token_ids, longest, edited_ids(job)):
            self._warn(job.origin.request_id, f"refused a job: {problem}")
            self._outgoing.refused[job.id] = problem
            self._has_news.set()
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
        self._outgoing.refused[job_id] = f"an internal {type(error).__name__}"
        self._has_news.set()
        self.end(job_id)

    async def send(self, context: Context) -> None:
        while True:
            response, self._outgoing = self._outgoing, pb.AttachResponse()
            await context.write(response)
            await self._has_news.wait()
            self._has_news.clear()

    def tell(self, news: pb.AttachResponse) -> None:
        """It replaces unsent news of its kind."""
        for descriptor, value in news.ListFields():
            getattr(self._outgoing, descriptor.name).CopyFrom(value)
        self._has_news.set()

    def _recall(self, job: pb.Job, output: Output) -> list[int]:
        """Sends the kept tokens that the job lacks, and makes it go on after them."""
        known = len(job.token_ids) - job.prompt_tokens
        if recalled := output.token_ids[known:].tolist():
            start = self._outgoing.starts.add()
            start.ParseFromString(output.start)
            start.job_id, start.recalled_tokens = job.id, len(recalled)
            start.was_counted = self._outputs.was_counted(job.keep.key)
            for score in output.scores[known:]:
                self._outgoing.scores.add(job_id=job.id, score=Score.FromString(score))
            self._outgoing.token_ids.extend(recalled)
            self._outgoing.job_ids.extend([job.id] * len(recalled))
            self._has_news.set()
            job.token_ids.extend(recalled)
            job.score_prompt, job.claim.slack_ms = False, 0
            job.ClearField("source")
        return recalled

    def _give_up(self, job_id: int) -> None:
        self._outgoing.taken_over.append(job_id)
        self._has_news.set()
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
                self._outgoing.starts.append(start := _job_start(running))
                if output:
                    self._outputs.add_start(output, start)
            if event.score:
                score = score_message(event.score)
                self._outgoing.scores.add(job_id=running.id, score=score)
                if output:
                    self._outputs.add_score(output, score)
            if output and output.is_kept:
                output.token_ids.append(event.token_id)
            self._outgoing.token_ids.append(event.token_id)
            self._outgoing.job_ids.append(running.id)
            self._has_news.set()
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
            self._outgoing.refused[running.id] = event.cause
        elif event.is_server_fault:
            self._warn(running.request_id, f"a job failed: {event.cause}")
            self._outgoing.failed[running.id] = event.cause
            self._outgoing.server_faults.append(running.id)
        else:
            self._warn(running.request_id, "a job failed")  # its cause may quote the request
            self._outgoing.failed[running.id] = event.cause
        end_span(running.span, "failed")
        self._has_news.set()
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
