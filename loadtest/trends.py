"""Tells a figure that keeps rising from one that only wobbles."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splitserve.loadtest.timeline import Interval

MIN_INTERVALS = 6  # with fewer, hardly any order is unlikely enough
_Z_99 = 2.33
_MAX_POINTS = 120
_MEMORY_RISE, _OTHER_RISE = 0.02, 0.10


@dataclass(frozen=True, slots=True)
class Trend:
    figure: str
    early: float  # the means of the first and the last third
    late: float


def upward_trends(intervals: Sequence[Interval]) -> list[Trend]:
    series: dict[str, list[float]] = defaultdict(list)
    for interval in intervals:
        summary, values = interval.summary, dict(interval.gauges)
        for name in ("ttft", "tpot", "gap"):
            if latency := getattr(summary, f"{name}_ms"):
                values |= {f"{name}_p50_ms": latency.p50, f"{name}_p99_ms": latency.p99}
        for name, value in (values | {"errors": summary.errors}).items():
            series[name].append(value)
    trends = []
    for name, points in series.items():
        if len(points) >= MIN_INTERVALS:
            third = len(points) // 3
            early, late = sum(points[:third]) / third, sum(points[-third:]) / third
            least = _MEMORY_RISE if name.endswith("_mb") else _OTHER_RISE
            if late > early * (1 + least) and _mann_kendall_z(points) > _Z_99:
                trends.append(Trend(name, early, late))
    return trends


def _mann_kendall_z(points: Sequence[float]) -> float:
    """How many standard deviations more pairs rise than they would in a random order."""
    parts = np.array_split(np.array(points, float), min(len(points), _MAX_POINTS))
    values = np.array([part.mean() for part in parts])
    score = np.triu(np.sign(values[None, :] - values[:, None])).sum()

    def spread(count: int) -> float:
        return count * (count - 1) * (2 * count + 5) / 18

    variance = spread(len(values)) - sum(map(spread, Counter(values.tolist()).values()))
    return float(score - 1) / math.sqrt(variance) if variance > 0 else 0.0
