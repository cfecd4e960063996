"""Tells of each request as it ends: a log line, a span and a trace entry. None holds its text."""

import asyncio
import contextlib
import logging
import re
import socket
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from splitserve.config import Config
from splitserve.core.errors import AuthenticationError, InvalidRequestError, UnavailableError
from splitserve.router.admission.quotas import RefusalError, RequestContext
from splitserve.router.admission.request import Subrequest
from splitserve.router.routing.dispatch import Dispatcher
from splitserve.router.telemetry.metrics import Metrics
from splitserve.router.telemetry.recorder import TraceEntry, TraceOrigin, TraceRecorder
from splitserve.telemetry.logs import fields
from splitserve.telemetry.tracing import Tracer, annotate, end_span, traceparent_of

logger = logging.getLogger(__name__)
_CALLER_ID = re.compile(r"[!-~][ -~]{0,255}")  # what is safe in a header and in a log line


class Call(NamedTuple):
    """A request as logs and traces know it."""

    id: str  # minted here, so that no client can make two requests share one
    headers: Mapping[str, object]

    @classmethod
    def mint(cls, prefix: str, headers: Mapping[str, object]) -> "Call":
        return cls(f"{prefix}-{uuid.uuid4().hex}", headers)


def client_request_id(headers: Mapping[str, object]) -> str:
    given = str(headers.get("x-request-id", "")).strip()
    return given if _CALLER_ID.fullmatch(given) else ""


class Reporter:
    def __init__(
        self,
        config: Config,
        metrics: Metrics,
        dispatcher: Dispatcher,
        trace: TraceOrigin | None = None,
    ) -> None:
        self.metrics = metrics
        self._dispatcher = dispatcher
        path = config.record_trace
        self._recorder = TraceRecorder(path, config.keyed_tenants, trace) if path else None
        self._tracer = Tracer(config, "router", socket.gethostname())
        self._writes_lines = config.log_format == "json"

    @contextlib.contextmanager
    def reporting(self, context: RequestContext, call: Call | None) -> Iterator[None]:
        """Surrounds the whole of a request."""
        try:
            with self._describing(context, call) if call else contextlib.nullcontext():
                yield
        except RefusalError as refusal:
            self.count_refusal(context, refusal.cause)
            raise

    def count_refusal(self, context: RequestContext, cause: str) -> None:
        self.metrics.refusals.labels(context.tenancy.name, cause).inc()

    @contextlib.contextmanager
    def recording_refusal(self, context: RequestContext) -> Iterator[None]:
        """Surrounds a step that may turn a request away before its prompts are known."""
        arrived_s = time.monotonic()
        try:
            yield
        except UnavailableError:
            if self._recorder:
                self._recorder.add(TraceEntry(arrived_s, context.tenancy, "unread"))
            raise

    def record(
        self, request: Subrequest, arrived_s: float, outcome: str, output_tokens: int = 0
    ) -> None:
        """A client that was not served is taken to have wanted an answer of the usual length."""
        if not self._recorder:
            return
        ids, n = request.prompt_ids, request.sampling.n
        tokens = round(output_tokens / n)
        if not tokens or outcome == "failed":
            tokens = max(tokens, self._dispatcher.expected_tokens(request, len(ids)))
        tenancy, salt = request.context.tenancy, request.cache_salt
        self._recorder.add(TraceEntry(arrived_s, tenancy, outcome, ids, tokens, n, salt))

    async def close(self) -> None:
        await self._tracer.close()
        if self._recorder:
            await asyncio.to_thread(self._recorder.close)

    @contextlib.contextmanager
    def _describing(self, context: RequestContext, call: Call) -> Iterator[None]:
        context.request_id = call.id
        began_s = time.monotonic()
        span = self._tracer.begin("request", call.headers)
        context.traceparent = traceparent_of(span)
        if not (self._writes_lines or context.traceparent):
            yield
            return
        facts = context.facts = {"request_id": call.id, "tenant": context.tenancy.name}
        if given := client_request_id(call.headers):
            facts["client_request_id"] = given
        try:
            yield
        except Exception as error:
            facts.setdefault("outcome", _outcome(error))
            if isinstance(error, RefusalError):
                facts["cause"] = error.cause
            raise
        finally:
            outcome = facts.setdefault("outcome", "cancelled")
            annotate(span, facts)
            end_span(span, str(outcome) if outcome in ("failed", "unavailable") else None)
            if self._writes_lines:
                facts["duration_ms"] = round((time.monotonic() - began_s) * 1e3, 3)
                if context.traceparent:
                    facts["trace_id"] = context.traceparent.split("-")[1]
                logger.info("request ended", extra=fields(**facts))


def _outcome(error: Exception) -> str:
    """The outcome of a request that got no further than its checks."""
    if isinstance(error, UnavailableError):
        return "refused" if isinstance(error, RefusalError) else "unavailable"
    if isinstance(error, ClientDisconnect):
        return "cancelled"
    is_clients = isinstance(error, InvalidRequestError | AuthenticationError | HTTPException)
    return "invalid" if is_clients else "failed"
