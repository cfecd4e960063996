"""Carries out a run, a sweep, an A/B comparison or a soak, and gathers its results."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.differences import between_rounds, upward_trends
from splitserve.loadtest.driver import Pacing, Watch, drive
from splitserve.loadtest.load.outline import PlannedRequest, token_ids
from splitserve.loadtest.load.workload import Workload
from splitserve.loadtest.results import Mode, Results, describe_run, this_machine
from splitserve.loadtest.soak import Soak
from splitserve.loadtest.summary import ATTAINMENT, Slo
from splitserve.loadtest.targets.target import Target

_PROBE_TOKENS = 300  # more than a block of any usual size
_CHANCE_HIT_TOKENS = 4
_SWEEP_RATES = 10
_SWEEP_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class Experiment:
    mode: Mode
    workload: Workload
    slo: Slo
    timeout_s: float = 600.0
    rounds: int = 5
    interval_s: float = 60.0
    ends_conversations: bool = False  # later turns are sent after the last arrival too

    async def carry_out(self, targets: Sequence[Target], watch: Watch) -> Results:
        for target in targets:
            _check_fits(self.workload, target)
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
                watch.on_start("run")
                records = await drive(targets[0], self.workload.requests(), self._pacing, watch)
                results.runs = [describe_run("run", records, results.load, self.slo)]
            case "sweep":
                await self._sweep(results, targets[0], watch)
            case "ab":
                await self._alternate(results, targets, watch)
            case "soak":
                await self._soak(results, targets[0], watch)
        results.interrupted = watch.stop.is_set()
        return results

    @property
    def _pacing(self) -> Pacing:
        load = self.workload.load
        duration_s = math.inf if self.ends_conversations else load.duration_s
        return Pacing(concurrency=load.concurrency, duration_s=duration_s, timeout_s=self.timeout_s)

    async def _sweep(self, results: Results, target: Target, watch: Watch) -> None:
        """Finds the highest rate at which nine requests in ten meet their SLOs."""
        # A higher rate reaches requests that the first does not, and so does a closed loop.
        _check_fits(self.workload.changed(concurrency=1), target)
        rate: float | None = results.load.rate_per_s or 1.0
        while rate and len(results.runs) < _SWEEP_RATES and not watch.stop.is_set():
            watch.on_start(f"{rate:.3g}/s")
            workload = self.workload.changed(rate_per_s=rate)
            records = await drive(target, workload.requests(), self._pacing, watch)
            if watch.stop.is_set():
                break  # a run that was cut short has lost its slowest requests
            run = describe_run(f"{rate:.4g}/s", records, workload.load, self.slo)
            if not run.summary.requests:
                if results.runs:
                    break
                raise SplitserveError(
                    f"no request falls after the warm-up at {rate:g}/s; "
                    "raise the rate or the duration"
                )
            results.runs.append(run)
            if run.summary.attainment >= ATTAINMENT:
                results.best_rate_per_s = rate
            else:
                results.failing_rate_per_s = rate
            rate = next_rate(results.best_rate_per_s, results.failing_rate_per_s, _SWEEP_TOLERANCE)
        results.runs.sort(key=lambda run: run.rate_per_s or 0)

    async def _alternate(self, results: Results, targets: Sequence[Target], watch: Watch) -> None:
        """Runs one load on two servers, in the order AB, BA, AB. Only whole rounds are kept."""
        share_a_cache = await _may_share_a_cache(targets, self._pacing, watch)
        rounds = []
        for number in range(1, self.rounds + 1):
            salt = secrets.token_hex(8)
            records = {}
            for side in "AB" if number % 2 else "BA":
                watch.on_start(f"{side}, round {number} of {self.rounds}")
                requests = self.workload.requests(salt + side if share_a_cache else salt)
                target = targets["AB".index(side)]
                records[side] = await drive(target, requests, self._pacing, watch)
                if watch.stop.is_set():
                    return
            a = describe_run(f"A{number}", records["A"], results.load, self.slo, server=0)
            b = describe_run(f"B{number}", records["B"], results.load, self.slo, server=1)
            results.runs += [a, b]
            rounds.append((a.summary, b.summary))
            results.differences = between_rounds(rounds)

    async def _soak(self, results: Results, target: Target, watch: Watch) -> None:
        load = results.load
        watch.on_start("soak")
        soak = Soak(self.slo, load.warmup_s, self.interval_s)
        await soak.run(target, self.workload.requests(), self._pacing, watch)
        sampled = describe_run("soak", soak.sample, load, self.slo)
        run = replace(sampled, summary=soak.summary(), intervals=soak.intervals)
        results.runs = [replace(run, by_label={}, by_tenant={})]
        results.trends = upward_trends([i for i in soak.intervals if i.is_warm(load.warmup_s)])


def _check_fits(workload: Workload, target: Target) -> None:
    if target.info.max_model_len:
        workload.check_fits(target.info.max_model_len, f"at {target.info.url}")


async def _may_share_a_cache(targets: Sequence[Target], pacing: Pacing, watch: Watch) -> bool:
    """Two URLs can lead to one cluster, where the same prompts would favour the second to run."""
    a, b = targets
    workers_a, workers_b = ({(w["id"], w["pid"]) for w in t.info.workers} for t in targets)
    if a.info.url == b.info.url or workers_a & workers_b:
        return True
    tokens = min(_PROBE_TOKENS, *((t.info.max_model_len or _PROBE_TOKENS) - 1 for t in targets))
    probe = [PlannedRequest(0, token_ids(secrets.token_hex(8), tokens), 1)]
    quiet = Watch(watch.stop)
    records = [record for t in targets for record in await drive(t, probe, pacing, quiet)]
    return any(r.error or (r.cached_tokens or 0) > _CHANCE_HIT_TOKENS for r in records)


def next_rate(passing: float | None, failing: float | None, tolerance: float) -> float | None:
    """Double or halve until the limit is bracketed, then bisect on a log scale."""
    if passing and failing:
        return math.sqrt(passing * failing) if failing > passing * (1 + tolerance) else None
    if passing:
        return 2 * passing
    return failing / 2 if failing else None
