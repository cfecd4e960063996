"""The stored form of a load test, and how it is read back as a baseline.

A change that an older reader would misread needs a new VERSION.
"""

import contextlib
import json
import os
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
from pydantic import TypeAdapter, ValidationError

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.differences import Difference, Trend, figures
from splitserve.loadtest.load.workload import Load
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import (
    Interval,
    Slo,
    Summary,
    cut_into_intervals,
    summarize,
    summarize_window,
)
from splitserve.loadtest.targets.target import ServerInfo

VERSION = 1
Mode = Literal["run", "sweep", "ab", "soak"]


@dataclass(frozen=True, slots=True)
class Machine:
    """The machine that generates the load."""

    cpu: str
    cores: int  # those this process may use
    memory_bytes: int
    system: str
    python: str
    splitserve: str


def this_machine() -> Machine:
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu = match[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(
        cpu=cpu,
        cores=cores or 1,
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        python=platform.python_version(),
        splitserve=version("splitserve"),
    )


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

    def headline(self) -> dict[str, float]:
        """The figures by which it is compared with a baseline."""
        if self.mode == "sweep":
            return {"best_rate_per_s": self.best_rate_per_s or 0.0}
        return figures(self.runs[0].summary)


def describe_run(
    name: str, records: Sequence[Record], load: Load, slo: Slo, server: int = 0
) -> Run:
    measured = [record for record in records if record.planned_s >= load.warmup_s]
    summary = summarize(measured, slo, load.warmup_s)

    def summaries_by(key: Callable[[Record], str]) -> dict[str, Summary]:
        """The groups share one window, so their rates add up to the whole run's."""
        return {
            group: summarize_window([r for r in measured if key(r) == group], slo, summary.window_s)
            for group in sorted(set(map(key, measured)))
        }

    served = [record for record in measured if record.error is None]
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
        summary=summary,
        by_label=summaries_by(lambda record: record.label),
        by_tenant=summaries_by(lambda record: str(record.tenant)),
        distributions={
            figure: np.percentile(values, range(101)).round(3).tolist()
            for figure, values in latencies.items()
            if values
        },
        intervals=cut_into_intervals(records, slo),
        requests=[RequestRow(*(getattr(r, column) for column in columns)) for r in records],
    )


def read_baseline(path: Path, mode: Mode, load: Load, slo: Slo) -> Results:
    """Saved results, which must be of a whole run of the same load."""

    def settings(mode: Mode, load: Load, slo: Slo) -> dict[str, object]:
        limits = {f"slo.{name}": value for name, value in asdict(slo).items()}
        return {"mode": mode, **asdict(load), **limits}

    saved = read_results(path)
    theirs = settings(saved.mode, saved.load, saved.slo)
    ours = settings(mode, load, slo)
    changes = [f"{k} is {theirs[k]} there and {ours[k]} here" for k in ours if ours[k] != theirs[k]]
    if changes:
        raise SplitserveError(f"{path} is of a different load: {'; '.join(changes)}")
    if saved.interrupted:
        raise SplitserveError(f"{path} is of an interrupted run, so it cannot be a baseline")
    if not any(run.summary.requests > run.summary.errors for run in saved.runs):
        raise SplitserveError(f"no request succeeded in {path}, so it cannot be a baseline")
    return saved


def read_results(path: Path) -> Results:
    try:
        content = json.loads(path.read_bytes(), parse_constant=_refuse)
    except OSError as error:
        raise SplitserveError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SplitserveError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or "version" not in content:
        raise SplitserveError(f"{path} has no version, so `loadtest --json` did not write it")
    if content["version"] != VERSION:
        raise SplitserveError(
            f"{path} has results version {content['version']!r:.20}; "
            f"this splitserve reads version {VERSION}"
        )
    try:
        return TypeAdapter(Results).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise SplitserveError(f"{path}: {place}: {first['msg']}") from None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")
