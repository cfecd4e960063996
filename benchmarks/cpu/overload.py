"""Goodput and memory beyond capacity, and what one tenant's flood costs another."""

import asyncio
import itertools
import json
import sys
from dataclasses import replace

import psutil

from benchmarks.cpu.goodput import KINDS, chats_and_documents, slo_from, unloaded_times
from benchmarks.cpu.race import is_refused
from benchmarks.cpu.servers import splitserve, workers
from benchmarks.table import figure, print_figures, print_table
from splitserve.core.errors import SplitserveError
from splitserve.loadtest.driver import Watch, drive
from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import ATTAINMENT, Slo, Summary, percentiles, summarize_window
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target

_WARM_S, _POINT_S, _STEP = 10, 50, 1.25
_FACTORS = (1.5, 2, 3)
_QUIET_SHARE, _QUIET_REQUESTS = 0.15, 80  # of the capacity, for the tenant that does not flood
_KEYS = ("quiet", "flood")


async def measure_overload(model: str) -> None:
    with workers(model, 1, "--kv-blocks", "2048") as flags:
        async with splitserve("router", *flags) as router, open_target(router.url) as target:
            unloaded = await unloaded_times(target)
        limits = slo_from([unloaded])
        slo = Slo(limits.ttft_ms_by_label["document"], limits.tpot_ms)
        promises = ["--ttft-slo-ms", str(slo.ttft_ms), "--tpot-slo-ms", str(slo.tpot_ms)]
        async with (
            splitserve("router", *flags, *promises) as router,
            open_target(router.url) as target,
        ):
            capacity, rows = await _beyond_capacity(target, slo, 1 / unloaded.ttft_s["document"])
        rows += await _flood_rows(flags, capacity)
    print_figures("Overload and tenants", rows)


async def _beyond_capacity(target: Target, slo: Slo, rate: float) -> tuple[float, list[list[str]]]:
    """Capacity is the last rate at which nine in ten meet the SLOs. A refusal is a miss."""
    points: dict[float, Summary] = {}

    async def measure(rate: float) -> Summary:
        records = await drive(target, _arrivals(rate, round(rate * (_WARM_S + _POINT_S))))
        _check_only_refused(records)
        counted = [record for record in records if record.planned_s >= _WARM_S]
        points[rate] = summary = summarize_window(counted, slo, _POINT_S)
        print(f"  {rate:.2f}/s gives {summary.goodput_per_s:.2f}/s", file=sys.stderr)
        return summary

    capacity = 0.0
    while (await measure(rate := rate * _STEP)).attainment >= ATTAINMENT:
        capacity = rate
    if not capacity:
        raise SplitserveError("even the lowest rate misses its SLOs")
    for factor in _FACTORS:
        before_mb = _resident_mb()
        last = await measure(factor * capacity)
    print_table(
        f"Goodput by load (TTFT {slo.ttft_ms:,.0f} ms, TPOT {slo.tpot_ms:.0f} ms)",
        ["offered, /s", "of capacity", "goodput, /s", "refused", "served late"],
        (
            [
                *(f"{figure:.2f}" for figure in (rate, rate / capacity, point.goodput_per_s)),
                f"{point.errors / point.requests:.0%}",
                f"{max(1 - point.attainment - point.errors / point.requests, 0):.0%}",
            ]
            for rate, point in sorted(points.items())
        ),
    )
    share = last.goodput_per_s / max(point.goodput_per_s for point in points.values())
    growth = _resident_mb() / before_mb - 1
    return capacity, [
        figure("goodput at 3x capacity, of its peak", 100 * share, "%", 0),
        figure("growth of router's and workers' memory in that minute", 100 * growth, "%"),
    ]


async def _flood_rows(flags: list[str], capacity: float) -> list[list[str]]:
    """No SLO is set, so only the queue's limit and the workers' fairness hold the flood back."""
    rate = _QUIET_SHARE * capacity
    tenants = json.dumps({key: {"api_keys": [key]} for key in _KEYS})
    async with (
        splitserve("router", *flags, "--tenants", tenants) as router,
        open_target(router.url, api_keys=_KEYS) as target,
    ):
        alone = await drive(target, _arrivals(rate, _QUIET_REQUESTS))
        flood = _arrivals(
            3 * capacity, round(3 * capacity * (2 * _WARM_S + _QUIET_REQUESTS / rate))
        )
        watch = Watch()
        flooding = asyncio.create_task(
            drive(target, [replace(r, tenant=1) for r in flood], watch=watch)
        )
        await asyncio.sleep(_WARM_S)
        beside = await drive(target, _arrivals(rate, _QUIET_REQUESTS))
        watch.stop.set()
        _check_only_refused(await flooding)
    if failed := next((record for record in alone + beside if record.error), None):
        raise SplitserveError(f"a request of the quiet tenant failed: {failed.error}")
    p90_ms = {
        kind: [_p90_ms([r for r in run if kind in ("all", r.label)]) for run in (alone, beside)]
        for kind in ("all", *KINDS)
    }
    print_table(
        "P90 TTFT of a quiet tenant, ms",
        ["requests", "alone", "beside a flood"],
        ([kind, *(f"{ms:,.0f}" for ms in pair)] for kind, pair in p90_ms.items()),
    )
    ratio = p90_ms["all"][1] / p90_ms["all"][0]
    return [figure("a quiet tenant's P90 TTFT beside a flood, against alone", ratio, "x")]


def _arrivals(rate_per_s: float, count: int) -> list[PlannedRequest]:
    planned, pauses_s = zip(*chats_and_documents(count, rate_per_s), strict=True)
    times_s = itertools.accumulate(pauses_s)
    return [
        replace(request, send_s=time_s) for request, time_s in zip(planned, times_s, strict=True)
    ]


def _p90_ms(records: list[Record]) -> float:
    found = percentiles(record.ttft_ms for record in records)
    assert found
    return found.p90


def _check_only_refused(records: list[Record]) -> None:
    if failed := next((r for r in records if r.error and not is_refused(r)), None):
        raise SplitserveError(f"a request failed: {failed.error}")


def _resident_mb() -> float:
    return sum(child.memory_info().rss for child in psutil.Process().children()) / 1e6
