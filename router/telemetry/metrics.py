"""Prometheus metrics: what this router sees of requests, and what workers report to it."""

import itertools
import time
import uuid
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from splitserve.config import Config
from splitserve.core.outputs import Chunk, Route, Usage
from splitserve.core.tenancy import DEFAULT_TENANT
from splitserve.router.admission.validation import ValidRequest
from splitserve.router.routing.placement.placer import Placer
from splitserve.router.telemetry.revision_metrics import Revision, RevisionMetrics
from splitserve.router.workers.registry import WorkerRegistry

_SECONDS = (*(m * 10.0**e for e in range(-3, 2) for m in (1, 1.5, 2, 3, 5, 7.5)), 120)
_WORKER_COUNTERS = {
    "transfers": "Hand-offs and prefixes that this worker pulled.",
    "transfer_failures": "Pulls and reloads given up for local prefill.",
    "transfer_bytes": "KV bytes pulled.",
    "transfer_seconds": "Time spent reading KV from peers.",
    "steps": "Engine steps.",
    "step_tokens": "Tokens computed.",
    "draft_tokens": "Drafts checked.",
    "nan_failures": "Requests that failed because the model's logits were NaN or infinite.",
    "tier_write_failures": "Times that a cache tier could not take a block, and paused.",
}
_MAX_PROMPT_VERSIONS = 32
_STEP_PHASES = ("prepare", "draft", "forward", "sample", "update", "send")


class Metrics:
    def __init__(self, config: Config, fleet: WorkerRegistry, placer: Placer) -> None:
        self.registry = registry = CollectorRegistry()
        slos_ms = {"ttft": config.ttft_slo_ms, "tpot": config.tpot_slo_ms}
        slos_s = {latency: ms / 1e3 for latency, ms in slos_ms.items() if ms}
        self.totals = _Totals(slos_s, placer)

        def buckets(name: str) -> list[float]:
            # With a bound at the SLO, the share that misses it is exact.
            return sorted({round(bound, 6) for bound in (*_SECONDS, slos_s.get(name, 1))})

        self.revisions = RevisionMetrics(fleet, buckets("ttft"), buckets("tpot"))
        for collector in (self.totals, self.revisions, _Workers(fleet), _Setups(config, fleet)):
            registry.register(collector)
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            full_name = f"splitserve_{name}_seconds"
            return Histogram(full_name, text, ["shape"], buckets=buckets(name), registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"splitserve_{name}", text, ["shape", *labels], registry=registry)

        self.ttft = seconds("ttft", "Time to the first token.")
        self.tpot = seconds("tpot", "A request's mean time for each token after the first.")
        self.gap = seconds("token_gap", "Time between a stream's chunks.")
        self.queue = seconds("queue", "Time spent waiting for workers to admit the request.")
        self.requests = counter("requests", "Requests that ended.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that hit the prefix cache.")
        self.transferred_tokens = counter("transferred_tokens", "Prompt tokens pulled from peers.")
        self.output_tokens = counter("output_tokens", "Output tokens of finished requests.")
        text = "Prompt tokens that decode and colocated workers computed."
        self.local_prompt_tokens = counter("local_prompt_tokens", text)
        self.ttft_parts = counter("ttft_part_seconds", "Finished requests' TTFT, by part.", "part")
        self.active = Gauge("splitserve_active_requests", "Open requests.", registry=registry)
        text = "Prompt tokens by the tier that had them, or `miss`."
        self._prefix_tokens = counter("prefix_tokens", text, "tenant", "prompt_version", "tier")
        text, labels = "Requests refused before any work.", ["tenant", "cause"]
        self.refusals = Counter("splitserve_refusals", text, labels, registry=registry)
        self._versions = {""}

    def count_hits(self, request: ValidRequest, cached: int, hits: Mapping[str, int]) -> None:
        """`hits` are those of the `cached` tokens that were not on the worker's device."""
        version = request.sampling.prompt_version
        if len(self._versions) <= _MAX_PROMPT_VERSIONS:
            self._versions.add(version)
        labels = (
            request.shape,
            request.ticket.tenancy.name,
            version if version in self._versions else "other",
        )
        self._prefix_tokens.labels(*labels, "miss").inc(len(request.prompt_ids) - cached)
        for tier, tokens in [*hits.items(), ("device", cached)]:
            if tokens := min(tokens, cached):
                self._prefix_tokens.labels(*labels, tier).inc(tokens)
                cached -= tokens

    def begin(self, shape: str, arrived_s: float) -> "RequestTimer":
        return RequestTimer(self, shape, arrived_s)


class RequestTimer:
    """Latencies are those of a request's first answer."""

    def __init__(self, metrics: Metrics, shape: str, arrived_s: float) -> None:
        self.revision: Revision | None = None  # that it was first placed on
        self.was_rescued = False  # a canary began it, and a stable worker finished it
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

    def finish(self, last: Chunk) -> tuple[float, float]:
        """Gives its TTFT and TPOT in milliseconds."""
        metrics, shape = self._metrics, self._shape
        assert last.usage and last.route and last.finish_reason and self.revision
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
        return (self._first_s - self._arrived_s) * 1e3, tpot_s * 1e3

    def end(self, outcome: str) -> None:
        """Only the first outcome counts."""
        if not self.outcome:
            self.outcome = outcome
            self._metrics.active.dec()
            self._metrics.requests.labels(self._shape, outcome).inc()
            if self.revision:
                self._metrics.revisions.count(
                    self.revision, "rescued" if self.was_rescued else outcome
                )

    def facts(self) -> dict[str, object]:
        """Those that are known, of a request that has ended."""
        facts: dict[str, object] = {"outcome": self.outcome}
        if self.revision:
            facts["worker_config_version"], facts["track"] = self.revision
        if self._tokens:
            facts["ttft_ms"] = round((self._first_s - self._arrived_s) * 1e3, 3)
        if self._tokens > 1:
            facts["tpot_ms"] = round(self._tpot_s * 1e3, 3)
        return facts

    @property
    def _tpot_s(self) -> float:
        return (self._last_s - self._first_s) / max(self._tokens - 1, 1)

    def _count_prefill(self, usage: Usage, route: Route) -> None:
        parts = {"queue": route.queue_ms, "prefill": route.prefill_ms}
        parts["transfer"] = route.transfer_ms
        parts["other"] = max((self._first_s - self._arrived_s) * 1e3 - sum(parts.values()), 0)
        for part, ms in parts.items():
            self._metrics.ttft_parts.labels(self._shape, part).inc(ms / 1e3)
        if route.prefill_worker != route.decode_worker:
            handed_off = route.transferred_tokens if route.prefill_worker else 0
            tokens = max(usage.prompt_tokens - usage.cached_tokens - handed_off, 0)
            self._metrics.local_prompt_tokens.labels(self._shape).inc(tokens)


class _Totals(Collector):
    def __init__(self, slos_s: Mapping[str, float], placer: Placer) -> None:
        self.streamed_tokens = self.gap_tokens = 0  # a Counter would take a lock for each chunk
        self._slos_s, self._placer = slos_s, placer
        self._boot_id, self._started_s = uuid.uuid4().hex, time.monotonic()

    def collect(self) -> Iterator[Metric]:
        traffic = self._placer.traffic
        uptime = GaugeMetricFamily("splitserve_uptime_seconds", "The router's.", labels=["boot_id"])
        uptime.add_metric([self._boot_id], time.monotonic() - self._started_s)
        slos = GaugeMetricFamily("splitserve_slo_seconds", "Each SLO.", labels=["latency"])
        for latency, slo_s in self._slos_s.items():
            slos.add_metric([latency], slo_s)
        text = "Worker time that requests needed, refused ones included."
        needed = CounterMetricFamily("splitserve_needed_worker_seconds", text, labels=["side"])
        needed.add_metric(["prefill"], traffic.prefill_ms / 1e3)
        needed.add_metric(["decode"], traffic.decode_ms / 1e3)
        yield from (uptime, slos, needed)
        for name, text, value in (
            ("slo_requests", "Requests that finished, or were refused for SLOs.", traffic.requests),
            ("slo_missed_requests", "Those of them that missed an SLO.", traffic.missed),
            ("streamed_tokens", "Output tokens, counted as they are sent.", self.streamed_tokens),
            ("token_gap_tokens", "Tokens that came after the gaps.", self.gap_tokens),
            ("event_loop_seconds", "CPU time of the router's event loop.", time.thread_time()),
        ):
            yield CounterMetricFamily(f"splitserve_{name}", text, value)


class _Setups(Collector):
    def __init__(self, config: Config, fleet: WorkerRegistry) -> None:
        self._version, self._fleet = config.version, fleet

    def collect(self) -> Iterator[Metric]:
        labels = ["worker", "role"]
        about, settings, fingerprints = (
            InfoMetricFamily(f"splitserve_worker{name}", text, labels=labels)
            for name, text in (
                ("", "Its state, and its boot, pool and transport while it is linked."),
                ("_settings", "Its release and settings. An empty one is unset."),
                ("_fingerprint", "What must be equal for two workers to share blocks."),
            )
        )
        text = "The limits in force."
        limits = GaugeMetricFamily("splitserve_worker_limit", text, labels=[*labels, "name"])
        text = "1 while its pod awaits a rollout."
        outdated = GaugeMetricFamily("splitserve_worker_outdated", text, labels=labels)
        text, scaling = "The version of each part's configuration.", self._fleet.scaling
        versions = InfoMetricFamily("splitserve_config", text, labels=["part"])
        versions.add_metric(["router"], {"config_version": self._version})
        if scaling:
            versions.add_metric(["controller"], {"config_version": scaling.config_version})
        links = {link.info.id: link for link in self._fleet.links.values()}
        for worker in self._fleet.status():
            who = [worker["id"], worker["role"] or ""]
            more = {"state": worker["state"], "transport": worker["transport"] or ""}
            if link := links.get(worker["id"]):
                info = link.info
                more |= {"boot_id": info.boot_id, "pool": info.pool}
                more |= {"config_version": info.config_version, "track": link.track}
                settings.add_metric(who, dict(info.settings))
                fingerprints.add_metric(who, dict(info.fingerprint))
                for name in ("max_num_seqs", "max_num_batched_tokens", "max_model_len"):
                    limits.add_metric([*who, name], getattr(info, name))
            about.add_metric(who, more)
            outdated.add_metric(who, worker["outdated"])
        yield from (about, settings, fingerprints, limits, outdated, versions)


class _Workers(Collector):
    def __init__(self, fleet: WorkerRegistry) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, text: str, *more: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"splitserve_worker_{name}", text, labels=[*labels, *more])

        def counter(name: str, text: str, *more: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"splitserve_worker_{name}", text, labels=[*labels, *more])

        labels = ["worker", "role"]
        ready = gauge("ready", "1 while the router can use the worker.")
        running = gauge("running_requests", "Requests that hold blocks.")
        waiting = gauge("waiting_requests", "Requests in the queue.")
        blocks = gauge("kv_blocks", "KV blocks in the pool.", "state")
        for worker in self._fleet.status():
            who = [worker["id"], worker["role"] or ""]
            ready.add_metric(who, worker["state"] == "ready")
            running.add_metric(who, worker["running"])
            waiting.add_metric(who, worker["waiting"])
            for state in ("free", "cached", "in_use"):
                blocks.add_metric([*who, state], worker["blocks"][state])
        counters = {name: counter(name, text) for name, text in _WORKER_COUNTERS.items()}
        phases = counter("step_seconds", "Time in each phase of a step.", "phase")
        preempted = counter("preemptions", "Sequences sent back to the queue.", "tenant")
        degraded = gauge("transport_degraded", "1 if it has RDMA devices, and has read over TCP.")
        resident = gauge("resident_bytes", "The process's resident memory.")
        pool = gauge("resident_pool_bytes", "The part of it that is KV blocks.")
        tiers = gauge("tier_blocks", "KV blocks in a tier below the device.", "tier")
        text = "Drafts kept in each check of a sequence's drafts."
        kept = HistogramMetricFamily("splitserve_worker_accepted_draft_tokens", text, labels=labels)
        for link in self._fleet.links.values():
            who, totals = [link.info.id, link.info.role], link.report.counters
            resident.add_metric(who, link.report.resident_bytes)
            pool.add_metric(who, link.report.resident_pool_bytes)
            degraded.add_metric(who, totals.get("transport_degraded", 0))
            for tier, count in link.report.tier_blocks.items():
                tiers.add_metric([*who, tier], count)
            for tenant, count in (link.report.preemptions or {DEFAULT_TENANT: 0}).items():
                preempted.add_metric([*who, tenant], count)
            for name, family in counters.items():
                family.add_metric(who, totals.get(name, 0))
            for phase in _STEP_PHASES:
                phases.add_metric([*who, phase], totals.get(f"step_{phase}_seconds", 0))
            if counts := link.report.kept_drafts:
                buckets = [(str(n), total) for n, total in enumerate(itertools.accumulate(counts))]
                buckets.append(("+Inf", sum(counts)))
                kept.add_metric(who, buckets, sum(n * count for n, count in enumerate(counts)))
        yield from (
            ready,
            degraded,
            running,
            waiting,
            blocks,
            tiers,
            resident,
            pool,
            phases,
            preempted,
            kept,
        )
        yield from counters.values()
