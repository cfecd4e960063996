"""Finds the highest rate at which nine requests in ten meet their SLOs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.driver import Pacing, Watch, drive
from splitserve.loadtest.plan import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import Slo, Summary, summarize
from splitserve.loadtest.targets.target import Target

ATTAINMENT = 0.9


@dataclass(frozen=True, slots=True)
class Point:
    rate_per_s: float
    summary: Summary
    records: list[Record]

    @property
    def passed(self) -> bool:
        return self.summary.attainment >= ATTAINMENT


@dataclass(frozen=True, slots=True)
class Sweep:
    points: list[Point]  # in the order they ran

    @property
    def best_rate_per_s(self) -> float | None:
        return max((point.rate_per_s for point in self.points if point.passed), default=None)

    @property
    def failing_rate_per_s(self) -> float | None:
        return min((point.rate_per_s for point in self.points if not point.passed), default=None)


async def sweep(
    target: Target,
    workload: Callable[[float], Iterable[PlannedRequest]],
    slo: Slo,
    *,
    start_rate_per_s: float = 1.0,
    tolerance: float = 0.1,
    max_points: int = 10,
    warmup_s: float = 0.0,
    pacing: Pacing | None = None,
    watch: Watch | None = None,
) -> Sweep:
    """`workload` is called once for each rate, and must give fresh prompts each time."""
    watch = watch or Watch()
    points: list[Point] = []
    rate: float | None = start_rate_per_s
    while rate and len(points) < max_points and not watch.stop.is_set():
        watch.on_start(f"{rate:.3g}/s")
        records = await drive(target, workload(rate), pacing, watch)
        if watch.stop.is_set():
            break  # a point that was cut short has lost its slowest requests
        summary = summarize(records, slo, warmup_s)
        if not summary.requests:
            if points:
                break
            raise SplitserveError(
                f"no request falls after the warm-up at {rate:g}/s; raise the rate or the duration"
            )
        points.append(Point(rate, summary, records))
        so_far = Sweep(points)
        rate = next_rate(so_far.best_rate_per_s, so_far.failing_rate_per_s, tolerance)
    return Sweep(points)


def next_rate(passing: float | None, failing: float | None, tolerance: float) -> float | None:
    """Double or halve until the limit is bracketed, then bisect on a log scale."""
    if passing and failing:
        return math.sqrt(passing * failing) if failing > passing * (1 + tolerance) else None
    return 2 * passing if passing else failing and failing / 2
