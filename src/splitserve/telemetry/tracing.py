"""What the parts know of traces. These do nothing; `otlp` has those that record."""

import contextlib
from collections.abc import Iterator, Mapping

from splitserve.config import Config


class Span:
    traceparent = ""  # by which another process continues it

    def child(self, name: str) -> "Span":
        return self

    def note(self, attributes: Mapping[str, object]) -> None:
        """Never text of a prompt or an answer."""

    def event(self, name: str) -> None:
        pass

    def end(self, error: str = "") -> None:
        """Calling it again does nothing."""


NO_SPAN = Span()


class Tracer:
    def begin(self, name: str, headers: Mapping[str, object]) -> Span:
        """A client's request, in the trace that its headers name, or else in a new one."""
        return NO_SPAN

    def follow(self, name: str, traceparent: str) -> Span:
        """Only the router samples: without its `traceparent`, nothing is recorded."""
        return NO_SPAN

    async def close(self) -> None:
        """Sends what is left, without waiting long for a collector."""


def tracer_of(config: Config, service: str, instance: str) -> Tracer:
    if not config.otlp_traces_endpoint:
        return Tracer()
    from splitserve.telemetry.otlp import OtlpTracer

    return OtlpTracer(config.otlp_traces_endpoint, service, instance, config.version)


@contextlib.contextmanager
def ending(span: Span) -> Iterator[Span]:
    """An error is named by its type alone, since its message may quote a request."""
    try:
        yield span
    except Exception as error:
        span.end(type(error).__name__)
        raise
    finally:
        span.end()
