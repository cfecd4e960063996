"""Tells of each request as it ends, in a log line and a span. Neither holds any of its text."""

import contextlib
import logging
import socket
import time
from collections.abc import Iterator

from starlette.requests import ClientDisconnect

from splitserve.config import Config
from splitserve.core.errors import UnavailableError
from splitserve.router.admission.quotas import RefusalError, RequestContext
from splitserve.router.api.http.errors import REFUSALS
from splitserve.router.telemetry.call import Call, client_request_id
from splitserve.telemetry.logs import fields
from splitserve.telemetry.tracing import Tracer, annotate, end_span, traceparent_of

logger = logging.getLogger(__name__)


class Reporter:
    def __init__(self, config: Config) -> None:
        self._tracer = Tracer(config, "router", socket.gethostname())
        self._writes_lines = config.log_format == "json"

    @contextlib.contextmanager
    def reporting(self, context: RequestContext, call: Call) -> Iterator[None]:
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

    async def close(self) -> None:
        await self._tracer.close()


def _outcome(error: Exception) -> str:
    """Of a request that got no further than its checks."""
    if isinstance(error, UnavailableError):
        return "refused" if isinstance(error, RefusalError) else "unavailable"
    if isinstance(error, ClientDisconnect):
        return "cancelled"
    return "invalid" if isinstance(error, REFUSALS) else "failed"
