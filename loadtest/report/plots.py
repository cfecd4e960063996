"""A load test's HTML page, and what it plots."""

from collections.abc import Callable, Sequence

from splitserve.loadtest.report.findings import findings
from splitserve.loadtest.report.page import Chart, Series, page
from splitserve.loadtest.report.tables import result_tables, setting_tables
from splitserve.loadtest.results import Results, Run
from splitserve.loadtest.summary import LATENCIES, RANKS, Summary

_TITLES = {"run": "Load test", "sweep": "Rate sweep", "ab": "A/B comparison", "soak": "Soak test"}
_MAX_DOTS = 2_000


def render_page(results: Results) -> str:
    tables = setting_tables(results), result_tables(results)
    return page(_TITLES[results.mode], results.started, findings(results), *tables, _plots(results))


def _plots(results: Results) -> dict[str, list[Chart]]:
    """Charts by heading. One with nothing to draw is left out."""
    if not results.runs:
        return {}
    shown = _featured(results)
    which = f" ({', '.join(run.name for run in shown)})" if len(results.runs) > 1 else ""
    sections = {
        "Latency against throughput": _against_throughput(results),
        f"Distributions{which}": [_distribution(results, shown, figure) for figure in LATENCIES],
        f"Time lines{which}": _time_lines(results, shown),
    }
    drawn = {
        heading: [chart for chart in charts if any(series.points for series in chart.series)]
        for heading, charts in sections.items()
    }
    return {heading: charts for heading, charts in drawn.items() if charts}


def _featured(results: Results) -> list[Run]:
    """A sweep's rates on both sides of the limit, or the last round of A and B."""
    if results.mode == "sweep":
        edge = (results.best_rate_per_s, results.failing_rate_per_s)
        return [run for run in results.runs if run.rate_per_s in edge]
    return results.runs[-2:]


def _against_throughput(results: Results) -> list[Chart]:
    runs = results.runs
    swept = results.mode == "sweep"
    whole = [run.summary for run in runs]
    if results.mode == "ab":
        each = "round"
        lines = [("A, P90", "p90", whole[::2]), ("B, P90", "p90", whole[1::2])]
    else:
        each = "rate" if swept else "interval"
        warm = [i for i in runs[0].intervals if i.is_warm(results.load.warmup_s)]
        parts = whole if swept else [interval.summary for interval in warm]
        lines = [(rank.upper(), rank, parts) for rank in RANKS]
    charts = [
        Chart(
            f"{name}, a point for each {each}",
            "output tokens/s",
            f"{name}, ms",
            [Series(n, _tradeoff(summaries, figure, rank), swept) for n, rank, summaries in lines],
            y_mark=("SLO", getattr(results.slo, figure, None)),
        )
        for figure, name in LATENCIES.items()
    ]
    if swept:
        points = [(run.rate_per_s or 0, run.summary.attainment * 100) for run in runs]
        labels = ("Requests within the SLOs", "offered requests/s", "% of requests")
        charts[-1] = Chart(*labels, [Series("", points)], y_mark=("90%", 90))
    return charts


def _tradeoff(summaries: Sequence[Summary], figure: str, rank: str) -> list[tuple[float, float]]:
    return [
        (summary.output_tokens_per_s, getattr(latency, rank))
        for summary in summaries
        if (latency := getattr(summary, figure))
    ]


def _distribution(results: Results, runs: Sequence[Run], figure: str) -> Chart:
    series = [
        Series(
            run.name if len(runs) > 1 else "",
            [(ms, rank) for rank, ms in enumerate(run.distributions.get(figure, ()))],
        )
        for run in runs
    ]
    name, slo_ms = LATENCIES[figure], getattr(results.slo, figure, None)
    return Chart(name, f"{name}, ms", "% at or below", series, x_mark=("SLO", slo_ms))


def _time_lines(results: Results, runs: Sequence[Run]) -> list[Chart]:
    def chart(title: str, unit: str, series: list[Series], slo_ms: float | None = None) -> Chart:
        warmup = ("warm-up", results.load.warmup_s)
        return Chart(title, "time, s", unit, series, warmup, ("SLO", slo_ms))

    def lines(name: str, value: Callable[[Summary], float | None]) -> list[Series]:
        return [
            Series(
                f"{run.name} {name}".strip() if len(runs) > 1 else name,
                [(i.end_s, y) for i in run.intervals if (y := value(i.summary)) is not None],
            )
            for run in runs
        ]

    def latency(figure: str, rank: str) -> list[Series]:
        return lines(rank.upper(), lambda s: s.latency_ms(figure, rank))

    def gauges(suffix: str) -> list[Series]:
        intervals = runs[0].intervals
        names = sorted({name for i in intervals for name in i.gauges if name.endswith(suffix)})
        return [
            Series(
                name.removesuffix(suffix),
                [(i.end_s, i.gauges[name]) for i in intervals if name in i.gauges],
            )
            for name in names
        ]

    failed = any(interval.summary.errors for run in runs for interval in run.intervals)
    latencies = [
        chart(name, "ms", latency(f, "p50") + latency(f, "p99"), getattr(results.slo, f, None))
        for f, name in LATENCIES.items()
    ]
    return [
        *latencies,
        chart("TTFT of each request, when it was due", "ms", _dots(runs), results.slo.ttft_ms),
        chart("Throughput", "output tokens/s", lines("", lambda s: s.output_tokens_per_s)),
        chart("Errors", "requests", lines("", lambda s: s.errors) if failed else []),
        chart("Resident memory", "MB", gauges("_resident_mb")),
        chart("KV blocks in use", "blocks", gauges("blocks_in_use")),
    ]


def _dots(runs: Sequence[Run]) -> list[Series]:
    groups: dict[str, list[tuple[float, float]]] = {}
    for run in runs:
        for row in run.requests[:: len(run.requests) // _MAX_DOTS + 1]:
            if row.ttft_ms is not None:
                name = run.name if len(runs) > 1 else row.label
                groups.setdefault(name, []).append((row.planned_s, row.ttft_ms))
    return [Series(name, points, joined=False) for name, points in groups.items()]
