"""`splitserve loadtest`, from its options to its exit status."""

import asyncio
import contextlib
import gc
import math
import os
import signal
import time
from typing import Self

import orjson
import uvloop
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from splitserve.core.errors import SplitserveError
from splitserve.core.output_files import check_outputs, write_output
from splitserve.loadtest.differences import against_baseline
from splitserve.loadtest.driver import Watch
from splitserve.loadtest.experiment import Experiment
from splitserve.loadtest.load.replay import send_times_s
from splitserve.loadtest.load.workload import read_workload
from splitserve.loadtest.options import LoadTestOptions
from splitserve.loadtest.record import Record
from splitserve.loadtest.report.display import number, show
from splitserve.loadtest.report.findings import findings
from splitserve.loadtest.report.plots import render_page
from splitserve.loadtest.report.tables import plan_table, result_tables, setting_tables
from splitserve.loadtest.results import Mode, Results, read_baseline
from splitserve.loadtest.summary import Interval, Slo
from splitserve.loadtest.targets.connect import is_local, is_splitserve, open_target

_DEFAULT_DURATION_S, _DEFAULT_SOAK_S = 60.0, 1800.0
_DEFAULT_TOLERANCE = 0.1
_INTERRUPTED = 130


def run_command(options: LoadTestOptions) -> int:
    options.check()
    experiment = _experiment(options)
    workload, load = experiment.workload, experiment.workload.load
    check_outputs(
        {"--trace": options.trace, "--baseline": options.baseline},
        {"--json": options.json_path, "--html": options.html_path},
    )
    baseline = None
    if options.baseline:
        baseline = read_baseline(options.baseline, experiment.mode, load, experiment.slo)
    if options.dry_run:
        show([plan_table(workload)])
        return 0
    if not load.concurrency and all(o.send_s < load.warmup_s for o in workload.outlines()):
        raise SplitserveError("no request falls after the warm-up; raise --rate or --duration")

    results = uvloop.run(_measure(options, experiment))
    if baseline and not results.interrupted:
        tolerance = _DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
        before, now = baseline.headline(), results.headline()
        results.against_baseline = against_baseline(before, now, tolerance)
    try:  # the files come first, so that a closed pipe does not lose them
        if options.json_path:
            write_output(options.json_path, orjson.dumps(results, option=orjson.OPT_INDENT_2))
        if options.html_path:
            write_output(options.html_path, render_page(results).encode())
    finally:
        show([*setting_tables(results), *result_tables(results)], findings(results))
    if results.interrupted:
        return _INTERRUPTED
    served = {run.server for run in results.runs if run.summary.requests > run.summary.errors}
    regressed = any(difference.verdict == "worse" for difference in results.against_baseline)
    return int(regressed or len(served) < len(results.servers))


def _experiment(options: LoadTestOptions) -> Experiment:
    has_pace = bool(options.rate or options.concurrency or options.sweep)
    workload = read_workload(options, has_pace)
    needs_rate = options.sweep or not (workload.has_own_times or options.concurrency)
    rate_per_s = options.rate or (1.0 if needs_rate else None)
    duration_s = options.duration or (_DEFAULT_SOAK_S if options.soak else _DEFAULT_DURATION_S)
    is_cut_short = options.duration or options.concurrency or options.sweep
    sends_whole_trace = bool(options.trace) and not is_cut_short
    if sends_whole_trace:
        times_s = send_times_s(
            workload.trace, rate_per_s, options.jitter, options.seed, bursty=options.bursty
        )
        duration_s = math.floor(times_s[-1] * 1e3 + 1) / 1e3
    warmup_s = duration_s / 10 if options.warmup is None else options.warmup
    if warmup_s >= duration_s:
        raise SplitserveError(f"--warmup is {warmup_s:g} s, but the run lasts {duration_s:g} s")
    mode: Mode = "sweep" if options.sweep else "soak" if options.soak else "run"
    return Experiment(
        mode="ab" if len(options.urls or ()) == 2 else mode,
        workload=workload.changed(
            rate_per_s=rate_per_s,
            concurrency=options.concurrency,
            duration_s=duration_s,
            warmup_s=warmup_s,
            tenants=options.tenants,
        ),
        slo=Slo(options.ttft_slo_ms, options.tpot_slo_ms),
        timeout_s=options.timeout,
        rounds=options.rounds or Experiment.rounds,
        interval_s=options.interval or Experiment.interval_s,
        ends_conversations=sends_whole_trace and not options.soak,
    )


async def _measure(options: LoadTestOptions, experiment: Experiment) -> Results:
    urls = options.urls or []
    async with contextlib.AsyncExitStack() as stack:
        targets = []
        for url in urls:
            target = open_target(
                url,
                model=options.model,
                api_keys=options.api_keys or await _cluster_keys(url, len(urls) == 1),
                status_url=options.status_url,
                admin_token=os.environ.get("SPLITSERVE_ADMIN_TOKEN", ""),
            )
            targets.append(await stack.enter_async_context(target))
        progress = stack.enter_context(_Progress(experiment.workload.load.duration_s))
        watch = Watch(on_start=progress.start, on_record=progress.count, on_interval=progress.show)
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop_signal, watch.stop.set)
        gc.freeze()  # or each full collection walks all that was imported, delaying sends
        return await experiment.carry_out(targets, watch)


async def _cluster_keys(url: str, is_only_url: bool) -> list[str]:
    """SPLITSERVE_API_KEY is a cluster's key, so another vendor's server must not get it."""
    key = os.environ.get("SPLITSERVE_API_KEY")
    if key and ((is_only_url and is_local(url)) or await is_splitserve(url)):
        return [key]
    return []


class _Progress:
    """Shows a run on standard error: a bar on a terminal, and elsewhere a line for each run."""

    def __init__(self, duration_s: float) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._duration_s = duration_s
        self._name = "starting"
        self._began_s = time.monotonic()
        self._done = self._errors = 0
        # Drawing takes the GIL from the streams that are being timed, so it is rare.
        self._live = Live(
            get_renderable=self._bar, console=self._console, refresh_per_second=2, transient=True
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def start(self, name: str) -> None:
        self._name = name
        self._began_s = time.monotonic()
        self._done = self._errors = 0
        if not self._console.is_terminal:
            self._console.print(f"{name}: sending for {self._duration_s:g} s")

    def count(self, record: Record) -> None:
        self._done += 1
        self._errors += record.error is not None

    def show(self, interval: Interval) -> None:
        summary = interval.summary
        parts = [
            f"{summary.requests:,} requests",
            f"{summary.errors:,} errors",
            f"TTFT P99 {number(summary.latency_ms('ttft_ms', 'p99'))} ms",
            f"TPOT P99 {number(summary.latency_ms('tpot_ms', 'p99'))} ms",
            *(f"{name} {number(value)}" for name, value in interval.gauges.items()),
        ]
        self._console.print(f"[{number(interval.end_s)} s] {', '.join(parts)}", soft_wrap=True)

    def _bar(self) -> Table:
        elapsed_s = time.monotonic() - self._began_s
        clock = f"{elapsed_s:.0f}/{self._duration_s:.0f} s"
        line = Table.grid(padding=(0, 1))
        line.add_row(
            self._name,
            ProgressBar(total=self._duration_s, completed=elapsed_s, width=24),
            clock if elapsed_s < self._duration_s else "finishing",
            f"{self._done:,} done, {self._errors:,} errors",
        )
        return line
