"""All that a protocol adapter needs. It calls `admit`, then `read`, then `accept`."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Coroutine, Iterator, Sequence
from typing import NamedTuple

from splitserve.config import Config
from splitserve.core.errors import InvalidRequestError, UnavailableError
from splitserve.core.outputs import Chunk
from splitserve.core.requests.sampling import RequestOptions, TokenIds
from splitserve.core.tasks import first_to_end, in_thread
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.admission.gate import Gate, Parsed, Parser
from splitserve.router.admission.keys import AdmittedTenant, Keys
from splitserve.router.admission.prompts import Prompt
from splitserve.router.admission.quotas import RefusalError, RequestContext
from splitserve.router.processes.siblings import Siblings
from splitserve.router.routing.assignment import clock_ms
from splitserve.router.routing.canary import CanarySplit
from splitserve.router.routing.dispatch import Dispatcher
from splitserve.router.streams.client_stream import ClientStream
from splitserve.router.streams.cursor import Cursor, KnownOutput
from splitserve.router.streams.resume_token import ResumeTokens
from splitserve.router.streams.shadow import Shadow
from splitserve.router.telemetry.client_faults import ClientFaults
from splitserve.router.telemetry.metrics import Metrics
from splitserve.router.telemetry.picker_metrics import PickerMetrics
from splitserve.router.telemetry.reporter import Call, Reporter
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.text.tokenizer import Tokenizer


class Accepted(NamedTuple):
    chunks: AsyncGenerator[Chunk, None]  # closing it frees the request
    prompt_tokens: int
    cursor: Cursor


class Router:
    def __init__(
        self,
        config: Config,
        keys: Keys,
        tokenizer: Tokenizer,
        registry: WorkerRegistry,
        directory: Directory | None,
        siblings: Siblings | None = None,
    ) -> None:
        self.config = config
        self.keys = keys
        self.tokenizer = tokenizer
        self.registry = registry
        self.directory = directory
        self._siblings = siblings
        self.resources = contextlib.AsyncExitStack()  # the adapters' own, which close with it
        self.is_draining = False
        self._detached: set[asyncio.Task[None]] = set()
        self.dispatcher = Dispatcher(config, registry, directory)
        self.metrics = Metrics(config, registry, self.dispatcher.placer)
        self.client_faults = ClientFaults(self.metrics.registry)
        self._gate = Gate(config, keys, tokenizer, registry)
        self.metrics.registry.register(PickerMetrics(self._gate.queue, registry))
        trace = siblings.assignment.trace_origin if siblings else None
        self._reporter = Reporter(config, self.metrics, self.dispatcher, trace)
        self._resume_tokens = functools.cache(
            functools.partial(ResumeTokens, config.cluster_secret)
        )
        self._split: CanarySplit | None = None
        self._shadow: Shadow | None = None
        if config.canary_share and config.canary_mode == "serve":
            self._split = CanarySplit(config, registry, directory, self.dispatcher)
        elif config.canary_share:
            revisions = self.metrics.revisions
            self._shadow = Shadow(config, registry, self._gate.queue, tokenizer, revisions)

    @property
    def ready(self) -> bool:
        """A new connection may go to any of the router's processes, so all must be."""
        return self.registry.ready and (not self._siblings or self._siblings.are_ready)

    async def next_change(self) -> None:
        """Of what `ready` depends on."""
        if self._siblings:
            return await first_to_end(self.registry.next_change(), self._siblings.next_change())
        await self.registry.next_change()

    async def scrape(self) -> bytes:
        return await (self._siblings.scrape() if self._siblings else self.metrics.render())

    @contextlib.contextmanager
    def admit(
        self,
        authorization: str | AdmittedTenant,
        timeout_s: float | None = None,
        call: Call | None = None,
    ) -> Iterator[RequestContext]:
        """Checks the key and the quotas before the body is read, so a flood is cheap to refuse.

        The request is open until the block ends. With a `call`, it gets a log line and a span.
        """
        context = self._gate.open(authorization, timeout_s)
        reporting = self._reporter.reporting(context, call)
        with contextlib.closing(context), reporting, self._counting_overflow(context):
            with self._reporter.recording_refusal(context):
                self._gate.check(context)
            yield context

    async def read(self, context: RequestContext, body: bytes, parse: Parser[Parsed]) -> Parsed:
        """Gives the request a place in the queue, and runs the protocol's parser on its body."""
        ignored: set[str] = set()
        with self._reporter.recording_refusal(context):
            parsed = await self._gate.parse(context, body, parse, ignored)
        self.client_faults.ignore(ignored)
        return parsed

    async def accept(
        self,
        prompts: Sequence[Prompt],
        sampling: RequestOptions,
        context: RequestContext,
        resume_token: str = "",
        known: KnownOutput | None = None,
    ) -> Accepted:
        """Validates and places the request. Any error that needs no worker is raised here."""
        if resume_token and not sampling.is_resumable:
            raise InvalidRequestError("only a stream can be resumed; set stream to true", "stream")
        tokens = self._resume_tokens(context.tenancy.name)
        resumed = tokens.read(resume_token) if resume_token else None
        stream_id = resumed.stream.id if resumed else bytes.fromhex(context.request_id[-32:])
        if not resumed:
            self._refuse_if_swamped(context)
        try:
            with self._reporter.recording_refusal(context):
                request = await self._gate.validate(prompts, sampling, context, stream_id)
                cursor = Cursor(request, tokens, resumed)
                assigner = self._split.draw(request) if self._split else self.dispatcher
            for subrequest in request.subrequests:
                self.dispatcher.suspects.check(subrequest)
        except UnavailableError:  # after this point, it counts as a request that failed
            self._reporter.count_refusal(context, "unavailable")
            raise
        try:
            await self._gate.claim(context, request.answers, request.answers)
        except RefusalError:
            for subrequest in request.subrequests:
                self._reporter.record(subrequest, request.arrived_s, "refused")
            raise
        context.quota.spent_tokens += request.prompt_tokens
        stream = ClientStream(
            request, assigner, self.tokenizer, self._reporter, self._shadow, cursor
        )
        if resumed:
            context.is_placed = True  # so it is not refused as too late
            stream.resume(resumed, self.registry, known)
        try:
            return Accepted(await stream.start(), request.prompt_tokens, cursor)
        except RefusalError:
            context.quota.spent_tokens -= request.prompt_tokens
            raise

    async def tokenize(
        self, prompt: Prompt, context: RequestContext, add_special_tokens: bool | None = None
    ) -> list[int]:
        return await self._gate.tokenize(prompt, context, add_special_tokens)

    async def detokenize(self, token_ids: TokenIds, context: RequestContext) -> str:
        checked_ids = await self.tokenize(token_ids, context)
        return await in_thread(lambda: self.tokenizer.decode(checked_ids))

    def detach(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Runs work that no connection waits for. A drain waits for it, and `close` cancels it."""
        task = asyncio.create_task(work)
        self._detached.add(task)
        task.add_done_callback(self._detached.discard)
        return task

    async def finish_detached(self) -> None:
        while self._detached:
            await asyncio.wait(self._detached)

    def begin_drain(self) -> None:
        """It takes up no more work of its own accord."""
        self.is_draining = True
        if self._shadow:
            self._shadow.close()

    async def close(self) -> None:
        self.begin_drain()
        for task in self._detached:
            task.cancel()
        await self.finish_detached()
        await self.resources.aclose()
        await self._gate.close()
        await self._reporter.close()

    def _refuse_if_swamped(self, context: RequestContext) -> None:
        with self._reporter.recording_refusal(context):
            if late := self.dispatcher.placer.overload.judge_unread(context.tenancy, clock_ms()):
                raise RefusalError(late.cause, late.message, late.late_ms / 1e3)

    @contextlib.contextmanager
    def _counting_overflow(self, context: RequestContext) -> Iterator[None]:
        try:
            yield
        except RefusalError as refusal:
            if refusal.cause == "queue":
                self.dispatcher.placer.overload.count_overflow(context.tenancy, clock_ms())
            raise
