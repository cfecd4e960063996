"""Traces, through OpenTelemetry. With no collector set, every span is its API's no-op one."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from splitserve.config import Config

_FLUSH_S = 1
_W3C = TraceContextTextMapPropagator()


class Tracer:
    """Its provider is not the global one, so no library adds spans to it."""

    def __init__(self, config: Config, service: str, instance: str) -> None:
        self._is_exporting = bool(config.otlp_traces_endpoint)
        if self._is_exporting:
            self._start_exporting(config, service, instance)

    def begin(self, name: str, headers: Mapping[str, object]) -> Span:
        """A client's request, in the trace that its headers name, or else in a new one."""
        if not self._is_exporting:
            return INVALID_SPAN
        carrier = {key: str(headers[key]) for key in _W3C.fields if key in headers}
        parent = _W3C.extract(carrier, Context())
        return self._tracer.start_span(name, parent, trace.SpanKind.SERVER)

    def follow(self, name: str, traceparent: str) -> Span:
        """Only the router samples: without its `traceparent`, nothing is recorded."""
        return self.begin(name, {"traceparent": traceparent}) if traceparent else INVALID_SPAN

    def child(self, name: str, parent: Span) -> Span:
        if not parent.is_recording():
            return INVALID_SPAN
        return self._tracer.start_span(name, trace.set_span_in_context(parent, Context()))

    async def close(self) -> None:
        """Sends what is left, without waiting long for a collector."""
        if self._is_exporting:
            flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
            flushing.start()
            await asyncio.to_thread(flushing.join, _FLUSH_S)
            self._exporter.shutdown()  # which cuts short an export that is still under way

    def _start_exporting(self, config: Config, service: str, instance: str) -> None:
        # The SDK is slow to import, so only a process that traces does it.
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.sdk.trace.sampling import ALWAYS_ON

        # Or an absent collector costs a line for each retry, besides the one for each lost batch.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)
        ours = {
            "service.name": f"splitserve-{service}",
            "service.instance.id": instance,
            "service.version": config.version,
        }
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        sampler = None if service == "router" else ALWAYS_ON  # None reads OTEL_TRACES_SAMPLER
        self._provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
        self._exporter = OTLPSpanExporter(config.otlp_traces_endpoint)
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("splitserve")


def traceparent_of(span: Span) -> str:
    """The header by which another process continues it. Empty if it is not being recorded."""
    carrier = {"traceparent": ""}
    if span.is_recording():
        _W3C.inject(carrier, trace.set_span_in_context(span, Context()))
    return carrier["traceparent"]


def annotate(span: Span, attributes: Mapping[str, object], prefix: str = "splitserve") -> None:
    """Never with text of a prompt or an answer."""
    if not span.is_recording():
        return
    for name, value in attributes.items():
        if isinstance(value, Mapping):
            annotate(span, value, f"{prefix}.{name}")
        elif isinstance(value, str | int | float):
            span.set_attribute(f"{prefix}.{name}", value)


def end_span(span: Span, error: str | None = None) -> None:
    """Calling it again does nothing."""
    if span.is_recording():
        if error:
            span.set_status(trace.StatusCode.ERROR, error)
        span.end()


@contextlib.contextmanager
def ending(span: Span) -> Iterator[Span]:
    """An error is named by its type alone, since its message may quote a request."""
    try:
        yield span
    except Exception as error:
        end_span(span, type(error).__name__)
        raise
    finally:
        end_span(span)
