"""The stored form of a load test. A change that an older reader would misread takes a version."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from splitserve.loadtest.differences import Difference
from splitserve.loadtest.load.workload import Load
from splitserve.loadtest.machine import Machine
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import Slo, Summary, summarize, summarize_by
from splitserve.loadtest.targets.target import ServerInfo
from splitserve.loadtest.timeline import Interval, cut
from splitserve.loadtest.trends import Trend

VERSION = 1
Mode = Literal["run", "sweep", "ab", "soak"]


@dataclass(frozen=True, slots=True)
class RequestRow:
    label: str
    tenant: int
    planned_s: float
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    error: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    name: str
    server: int  # its place in Results.servers
    rate_per_s: float | None
    summary: Summary
    by_label: dict[str, Summary]
    by_tenant: dict[str, Summary]
    distributions: dict[str, list[float]]  # percentiles 0 to 100
    intervals: list[Interval]
    requests: list[RequestRow]


@dataclass(slots=True, kw_only=True)
class Results:
    version: int = VERSION
    mode: Mode
    started: str
    interrupted: bool = False
    load: Load
    slo: Slo
    machine: Machine
    servers: list[ServerInfo]
    runs: list[Run] = field(default_factory=list)
    best_rate_per_s: float | None = None
    failing_rate_per_s: float | None = None
    trends: list[Trend] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)  # B against A
    against_baseline: list[Difference] = field(default_factory=list)


def describe_run(
    name: str, records: Sequence[Record], load: Load, slo: Slo, server: int = 0
) -> Run:
    served = [r for r in records if r.planned_s >= load.warmup_s and r.error is None]
    latencies = {
        "ttft_ms": [r.ttft_ms for r in served if r.ttft_ms is not None],
        "tpot_ms": [r.tpot_ms for r in served if r.tpot_ms is not None],
        "gap_ms": [gap for r in served for gap in r.gaps_ms],
    }
    columns = RequestRow.__dataclass_fields__
    return Run(
        name=name,
        server=server,
        rate_per_s=load.rate_per_s,
        summary=summarize(records, slo, load.warmup_s),
        by_label=summarize_by(records, lambda r: r.label, slo, load.warmup_s),
        by_tenant=summarize_by(records, lambda r: str(r.tenant), slo, load.warmup_s),
        distributions={
            figure: np.percentile(values, range(101)).round(3).tolist()
            for figure, values in latencies.items()
            if values
        },
        intervals=cut(records, slo),
        requests=[RequestRow(*(getattr(r, column) for column in columns)) for r in records],
    )
