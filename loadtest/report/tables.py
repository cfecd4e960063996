"""The measured figures as tables of text, which the terminal and the page both show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from splitserve.loadtest.differences import Difference
from splitserve.loadtest.results import Results
from splitserve.loadtest.summary import Summary

LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "gap_ms": "token gap"}
_MAX_TENANT_ROWS = 20


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: Sequence[str]  # empty for a table of names and descriptions
    rows: Sequence[Sequence[str]]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def result_tables(results: Results) -> list[Table]:
    groups = {run.name: run.summary for run in results.runs}
    if results.mode == "run":
        (run,) = results.runs
        groups = {"all": run.summary}
        if len(run.by_label) > 1:
            groups |= run.by_label
        if 1 < len(run.by_tenant) <= _MAX_TENANT_ROWS:
            groups |= {
                f"tenant {name}": run.by_tenant[name] for name in sorted(run.by_tenant, key=int)
            }
    tables = [
        _differences("B against A", ("A", "B", "noise"), results.differences),
        _differences(
            "Against the baseline", ("baseline", "now", "allowed"), results.against_baseline
        ),
        _throughput(groups),
        _latency(groups),
    ]
    return [table for table in tables if table.rows]


def _throughput(groups: Mapping[str, Summary]) -> Table:
    header = ("", "requests", "errors", "requests/s", "tokens/s", "hit rate", "in SLO", "goodput/s")
    rows = [
        (
            name,
            f"{summary.requests:,}",
            f"{summary.errors:,}",
            number(summary.requests_per_s),
            number(summary.output_tokens_per_s),
            share(summary.hit_rate),
            share(summary.attainment),
            number(summary.goodput_per_s),
        )
        for name, summary in groups.items()
    ]
    return Table("Throughput", header, rows)


def _latency(groups: Mapping[str, Summary]) -> Table:
    ranks = ("p50", "p90", "p99")
    header = [f"{name}\n{rank.upper()}" for name in ("TTFT", "TPOT", "gap") for rank in ranks]
    rows = []
    for name, summary in groups.items():
        latencies = [getattr(summary, figure) for figure in LATENCIES]
        values = [getattr(latency, rank, None) for latency in latencies for rank in ranks]
        rows.append(
            [name, *map(number, values), number(summary.gap_ms.max if summary.gap_ms else None)]
        )
    return Table("Latency, in ms", ["", *header, "gap\nmax"], rows)


def _differences(title: str, names: tuple[str, str, str], found: Sequence[Difference]) -> Table:
    rows = [
        (
            d.figure,
            number(d.a),
            number(d.b),
            f"{d.b / d.a - 1:+.1%}" if d.a else "-",
            f"±{d.margin / d.a:.1%}" if d.a else "-",
            d.verdict,
        )
        for d in found
    ]
    return Table(title, ("", names[0], names[1], "change", names[2], "verdict"), rows)
