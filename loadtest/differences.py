"""Tells real changes from noise: between two servers, against a baseline, and over a soak."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from splitserve.loadtest.summary import RANKS, Interval, Summary

MIN_ROUNDS = 3
# Student's t for 99%, two-sided, by degrees of freedom. At 95%, one of a dozen figures would
# often differ by chance.
_T_99 = {2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499, 9: 3.25, 14: 2.977, 29: 2.756}
_LEAST_CHANGE = 0.02
_LEAST_BASELINE_MS = 1.0
_LEAST_BASELINE_HIT_RATE = 0.01

Verdict = Literal["better", "worse", "no difference"]
MIN_INTERVALS = 6  # with fewer, hardly any order is unlikely enough
_Z_99 = 2.33
_MAX_POINTS = 120
_MEMORY_RISE, _OTHER_RISE = 0.02, 0.10


@dataclass(frozen=True, slots=True)
class Difference:
    """The verdict is on `b`. A change of up to `margin`, in the figure's unit, is none."""

    figure: str
    a: float
    b: float
    margin: float
    verdict: Verdict


def figures(summary: Summary) -> dict[str, float]:
    values = summary.latencies(RANKS)
    values["output_tokens_per_s"] = summary.output_tokens_per_s
    values["goodput_per_s"] = summary.goodput_per_s
    if summary.hit_rate is not None:
        values["hit_rate"] = summary.hit_rate
    values["error_rate"] = summary.errors / max(1, summary.requests)
    return values


def between_rounds(rounds: Sequence[tuple[Summary, Summary]]) -> list[Difference]:
    """A paired test, so that drift that both sides of a round share cancels out."""
    if len(rounds) < MIN_ROUNDS:
        return []
    t = _T_99[max(freedom for freedom in _T_99 if freedom < len(rounds))]
    pairs = [(figures(a), figures(b)) for a, b in rounds]
    differences = []
    for name in pairs[0][0]:
        if all(name in a and name in b for a, b in pairs):
            mean_a, mean_b = (statistics.fmean(p[side][name] for p in pairs) for side in (0, 1))
            error = statistics.stdev(b[name] - a[name] for a, b in pairs) / math.sqrt(len(pairs))
            differences.append(_judge(name, mean_a, mean_b, max(t * error, _LEAST_CHANGE * mean_a)))
    return differences


def against_baseline(
    baseline: Mapping[str, float], now: Mapping[str, float], tolerance: float
) -> list[Difference]:
    """One run's P99 is too noisy to fail on, and any rise in errors fails."""
    differences = []
    for name, before in baseline.items():
        if name in now and "_p99_" not in name:
            margin = 0.0 if name == "error_rate" else tolerance * before
            if name.endswith("_ms"):
                margin = max(margin, _LEAST_BASELINE_MS)
            elif name == "hit_rate":
                margin = max(margin, _LEAST_BASELINE_HIT_RATE)
            differences.append(_judge(name, before, now[name], margin))
    return differences


def _judge(figure: str, a: float, b: float, margin: float) -> Difference:
    if abs(b - a) <= margin:
        return Difference(figure, a, b, margin, "no difference")
    lower_is_better = figure.endswith("_ms") or figure == "error_rate"
    return Difference(figure, a, b, margin, "better" if (b < a) == lower_is_better else "worse")


@dataclass(frozen=True, slots=True)
class Trend:
    figure: str
    early: float  # the means of the first and the last third
    late: float


def upward_trends(intervals: Sequence[Interval]) -> list[Trend]:
    series: dict[str, list[float]] = defaultdict(list)
    for interval in intervals:
        latencies = interval.summary.latencies(("p50", "p99"))
        values = {**interval.gauges, **latencies, "errors": interval.summary.errors}
        for name, value in values.items():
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
