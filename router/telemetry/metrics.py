"""Prometheus metrics: what this router sees of requests."""

import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from splitserve.config import Config
from splitserve.core.outputs import Chunk, Route, Usage
from splitserve.router.admission.request import Subrequest
from splitserve.router.placement.placer import Placer
from splitserve.router.telemetry.catalog import ADMISSION, REQUESTS, ROUTER
from splitserve.router.telemetry.revision_metrics import Revision, RevisionMetrics
from splitserve.router.telemetry.worker_metrics import WorkerMetrics
from splitserve.router.workers.registry import WorkerRegistry

_SECONDS = (*(m * 10.0**e for e in range(-3, 2) for m in (1, 1.5, 2, 3, 5, 7.5)), 120)
_MAX_PROMPT_VERSIONS = 32


class Metrics:
    def __init__(self, config: Config, workers: WorkerRegistry, placer: Placer) -> None:
        self.registry = registry = CollectorRegistry()
        self.placer = placer
        slos_ms = {"ttft": config.ttft_slo_ms, "tpot": config.tpot_slo_ms}
        slos_s = {latency: ms / 1e3 for latency, ms in slos_ms.items() if ms}
        self.totals = _Totals(config.version, slos_s, workers, placer)

        def buckets(name: str) -> list[float]:
            # With a bound at the SLO, the share that misses it is exact.
            return sorted({round(bound, 6) for bound in (*_SECONDS, slos_s.get(name, 1))})

        self.revisions = RevisionMetrics(workers, buckets("ttft"), buckets("tpot"))
        self.workers = WorkerMetrics(workers)
        for collector in (self.totals, self.revisions):
            registry.register(collector)
        ProcessCollector(registry=registry)

        def seconds(name: str) -> Any:
            return REQUESTS.instrument(f"{name}_seconds", registry, buckets=buckets(name))

        def counter(name: str) -> Any:
            return REQUESTS.instrument(name, registry)

        self.ttft = seconds("ttft")
        self.tpot = seconds("tpot")
        self.gap = seconds("token_gap")
        self.queue = seconds("queue")
        self.requests = counter("requests")
        self.prompt_tokens = counter("prompt_tokens")
        self.cached_tokens = counter("cached_tokens")
        self.transferred_tokens = counter("transferred_tokens")
        self.output_tokens = counter("output_tokens")
        self.local_prompt_tokens = counter("local_prompt_tokens")
        self.ttft_parts = counter("ttft_part_seconds")
        self._prefix_tokens = counter("prefix_tokens")
        self.active = ADMISSION.instrument("active_requests", registry)
        self.refusals = ADMISSION.instrument("refusals", registry)
        self._versions = {""}

    async def render(self) -> bytes:
        """In Prometheus's text format."""
        of_workers = await self.workers.render()
        return generate_latest(self.registry) + of_workers

    def count_hits(self, request: Subrequest, cached: int, hits: Mapping[str, int]) -> None:
        """`hits` are those of the `cached` tokens that were not on the worker's device."""
        version = request.sampling.prompt_version
        if len(self._versions) <= _MAX_PROMPT_VERSIONS:
            self._versions.add(version)
        labels = (
            request.shape,
            request.context.tenancy.name,
            version if version in self._versions else "other",
        )
        self._prefix_tokens.labels(*labels, "miss").inc(len(request.prompt_ids) - cached)
        for tier, tokens in [*hits.items(), ("device", cached)]:
            if tokens := min(tokens, cached):
                self._prefix_tokens.labels(*labels, tier).inc(tokens)
                cached -= tokens


class RequestTimer:
    """Latencies are those of a request's first answer."""

    def __init__(self, metrics: Metrics, shape: str, arrived_s: float) -> None:
        self.revision: Revision | None = None  # that it was first placed on
        self._was_rescued = False  # a canary began it, and a stable worker finished it
        self._metrics = metrics
        self._shape = shape
        self._gap = metrics.gap.labels(shape)
        self._arrived_s = self._first_s = self._last_s = arrived_s
        self._tokens = 0
        self.outcome = ""
        metrics.active.inc()

    def saw(self, chunk: Chunk) -> None:
        self._metrics.totals.streamed_tokens += len(chunk.token_ids)
        if chunk.index or not chunk.token_ids:
            return
        now_s = time.monotonic()
        if self._tokens:
            self._gap.observe(now_s - self._last_s)
            self._metrics.totals.gap_tokens += len(chunk.token_ids)
        else:
            self._metrics.ttft.labels(self._shape).observe(now_s - self._last_s)
            if self.revision:
                self._metrics.revisions.observe_ttft(self.revision, now_s - self._last_s)
            self._first_s = now_s
        self._last_s = now_s
        self._tokens += len(chunk.token_ids)

    def finish(self, last: Chunk, ended_on_stable: bool) -> None:
        metrics, shape = self._metrics, self._shape
        assert last.usage and last.route and last.finish_reason and self.revision
        on_canary = self.revision.track == "canary"
        self._was_rescued = on_canary and ended_on_stable
        tpot_s = self._tpot_s
        if self._tokens > 1:
            metrics.tpot.labels(shape).observe(tpot_s)
            metrics.revisions.observe_tpot(self.revision, tpot_s)
        metrics.queue.labels(shape).observe(last.route.queue_ms / 1e3)
        metrics.prompt_tokens.labels(shape).inc(last.usage.prompt_tokens)
        metrics.cached_tokens.labels(shape).inc(last.usage.cached_tokens)
        metrics.output_tokens.labels(shape).inc(last.usage.completion_tokens)
        metrics.transferred_tokens.labels(shape).inc(last.route.transferred_tokens)
        self._count_prefill(last.usage, last.route)
        self.end(last.finish_reason)
        metrics.placer.count_finished(self._ttft_ms, tpot_s * 1e3, on_canary)

    def end(self, outcome: str) -> None:
        """Only the first outcome counts."""
        if not self.outcome:
            self.outcome = outcome
            self._metrics.active.dec()
            self._metrics.requests.labels(self._shape, outcome).inc()
            if self.revision:
                self._metrics.revisions.count(
                    self.revision, "rescued" if self._was_rescued else outcome
                )

    def facts(self) -> dict[str, object]:
        """Those that are known, of a request that has ended."""
        facts: dict[str, object] = {"outcome": self.outcome}
        if self.revision:
            facts["worker_config_version"], facts["track"] = self.revision
        if self._tokens:
            facts["ttft_ms"] = round(self._ttft_ms, 3)
        if self._tokens > 1:
            facts["tpot_ms"] = round(self._tpot_s * 1e3, 3)
        return facts

    @property
    def _ttft_ms(self) -> float:
        return (self._first_s - self._arrived_s) * 1e3

    @property
    def _tpot_s(self) -> float:
        return (self._last_s - self._first_s) / max(self._tokens - 1, 1)

    def _count_prefill(self, usage: Usage, route: Route) -> None:
        parts = {"queue": route.queue_ms, "prefill": route.prefill_ms}
        parts["transfer"] = route.transfer_ms
        parts["other"] = max(self._ttft_ms - sum(parts.values()), 0)
        for part, ms in parts.items():
            self._metrics.ttft_parts.labels(self._shape, part).inc(ms / 1e3)
        if route.prefill_worker != route.decode_worker:
            handed_off = route.transferred_tokens if route.prefill_worker else 0
            tokens = max(usage.prompt_tokens - usage.cached_tokens - handed_off, 0)
            self._metrics.local_prompt_tokens.labels(self._shape).inc(tokens)


class _Totals(Collector):
    def __init__(
        self, version: str, slos_s: Mapping[str, float], workers: WorkerRegistry, placer: Placer
    ) -> None:
        self.streamed_tokens = self.gap_tokens = 0  # a Counter would take a lock for each chunk
        self._version, self._slos_s = version, slos_s
        self._workers, self._placer = workers, placer
        self._boot_id = uuid.uuid4().hex
        self._started_s, self._starting_cpu_s = time.monotonic(), time.thread_time()

    def collect(self) -> Iterator[Metric]:
        metrics, traffic = ROUTER.families(), self._placer.traffic
        for latency, slo_s in self._slos_s.items():
            metrics["slo_seconds"].add_metric([latency], slo_s)
        metrics["slo_requests"].add_metric([], traffic.requests)
        metrics["slo_missed_requests"].add_metric([], traffic.missed)
        metrics["needed_worker_seconds"].add_metric(["prefill"], traffic.prefill_ms / 1e3)
        metrics["needed_worker_seconds"].add_metric(["decode"], traffic.decode_ms / 1e3)
        metrics["streamed_tokens"].add_metric([], self.streamed_tokens)
        metrics["token_gap_tokens"].add_metric([], self.gap_tokens)
        metrics["uptime_seconds"].add_metric([self._boot_id], time.monotonic() - self._started_s)
        metrics["event_loop_seconds"].add_metric([], time.thread_time() - self._starting_cpu_s)
        metrics["config"].add_metric(["router"], {"config_version": self._version})
        if scaling := self._workers.scaling:
            metrics["config"].add_metric(["controller"], {"config_version": scaling.config_version})
        yield from metrics.values()
