"""Real runs beside simulated ones, on loads that the costs were not fitted on."""

import asyncio
import itertools
import statistics
import sys
from collections import defaultdict
from typing import Any, NamedTuple

from benchmarks.cpu.servers import SPLIT, Server, splitserve
from benchmarks.table import figure, print_figures, print_table
from splitserve.cli.admin import ask_router
from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.loadtest.driver import drive
from splitserve.loadtest.load.synthetic import parse_mix
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import summarize
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.goodput import Setup
from splitserve.tools.planner.hardware import Hardware
from splitserve.tools.planner.profiler import Profiler
from splitserve.tools.planner.requests import Sample

SETUPS = Setup(prefill=1, decode=1), Setup(colocated=2)
_MIXES = "32/64:3,768/8", "256/96", "shared_prefix"
_LOADS = 0.3, 0.6  # of the rate that the weaker setup serves when it is flooded
_RUN_S, _WARMUP_S, _PROFILE_S, _ROUNDS = 36, 6, 45, 3
_NOISE = 0.05


class _Medians(NamedTuple):
    tokens_per_s: float
    tpot_ms: float
    ttft_ms: float


_NAMES = ("throughput", "median TPOT", "median TTFT")
Case = tuple[str, float, Setup]  # a mix, a rate and a setup
Run = tuple[Workload, list[Record]]


def profiler_of(server: Server, target: Target) -> Profiler:
    def ask_steps(after_s: dict[str, float]) -> Any:
        return ask_router(server.url, "", "POST", "/admin/steps", {"after_s": after_s}, None, 30)

    return Profiler(target, ask_steps, lambda news: None)


async def compare_with_real_runs(model: str) -> None:
    """A shared machine's speed drifts, so the one profile is taken in parts between the runs."""
    runs, saturations = defaultdict[Case, list[Run]](list), dict[str, float]()
    async with (
        splitserve("up", "--model", model, "--device", "cpu", *SPLIT) as server,
        open_target(server.url) as target,
    ):
        profiler = profiler_of(server, target)
        for seed, mix in itertools.product(range(_ROUNDS), _MIXES):
            await _scale(server, SETUPS[0])
            hardware = await profiler.measure(_PROFILE_S)
            if mix not in saturations:
                saturations[mix] = _saturation(mix, hardware)
            for load, setup in itertools.product(_LOADS, SETUPS):
                await _scale(server, setup)
                workload = _workload(mix, rate_per_s := load * saturations[mix], seed)
                records = await drive(target, workload.requests())
                runs[mix, rate_per_s, setup].append((workload, records))
                print(mix, load, setup, _figures([records]), file=sys.stderr)
    real = {case: [records for _, records in own] for case, own in runs.items()}
    simulated = {
        case: [_simulate(workload, case[2], hardware) for workload, _ in own]
        for case, own in runs.items()
    }
    _print(real, simulated)


async def _scale(server: Server, setup: Setup) -> None:
    flags = (f"--{role}={getattr(setup, role)}" for role in Setup._fields[:3])
    arguments = "-m", "splitserve", "scale", "--url", server.url, *flags
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=sys.stderr)
    if await process.wait():
        raise SplitserveError("splitserve scale failed")


def _workload(mix: str, rate_per_s: float, seed: int = 0) -> Workload:
    return Workload(Load(mix=parse_mix(mix), rate_per_s=rate_per_s, duration_s=_RUN_S, seed=seed))


def _simulate(workload: Workload, setup: Setup, hardware: Hardware) -> list[Record]:
    config = Config().model_copy(update=setup._asdict())
    sample = Sample.of(list(workload.outlines()), config.block_size)
    return VirtualCluster(Setting(config, hardware, sample.block_tokens)).run(sample.requests)


def _saturation(mix: str, hardware: Hardware) -> float:
    floods = (_simulate(_workload(mix, 30), setup, hardware) for setup in SETUPS)
    return min(summarize(records).requests_per_s for records in floods)


def _figures(rounds: list[list[Record]]) -> _Medians:
    """The medians are over the requests of all rounds, since one has too few."""
    summaries = [summarize(records, warmup_s=_WARMUP_S) for records in rounds]
    if causes := [summary.error_causes for summary in summaries if summary.errors]:
        raise SplitserveError(f"a run failed: {causes[0]}")
    counted = [r for records in rounds for r in records if r.planned_s >= _WARMUP_S]
    return _Medians(
        statistics.fmean(summary.output_tokens_per_s for summary in summaries),
        statistics.median(record.tpot_ms or 0 for record in counted),
        statistics.median(record.ttft_ms or 0 for record in counted),
    )


def _print(real: dict[Case, list[list[Record]]], simulated: dict[Case, list[list[Record]]]) -> None:
    seen, ours = ({case: _figures(runs[case]) for case in runs} for runs in (real, simulated))
    errors = {
        case: [100 * (a / b - 1) for a, b in zip(ours[case], seen[case], strict=True)]
        for case in real
    }
    rows = [
        [f"`{case[0]}`", f"{case[1]:.2f}", str(case[2])]
        + [f"{a:,.1f} ({error:+.0f}%)" for a, error in zip(seen[case], errors[case], strict=True)]
        for case in real
    ]
    header = ["workload", "requests/s", "setup", "tokens/s", "TPOT, ms", "TTFT, ms"]
    print_table("Real runs, and the simulation's error", header, rows)
    rightly = []
    for (one, other), index in itertools.product(zip(*[iter(real)] * 2, strict=True), range(3)):
        gaps = [
            _figures([a])[index] / _figures([b])[index] - 1
            for a, b in zip(real[one], real[other], strict=True)
        ]
        if min(gaps) > _NOISE or max(gaps) < -_NOISE:
            rightly.append(gaps[0] * (ours[one][index] - ours[other][index]) > 0)
    worst = [max(map(abs, column)) for column in zip(*errors.values(), strict=True)]
    rows = [figure(f"worst error in {n}", e, "%", 1) for n, e in zip(_NAMES, worst, strict=True)]
    name = f"better setup named rightly, where it led by {_NOISE:.0%} in every round"
    print_figures("The simulation", [*rows, [name, f"{sum(rightly)} of {len(rightly)}"]])
