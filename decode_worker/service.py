"""Runs a router's jobs and streams their tokens back, one message a step."""

import asyncio
import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass

import grpc

from splitserve.decode_worker.handoff import Handoff
from splitserve.decode_worker.jobs import sequence_of
from splitserve.engine.engine import clock_ms
from splitserve.engine.processors import ProcessorError
from splitserve.engine.sequence import Event, Failed, Reserved, Sequence, Token
from splitserve.kv_transfer.connections import Connections
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.decode_pb2_grpc import DecodeServicer
from splitserve.v1.score_pb2 import Score
from splitserve.worker.host import Host

_REPORT_INTERVAL_S = 0.25
Context = grpc.aio.ServicerContext[pb.AttachRequest, pb.AttachResponse]


class DecodeService(DecodeServicer):
    def __init__(self, host: Host) -> None:
        self._host = host
        self._sessions: set[_Session] = set()
        self.channels: Connections[grpc.aio.Channel] = Connections(lambda c: c.close())

    async def Attach(  # type: ignore[override]
        self, requests: AsyncIterator[pb.AttachRequest], context: Context
    ) -> None:
        session = _Session(self._host, self.channels)
        self._sessions.add(session)
        tasks = [asyncio.create_task(job) for job in (session.send(context), self._report(session))]
        try:
            async for request in requests:
                for job in request.jobs:
                    session.start(job)
                for job_id in request.cancelled:
                    session.end(job_id)
        finally:
            self._sessions.remove(session)
            for task in tasks:
                task.cancel()
            for job_id in list(session.jobs):
                session.end(job_id)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _report(self, session: "_Session") -> None:
        while True:
            await asyncio.sleep(_REPORT_INTERVAL_S)
            report = self._host.report()
            report.foreign_jobs = sum(len(other.jobs) for other in self._sessions - {session})
            session.report(report)


@dataclass(slots=True)
class _Running:
    id: int
    sequence: Sequence
    prefill: pb.Peer
    arrived_ms: float
    compiling: asyncio.Task[None] | None = None
    handoff: Handoff | None = None
    started: bool = False


class _Session:
    def __init__(self, host: Host, channels: Connections[grpc.aio.Channel]) -> None:
        self.jobs: dict[int, _Running] = {}
        self._host = host
        self._channels = channels
        self._outgoing = pb.AttachResponse(info=host.info, report=host.report())
        self._has_news = asyncio.Event()

    def start(self, job: pb.Job) -> None:
        longest = job.prompt_tokens + job.max_tokens
        other_ids = [*job.logit_bias, *job.stop_token_ids]
        if problem := self._host.refusal(job.token_ids, longest, other_ids):
            self._outgoing.refused[job.id] = problem
            self._has_news.set()
            return
        parent = self.jobs.get(job.parent_id) if job.HasField("parent_id") else None
        sequence = sequence_of(job, parent.sequence if parent else None)
        running = self.jobs[job.id] = _Running(job.id, sequence, job.prefill, clock_ms())
        if job.grammar:
            running.compiling = asyncio.create_task(self._compile(running, job.grammar))
        else:
            self._submit(running)

    def end(self, job_id: int) -> None:
        if running := self.jobs.pop(job_id, None):
            self._host.engine.release(running.sequence)
            if running.compiling:
                running.compiling.cancel()
            if running.handoff:
                running.handoff.cancel()

    async def send(self, context: Context) -> None:
        while True:
            response, self._outgoing = self._outgoing, pb.AttachResponse()
            await context.write(response)
            await self._has_news.wait()
            self._has_news.clear()

    def report(self, report: pb.WorkerReport) -> None:
        self._outgoing.report.CopyFrom(report)
        self._has_news.set()

    async def _compile(self, running: _Running, grammar: str) -> None:
        sequence = running.sequence
        try:
            mask = await self._host.grammars.mask(grammar, sequence.tokens, sequence.prompt_tokens)
        except ProcessorError as error:
            self._on_event(running, Failed(sequence, str(error)))
        else:
            sequence.processors.append(mask)
            self._submit(running)

    def _submit(self, running: _Running) -> None:
        self._host.engine.submit(running.sequence, functools.partial(self._on_event, running))

    def _on_event(self, running: _Running, event: Event) -> None:
        if isinstance(event, Token):
            if not running.started:
                running.started = True
                self._outgoing.starts.append(_job_start(running))
            self._outgoing.job_ids.append(running.id)
            self._outgoing.token_ids.append(event.token_id)
            if event.score:
                self._outgoing.scores.add(job_id=running.id, score=Score(**event.score._asdict()))
            self._has_news.set()
            if event.finish_reason and event.sequence.parks:
                self._host.engine.ignore(event.sequence)
            elif event.finish_reason:
                self.end(running.id)
        elif isinstance(event, Failed):
            self._outgoing.failed[running.id] = event.cause
            self._has_news.set()
            self.end(running.id)
        elif isinstance(event, Reserved):
            running.handoff = Handoff(self._host, self._channels, running.prefill, event)


def _job_start(running: _Running) -> pb.JobStart:
    sequence, handoff = running.sequence, running.handoff
    assert sequence.admitted_ms is not None and sequence.cached_tokens is not None
    start = handoff.outcome if handoff else pb.JobStart()
    start.job_id = running.id
    start.cached_tokens = sequence.cached_tokens
    start.queue_ms += max(sequence.admitted_ms - running.arrived_ms, 0)
    start.prefill_ms += clock_ms() - (handoff.ended_ms if handoff else sequence.admitted_ms)
    if sequence.scoring:
        start.prompt_scores.extend(Score(**score._asdict()) for score in sequence.scoring.scores)
    return start
