"""Judges whether two sets of figures differ: round against round, or against a baseline."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from splitserve.loadtest.summary import Summary

MIN_ROUNDS = 3
# Student's t for 99%, two-sided, by degrees of freedom. At 95%, one of a dozen figures would
# often differ by chance.
_T_99 = {2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499, 9: 3.25, 14: 2.977, 29: 2.756}
_LEAST_CHANGE = 0.02
_LEAST_BASELINE_MS = 1.0
_LEAST_BASELINE_HIT_RATE = 0.01

Verdict = Literal["better", "worse", "no difference"]


@dataclass(frozen=True, slots=True)
class Difference:
    """The verdict is on `b`. A change of up to `margin`, in the figure's unit, is none."""

    figure: str
    a: float
    b: float
    margin: float
    verdict: Verdict


def figures(summary: Summary) -> dict[str, float]:
    values = {
        f"{name}_{rank}_ms": getattr(latency, rank)
        for name in ("ttft", "tpot", "gap")
        if (latency := getattr(summary, f"{name}_ms"))
        for rank in ("p50", "p90", "p99")
    }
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
