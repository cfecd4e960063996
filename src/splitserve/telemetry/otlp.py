"""Records spans with OpenTelemetry, and sends them to a collector from a thread of its own."""

import asyncio
import logging
import threading
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from splitserve.telemetry.tracing import NO_SPAN, Span, Tracer

_FLUSH_S = 1
_W3C = TraceContextTextMapPropagator()


class OtlpTracer(Tracer):
    """Its provider is not the global one, so no library adds spans to it."""

    def __init__(self, endpoint: str, service: str, instance: str, config_version: str) -> None:
        # Or an absent collector costs a line for each retry, besides the one for each lost batch.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)
        ours = {"service.name": f"splitserve-{service}", "service.instance.id": instance}
        ours["service.version"] = config_version
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        sampler = None if service == "router" else ALWAYS_ON  # None reads OTEL_TRACES_SAMPLER
        self._provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
        self._exporter = OTLPSpanExporter(endpoint)
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("splitserve")

    def begin(self, name: str, headers: Mapping[str, object]) -> Span:
        carrier = {key: str(headers[key]) for key in _W3C.fields if key in headers}
        span = self._tracer.start_span(
            name, _W3C.extract(carrier, Context()), trace.SpanKind.SERVER
        )
        return _Span(self._tracer, span) if span.is_recording() else NO_SPAN

    def follow(self, name: str, traceparent: str) -> Span:
        return self.begin(name, {"traceparent": traceparent}) if traceparent else NO_SPAN

    async def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_S)
        self._exporter.shutdown()  # which cuts short an export that is still under way


class _Span(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span
        self._context = trace.set_span_in_context(span, Context())
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        self.traceparent = carrier["traceparent"]

    def child(self, name: str) -> Span:
        return _Span(self._tracer, self._tracer.start_span(name, self._context))

    def note(self, attributes: Mapping[str, object]) -> None:
        for name, value in attributes.items():
            if isinstance(value, Mapping):
                self.note({f"{name}.{inner}": each for inner, each in value.items()})
            elif isinstance(value, str | int | float) and self._span.is_recording():
                self._span.set_attribute(f"splitserve.{name}", value)

    def event(self, name: str) -> None:
        self._span.add_event(name)

    def end(self, error: str = "") -> None:
        if self._span.is_recording():
            if error:
                self._span.set_status(trace.StatusCode.ERROR, error)
            self._span.end()
