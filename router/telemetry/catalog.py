"""The name, labels and meaning of every metric. `make reference` documents them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, core
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from splitserve.core.holding import TIERS

_FAMILIES: dict[type, type] = {
    Counter: core.CounterMetricFamily,
    Gauge: core.GaugeMetricFamily,
    Histogram: core.HistogramMetricFamily,
    Info: core.InfoMetricFamily,
}


class MetricSpec(NamedTuple):
    kind: type
    help: str
    labels: tuple[str, ...] = ()  # beside those of its group


class MetricGroup(NamedTuple):
    title: str
    about: str
    prefix: str
    labels: tuple[str, ...]
    metrics: dict[str, MetricSpec]

    def instrument(self, name: str, registry: CollectorRegistry | None, **options: Any) -> Any:
        """Makes a metric that is updated as things happen."""
        kind, text, labels = self.metrics[name]
        return kind(self.prefix + name, text, self.labels + labels, registry=registry, **options)

    def families(self) -> dict[str, Any]:
        """Makes each metric empty, for a collector to fill during one scrape."""
        return {
            name: _FAMILIES[kind](self.prefix + name, text, labels=self.labels + labels)
            for name, (kind, text, labels) in self.metrics.items()
        }


class _Collected(Collector):
    def __init__(self, families: Iterable[core.Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[core.Metric]:
        return self._families


def render(families: Iterable[core.Metric]) -> bytes:
    """In Prometheus's text format."""
    return generate_latest(_Collected(families))


def _spec(kind: type, text: str, *labels: str) -> MetricSpec:
    return MetricSpec(kind, text, labels)


REQUESTS = MetricGroup(
    "Requests",
    "Each router counts its own requests. A latency is that of a request's first answer.",
    prefix="splitserve_",
    labels=("shape",),
    metrics={
        "ttft_seconds": _spec(Histogram, "Time to the first token."),
        "tpot_seconds": _spec(Histogram, "A request's mean time for each token after the first."),
        "token_gap_seconds": _spec(Histogram, "Time between a stream's chunks."),
        "queue_seconds": _spec(Histogram, "Time spent waiting for workers to admit the request."),
        "ttft_part_seconds": _spec(
            Counter,
            "Finished requests' TTFT. The parts are `queue`, `prefill`, `transfer` and `other`.",
            "part",
        ),
        "requests": _spec(
            Counter,
            "Requests that ended. The outcomes are `stop`, `length`, `tool_calls`, `cancelled`, "
            "`refused` and `failed`.",
            "outcome",
        ),
        "prompt_tokens": _spec(Counter, "Prompt tokens of finished requests."),
        "cached_tokens": _spec(
            Counter, "Prompt tokens that were cached. Their share of all is the hit rate."
        ),
        "prefix_tokens": _spec(
            Counter,
            "Prompt tokens by the tier that had them: "
            + "".join(f"`{name}`, " for name in TIERS)
            + "`peer` or `miss`. After 32 prompt versions, new ones count as `other`.",
            "tenant",
            "prompt_version",
            "tier",
        ),
        "transferred_tokens": _spec(Counter, "Prompt tokens pulled from peers."),
        "local_prompt_tokens": _spec(
            Counter, "Prompt tokens that decode and colocated workers computed."
        ),
        "output_tokens": _spec(Counter, "Output tokens of finished requests."),
    },
)

ADMISSION = MetricGroup(
    "Admission",
    "What each router lets in and turns away.",
    prefix="splitserve_",
    labels=(),
    metrics={
        "active_requests": _spec(Gauge, "Requests that are open now."),
        "refusals": _spec(
            Counter,
            "Requests refused before any work. The causes are `rate`, `concurrency`, `queue`, "
            "`deadline`, `slo`, `overload` and `unavailable`.",
            "tenant",
            "cause",
        ),
        "rejections": _spec(
            Counter,
            "HTTP and gRPC requests turned away as the client's fault, by HTTP status. The tenant "
            "is `-` without a valid key, and for an unknown path on a router with no keys.",
            "tenant",
            "status",
        ),
        "ignored_fields": _spec(
            Counter, "Unknown fields in requests. After 64 names, the rest are `other`.", "field"
        ),
    },
)

ROUTER = MetricGroup(
    "SLOs and the router",
    "Each router reports these of itself and its own requests.",
    prefix="splitserve_",
    labels=(),
    metrics={
        "slo_seconds": _spec(
            Gauge,
            "The SLO for `ttft` or `tpot`, if set. Its histogram has a bound there.",
            "latency",
        ),
        "slo_requests": _spec(Counter, "Requests that finished, or were refused for the SLOs."),
        "slo_missed_requests": _spec(
            Counter, "Requests that missed an SLO, or were refused for one."
        ),
        "needed_worker_seconds": _spec(
            Counter,
            "Worker time that requests needed on the `prefill` or `decode` side, refused ones "
            "included. Its rate is the number of workers that the side needs.",
            "side",
        ),
        "streamed_tokens": _spec(Counter, "Output tokens, counted as they are sent."),
        "token_gap_tokens": _spec(
            Counter,
            "Tokens that came after the gaps. `splitserve_token_gap_seconds_sum` over this is the "
            "mean TPOT, open streams included.",
        ),
        "uptime_seconds": _spec(Gauge, "Time since the router started.", "boot_id"),
        "event_loop_seconds": _spec(
            Counter,
            "CPU time of the router's event loop. With several processes, each has its own series, "
            "with the label `process`.",
        ),
        "config": _spec(
            Info, "Has the `config_version` of the `router` and of the `controller`.", "part"
        ),
    },
)

REVISIONS = MetricGroup(
    "Requests by revision",
    "The version is that of the worker on which the request was first placed. The track is "
    "`stable`, `canary` or `shadow`. A version's series end once no worker has it and they have "
    "not changed for 10 minutes.",
    prefix="splitserve_revision_",
    labels=("config_version", "track"),
    metrics={
        "requests": _spec(
            Counter,
            "Requests and shadow copies that ended. `rescued` means that a canary began it and a "
            "stable worker finished it. `dropped` is a copy that never began, or was cut short.",
            "outcome",
        ),
        "ttft_seconds": _spec(Histogram, "Time to the first token."),
        "tpot_seconds": _spec(Histogram, "Mean time for each token after the first."),
    },
)

WORKERS = MetricGroup(
    "Workers",
    "Every router exports the same values for these, so aggregate across routers with `max`.",
    prefix="splitserve_",
    labels=("worker", "role"),
    metrics={
        "worker": _spec(
            Info,
            "Has its `state` and `transport`. While it is connected it also has `boot_id`, `pool`, "
            "`config_version` and `track`, which is `stable` or `canary`.",
        ),
        "worker_settings": _spec(Info, "Has its release and each setting. An empty one is unset."),
        "worker_fingerprint": _spec(Info, "Has all that two workers must share to trade blocks."),
        "worker_limit": _spec(
            Gauge, "Its `max_num_seqs`, `max_num_batched_tokens` and `max_model_len`.", "name"
        ),
        "worker_ready": _spec(Gauge, "1 while the router can use the worker."),
        "worker_outdated": _spec(Gauge, "1 while its pod awaits a rollout."),
        "worker_running_requests": _spec(Gauge, "Requests that hold blocks."),
        "worker_waiting_requests": _spec(Gauge, "Requests in the queue."),
        "worker_preemptions": _spec(Counter, "Sequences sent back to the queue.", "tenant"),
        "worker_kv_blocks": _spec(
            Gauge, "KV blocks that are `free`, `cached` or `in_use`.", "state"
        ),
        "worker_tier_blocks": _spec(Gauge, "KV blocks in each tier below the device.", "tier"),
        "worker_tier_write_failures": _spec(
            Counter, "Times that a tier failed a write and paused."
        ),
        "worker_resident_bytes": _spec(Gauge, "The process's resident memory."),
        "worker_resident_pool_bytes": _spec(
            Gauge, "The part that is KV blocks. A CPU pool takes memory 128 MiB ahead of its use."
        ),
        "worker_transfers": _spec(Counter, "Hand-offs and prefixes that this worker pulled."),
        "worker_transfer_failures": _spec(Counter, "Pulls and reloads given up for local prefill."),
        "worker_transfer_bytes": _spec(Counter, "KV bytes that this worker pulled."),
        "worker_transfer_seconds": _spec(Counter, "Time that it spent reading KV from peers."),
        "worker_transport_degraded": _spec(Gauge, "1 if it has RDMA devices, and read over TCP."),
        "worker_steps": _spec(Counter, "Engine steps."),
        "worker_step_tokens": _spec(Counter, "Tokens computed."),
        "worker_step_seconds": _spec(
            Counter,
            "Time in a step's `prepare`, `draft`, `forward`, `sample`, `update`, `send`.",
            "phase",
        ),
        "worker_draft_tokens": _spec(Counter, "Drafted tokens that were checked."),
        "worker_accepted_draft_tokens": _spec(
            Histogram, "Drafts kept in each check of a sequence."
        ),
        "worker_nan_failures": _spec(Counter, "Requests that failed on NaN or infinite logits."),
    },
)

ENDPOINT_PICKER = MetricGroup(
    "For an InferencePool",
    "The Gateway API Inference Extension's endpoint picker reads these, under vLLM's names. Each "
    "router counts its own requests, so their sum over routers has each request once.",
    prefix="vllm:",
    labels=(),
    metrics={
        "num_requests_waiting": _spec(Gauge, "Open requests that await their first token."),
        "num_requests_running": _spec(Gauge, "Open requests that have had it."),
        "kv_cache_usage_perc": _spec(
            Gauge,
            "The part of the KV blocks in use, from 0 to 1, on the decode and colocated workers "
            "that this router can use. With no such worker it is 1.",
        ),
    },
)

METRIC_GROUPS = (REQUESTS, ADMISSION, ROUTER, REVISIONS, WORKERS, ENDPOINT_PICKER)
