"""Carries out a run, a sweep, an A/B comparison or a soak, and gathers its results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from splitserve.loadtest.alternation import alternate
from splitserve.loadtest.differences import between_rounds
from splitserve.loadtest.driver import Pacing, Watch, drive
from splitserve.loadtest.load.workload import Workload
from splitserve.loadtest.machine import this_machine
from splitserve.loadtest.results import Mode, Results, describe_run
from splitserve.loadtest.soak import soak
from splitserve.loadtest.summary import Slo
from splitserve.loadtest.sweep import sweep
from splitserve.loadtest.targets.target import Target
from splitserve.loadtest.timeline import Interval
from splitserve.loadtest.trends import upward_trends


@dataclass(frozen=True, slots=True, kw_only=True)
class Experiment:
    mode: Mode
    workload: Workload
    slo: Slo
    timeout_s: float = 600.0
    rounds: int = 5
    interval_s: float = 60.0
    ends_conversations: bool = False  # later turns are sent after the last arrival too

    async def carry_out(
        self,
        targets: Sequence[Target],
        watch: Watch,
        on_interval: Callable[[Interval], None] = lambda interval: None,
    ) -> Results:
        for target in targets:
            self._check_fits(self.workload, target)
        results = Results(
            mode=self.mode,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            load=self.workload.load,
            slo=self.slo,
            machine=this_machine(),
            servers=[target.info for target in targets],
        )
        match self.mode:
            case "run":
                await self._run(results, targets[0], watch)
            case "sweep":
                await self._sweep(results, targets[0], watch)
            case "ab":
                await self._alternate(results, targets, watch)
            case "soak":
                await self._soak(results, targets[0], watch, on_interval)
        results.interrupted = watch.stop.is_set()
        return results

    @property
    def _pacing(self) -> Pacing:
        load = self.workload.load
        duration_s = math.inf if self.ends_conversations else load.duration_s
        return Pacing(concurrency=load.concurrency, duration_s=duration_s, timeout_s=self.timeout_s)

    @staticmethod
    def _check_fits(workload: Workload, target: Target) -> None:
        if target.info.max_model_len:
            workload.check_fits(target.info.max_model_len, f"at {target.info.url}")

    async def _run(self, results: Results, target: Target, watch: Watch) -> None:
        watch.on_start("run")
        records = await drive(target, self.workload.requests(), self._pacing, watch)
        results.runs = [describe_run("run", records, results.load, self.slo)]

    async def _sweep(self, results: Results, target: Target, watch: Watch) -> None:
        load = results.load
        # Higher rates reach requests that the first does not.
        self._check_fits(replace(self.workload, load=replace(load, concurrency=1)), target)
        found = await sweep(
            target,
            lambda rate_per_s: self.workload.at_rate(rate_per_s).requests(),
            self.slo,
            start_rate_per_s=load.rate_per_s or 1.0,
            warmup_s=load.warmup_s,
            pacing=self._pacing,
            watch=watch,
        )
        for point in sorted(found.points, key=lambda point: point.rate_per_s):
            at_rate = replace(load, rate_per_s=point.rate_per_s)
            name = f"{point.rate_per_s:.4g}/s"
            results.runs.append(describe_run(name, point.records, at_rate, self.slo))
        results.best_rate_per_s = found.best_rate_per_s
        results.failing_rate_per_s = found.failing_rate_per_s

    async def _alternate(self, results: Results, targets: Sequence[Target], watch: Watch) -> None:
        a, b = targets
        rounds = await alternate(a, b, self.workload.requests, self.rounds, self._pacing, watch)
        results.runs = [
            describe_run(f"{'AB'[side]}{number}", records, results.load, self.slo, side)
            for number, pair in enumerate(rounds, 1)
            for side, records in enumerate(pair)
        ]
        summaries = [run.summary for run in results.runs]
        results.differences = between_rounds(
            list(zip(summaries[::2], summaries[1::2], strict=True))
        )

    async def _soak(
        self,
        results: Results,
        target: Target,
        watch: Watch,
        on_interval: Callable[[Interval], None],
    ) -> None:
        load = results.load
        watch.on_start("soak")
        found = await soak(
            target,
            self.workload.requests(),
            self.slo,
            self._pacing,
            interval_s=self.interval_s,
            warmup_s=load.warmup_s,
            watch=watch,
            on_interval=on_interval,
        )
        run = describe_run("soak", found.sample, load, self.slo)
        results.runs = [
            replace(
                run, summary=found.summary, intervals=found.intervals, by_label={}, by_tenant={}
            )
        ]
        results.trends = upward_trends([i for i in found.intervals if i.is_warm(load.warmup_s)])
