"""Checks the command's options against each other, and turns them into an experiment."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.experiment import Experiment
from splitserve.loadtest.load.replay import send_times_s
from splitserve.loadtest.load.synthetic import parse_mix
from splitserve.loadtest.load.trace_file import TraceHints, TraceRequest, read_trace
from splitserve.loadtest.load.trace_layouts import TimeUnit
from splitserve.loadtest.load.workload import Load, Workload, trace_digest
from splitserve.loadtest.results import Mode
from splitserve.loadtest.summary import Slo

DEFAULT_MIX = "short:3,long_input:1"
_DEFAULT_DURATION_S, _DEFAULT_SOAK_S = 60.0, 1800.0
_ANY = (1e-3, 1e9)
RANGES = {
    "rate": (1e-3, 1e5),
    "concurrency": (1, 1e5),
    "duration": _ANY,
    "warmup": (0, 1e9),
    "tenants": (1, 1e5),
    "length_scale": (1e-3, 1e3),
    "jitter": (0, 1e9),
    "clip_to": (2, 1e9),
    "trace_block_size": (1, 1e6),
    "seed": (0, 1e9),
    "ttft_slo_ms": _ANY,
    "tpot_slo_ms": _ANY,
    "rounds": (3, 1e3),
    "interval": (0.01, 1e9),
    "tolerance": (0, 1),
    "timeout": _ANY,
}


def check_ranges(options: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    for name, (low, high) in ranges.items():
        if (value := getattr(options, name, None)) is not None and not low <= value <= high:
            flag = "--" + name.replace("_", "-")
            raise SplitserveError(f"{flag} is {value}; it must be from {low:g} to {high:,.0f}")


class _TraceFlags(Protocol):
    @property
    def trace(self) -> Path | None: ...
    @property
    def trace_time_unit(self) -> TimeUnit | None: ...
    @property
    def trace_block_size(self) -> int | None: ...
    @property
    def bursty(self) -> bool: ...
    @property
    def jitter(self) -> float: ...


def trace_of(flags: _TraceFlags, has_pace: bool) -> list[TraceRequest]:
    """Empty without --trace. `has_pace` says that the other flags need no times of it."""
    unit, size = flags.trace_time_unit, flags.trace_block_size
    if not flags.trace:
        given = {"--jitter": flags.jitter, "--trace-time-unit": unit, "--trace-block-size": size}
        if flag := next((flag for flag, value in given.items() if value), None):
            raise SplitserveError(f"{flag} needs --trace")
        return []
    hints = TraceHints(time_unit=unit, block_tokens=size, has_pace=has_pace)
    trace = read_trace(flags.trace, hints)
    if flags.bursty and trace[0].time_s is not None:
        raise SplitserveError("the trace has its own arrivals, so it takes no --bursty")
    if flags.jitter and trace[0].time_s is None:
        raise SplitserveError("the trace has no times, so it takes no --jitter")
    return trace


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadTestOptions:
    """The flags of `splitserve loadtest`, by their names. Times are in seconds."""

    urls: list[str]
    workload: str | None
    trace: Path | None
    trace_time_unit: TimeUnit | None
    trace_block_size: int | None
    rate: float | None
    bursty: bool
    concurrency: int | None
    duration: float | None
    warmup: float | None
    seed: int
    tenants: int
    length_scale: float
    jitter: float
    clip_to: int | None
    ttft_slo_ms: float | None
    tpot_slo_ms: float | None
    sweep: bool
    soak: bool
    rounds: int | None
    interval: float | None
    baseline: Path | None
    tolerance: float | None
    json_path: Path | None
    html_path: Path | None
    dry_run: bool
    model: str | None
    api_keys: list[str]
    status_url: str | None
    timeout: float

    def experiment(self) -> Experiment:
        check_ranges(self, RANGES)
        self._check_combinations()
        mode: Mode = "sweep" if self.sweep else "soak" if self.soak else "run"
        return Experiment(
            mode="ab" if len(self.urls) == 2 else mode,
            workload=self._workload(),
            slo=Slo(self.ttft_slo_ms, self.tpot_slo_ms),
            timeout_s=self.timeout,
            rounds=self.rounds or 5,
            interval_s=self.interval or 60.0,
            ends_conversations=self._sends_whole_trace and not self.soak,
        )

    @property
    def _sends_whole_trace(self) -> bool:
        return bool(self.trace) and not (self.duration or self.concurrency or self.sweep)

    def _check_combinations(self) -> None:
        two = len(self.urls) == 2
        no_slo = self.ttft_slo_ms is None and self.tpot_slo_ms is None
        paced = self.rate or self.bursty or self.jitter or self.sweep
        has_grpc = any(url.lower().startswith(("grpc:", "grpcs:")) for url in self.urls)
        problems = {
            "give the server's URL, as in http://127.0.0.1:8000": not (self.urls or self.dry_run),
            "give one URL, or two to compare": len(self.urls) > 2,
            "choose one of --sweep, --soak and a second URL": self.sweep + self.soak + two > 1,
            "choose one of --workload and --trace": self.workload and self.trace,
            "--concurrency has no schedule, so it takes no --rate, --bursty, --jitter or --sweep": (
                self.concurrency and paced
            ),
            "--sweep needs --ttft-slo-ms, --tpot-slo-ms or both": self.sweep and no_slo,
            "--rounds needs a second URL": self.rounds and not two,
            "--interval needs --soak": self.interval and not self.soak,
            "--tolerance needs --baseline": self.tolerance is not None and not self.baseline,
            "--baseline takes one URL": self.baseline and two,
            "--status-url needs a grpc:// URL": self.status_url and not has_grpc,
        }
        for message, found in problems.items():
            if found:
                raise SplitserveError(message)

    def _workload(self) -> Workload:
        trace = trace_of(self, has_pace=bool(self.rate or self.concurrency or self.sweep))
        is_timed = bool(trace) and trace[0].time_s is not None
        needs_rate = self.sweep or not (is_timed or self.concurrency)
        rate_per_s = self.rate or (1.0 if needs_rate else None)
        duration_s = self.duration or (_DEFAULT_SOAK_S if self.soak else _DEFAULT_DURATION_S)
        if self._sends_whole_trace:
            last_s = send_times_s(trace, rate_per_s, self.jitter, self.seed, bursty=self.bursty)[-1]
            duration_s = math.floor(last_s * 1e3 + 1) / 1e3
        warmup_s = duration_s / 10 if self.warmup is None else self.warmup
        if warmup_s >= duration_s:
            raise SplitserveError(f"--warmup is {warmup_s:g} s, but the run lasts {duration_s:g} s")
        load = Load(
            mix=None
            if trace
            else parse_mix(DEFAULT_MIX if self.workload is None else self.workload),
            trace_digest=trace_digest(trace) if trace else None,
            rate_per_s=rate_per_s,
            bursty=self.bursty,
            concurrency=self.concurrency,
            duration_s=duration_s,
            warmup_s=warmup_s,
            seed=self.seed,
            tenants=self.tenants,
            length_scale=self.length_scale,
            jitter_s=self.jitter,
            clip_to_tokens=self.clip_to,
            trace_is_untimed=bool(trace) and not is_timed,
        )
        return Workload(load, trace)
