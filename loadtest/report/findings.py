"""What the results say, and what to bear in mind about them, a sentence each."""

from collections import Counter
from collections.abc import Iterator

from splitserve.loadtest.differences import MIN_INTERVALS, MIN_ROUNDS
from splitserve.loadtest.report.display import number, share
from splitserve.loadtest.results import Results
from splitserve.loadtest.summary import ATTAINMENT, Slo

_FEW_REQUESTS = 100
_SHOWN_CAUSES = 5


def findings(results: Results) -> list[str]:
    return [*_conclusions(results), *_cautions(results)]


def _conclusions(results: Results) -> Iterator[str]:
    if results.mode in ("run", "soak") and (summary := results.runs[0].summary).requests:
        goal = "succeeded" if results.slo == Slo() else "met the SLOs"
        yield (
            f"{share(summary.attainment)} of {summary.requests:,} requests {goal}: "
            f"a goodput of {number(summary.goodput_per_s)}/s."
        )
    if results.mode == "sweep" and results.runs:
        yield _sweep_conclusion(results.best_rate_per_s, results.failing_rate_per_s)
    if results.mode == "ab":
        yield from _ab_conclusions(results)
    if results.mode == "soak":
        for trend in results.trends:
            yield f"Upward trend: {trend.figure}, {number(trend.early)} to {number(trend.late)}."
        if sum(i.is_warm(results.load.warmup_s) for i in results.runs[0].intervals) < MIN_INTERVALS:
            yield f"Too short to judge trends: that takes {MIN_INTERVALS} intervals after warm-up."
        elif not results.trends:
            yield "No figure trends upward beyond its noise."
    if worse := [d.figure for d in results.against_baseline if d.verdict == "worse"]:
        yield f"FAILED against the baseline: {', '.join(worse)}."
    elif results.against_baseline:
        yield "Passed against the baseline."


def _sweep_conclusion(best: float | None, failing: float | None) -> str:
    goal = f"{ATTAINMENT:.0%} of requests met the SLOs"
    if best is None:
        return f"At no rate tried, down to {number(failing)}/s, did {ATTAINMENT:.0%} meet the SLOs."
    if failing is None:
        return f"{goal} at every rate tried, up to {number(best)}/s; the limit is higher."
    return f"{goal} at up to {number(best)}/s, and not at {number(failing)}/s."


def _ab_conclusions(results: Results) -> Iterator[str]:
    if not results.differences:
        yield f"No verdict: that takes {MIN_ROUNDS} whole rounds."
    elif all(d.verdict == "no difference" for d in results.differences):
        yield "No difference between A and B beyond the noise."
    for verdict in ("better", "worse"):
        if names := [d.figure for d in results.differences if d.verdict == verdict]:
            yield f"B is {verdict} than A in {', '.join(names)}."


def _cautions(results: Results) -> Iterator[str]:
    summaries = [run.summary for run in results.runs]
    if results.interrupted:
        dropped = {"sweep": "rate", "ab": "round"}.get(results.mode, "requests")
        yield f"Interrupted: the figures leave out the {dropped} then under way."
    if not any(summary.requests for summary in summaries):
        yield "Nothing was measured after the warm-up."
    elif (fewest := min(summary.requests for summary in summaries)) < _FEW_REQUESTS:
        yield f"A run measured only {fewest} requests, so its P99 is close to its worst case."
    if behind := [run for run in results.runs if run.summary.generator_behind]:
        lag_ms = max(run.summary.send_lag_ms.p99 for run in behind if run.summary.send_lag_ms)
        where = f" in {', '.join(run.name for run in behind)}" if len(summaries) > 1 else ""
        yield (
            f"The load generator fell behind its schedule{where}, by {number(lag_ms)} ms at P99. "
            "TTFT includes that; give the generator a core of its own."
        )
    if clipped := sum(summary.clipped for summary in summaries):
        total = sum(summary.requests for summary in summaries)
        limit = results.load.clip_to_tokens
        yield f"{clipped:,} of {total:,} requests were clipped to {limit:,} tokens."
    causes = sum((Counter(summary.error_causes) for summary in summaries), Counter[str]())
    for cause, count in causes.most_common(_SHOWN_CAUSES):
        yield f"{count:,} failed: {cause}"
