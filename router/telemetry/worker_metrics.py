"""The metrics of what workers report to this router."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from splitserve.core.tasks import TimeSlice
from splitserve.core.tenancy import DEFAULT_TENANT
from splitserve.router.telemetry.catalog import WORKERS, render
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry

_WORKER_COUNTERS = (  # each is exported just as the worker reports it
    *("transfers", "transfer_failures", "transfer_bytes", "transfer_seconds", "transport_degraded"),
    *("steps", "step_tokens", "draft_tokens", "nan_failures", "tier_write_failures"),
)
_STEP_PHASES = ("prepare", "draft", "forward", "sample", "update", "send")
_BATCH_WORKERS = 4


class WorkerMetrics:
    def __init__(self, workers: WorkerRegistry) -> None:
        self._workers = workers
        self._rendering = asyncio.Lock()  # or each of many scrapes would have its slices

    async def render(self) -> bytes:
        """In slices, since a large fleet takes long. A thread would hold the GIL meanwhile."""
        texts = defaultdict[str, list[bytes]](list)  # a metric's lines must stay together
        async with self._rendering:
            time_slice = TimeSlice()
            for batch in self._batches():
                for name, family in batch.items():
                    if name not in texts:
                        texts[name].append(render([family]))
                    elif family.samples:
                        _help, _type, samples = render([family]).split(b"\n", 2)
                        texts[name].append(samples)
                await time_slice.pass_if_over()
        return b"".join(itertools.chain.from_iterable(texts.values()))

    def _batches(self) -> Iterator[dict[str, Any]]:
        connections, statuses = list(self._workers.connections.values()), self._workers.status()
        by_id = {each.info.id: each for each in connections}
        for at in range(0, len(statuses) or 1, _BATCH_WORKERS):
            metrics = WORKERS.families()
            for status in statuses[at : at + _BATCH_WORKERS]:
                _add_status(metrics, status, by_id.get(status["id"]))
            for connection in connections[at : at + _BATCH_WORKERS]:
                _add_report(metrics, connection)
            yield metrics


def _add_status(
    metrics: dict[str, Any], status: dict[str, Any], connection: WorkerConnection | None
) -> None:
    who = [status["id"], status["role"] or ""]
    metrics["worker_ready"].add_metric(who, status["state"] == "ready")
    metrics["worker_outdated"].add_metric(who, status["outdated"])
    metrics["worker_running_requests"].add_metric(who, status["running"])
    metrics["worker_waiting_requests"].add_metric(who, status["waiting"])
    for state in ("free", "cached", "in_use"):
        metrics["worker_kv_blocks"].add_metric([*who, state], status["blocks"][state])
    about = {"state": status["state"], "transport": status["transport"] or ""}
    if connection:
        info = connection.info
        about |= {"boot_id": info.boot_id, "pool": info.pool}
        about |= {"config_version": info.config_version, "track": connection.track}
        metrics["worker_settings"].add_metric(who, dict(info.settings))
        metrics["worker_fingerprint"].add_metric(who, dict(info.fingerprint))
        for name in ("max_num_seqs", "max_num_batched_tokens", "max_model_len"):
            metrics["worker_limit"].add_metric([*who, name], getattr(info, name))
    metrics["worker"].add_metric(who, about)


def _add_report(metrics: dict[str, Any], connection: WorkerConnection) -> None:
    who, report = [connection.info.id, connection.info.role], connection.report
    metrics["worker_resident_bytes"].add_metric(who, report.resident_bytes)
    metrics["worker_resident_pool_bytes"].add_metric(who, report.resident_pool_bytes)
    for tier, count in report.tier_blocks.items():
        metrics["worker_tier_blocks"].add_metric([*who, tier], count)
    for tenant, count in (report.preemptions or {DEFAULT_TENANT: 0}).items():
        metrics["worker_preemptions"].add_metric([*who, tenant], count)
    for name in _WORKER_COUNTERS:
        metrics[f"worker_{name}"].add_metric(who, report.counters.get(name, 0))
    for phase in _STEP_PHASES:
        seconds = report.counters.get(f"step_{phase}_seconds", 0)
        metrics["worker_step_seconds"].add_metric([*who, phase], seconds)
    if counts := report.kept_drafts:
        buckets = [(str(n), total) for n, total in enumerate(itertools.accumulate(counts))]
        buckets.append(("+Inf", sum(counts)))
        kept = sum(n * count for n, count in enumerate(counts))
        metrics["worker_accepted_draft_tokens"].add_metric(who, buckets, kept)
