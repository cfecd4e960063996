"""A load test as tables: the load, the server and the machine, and then the measured figures."""

from collections import Counter
from collections.abc import Mapping, Sequence

from splitserve.loadtest.differences import Difference
from splitserve.loadtest.load.outline import Outline
from splitserve.loadtest.load.workload import PREVIEW_REQUESTS, Load, Workload
from splitserve.loadtest.report.display import Table, number, share
from splitserve.loadtest.results import Results
from splitserve.loadtest.summary import LATENCIES, RANKS, Slo, Summary, percentiles
from splitserve.loadtest.targets.target import ServerInfo

Rows = list[tuple[str, str]]
_UNKNOWN = "not told"
_MAX_TENANT_ROWS = 20


def setting_tables(results: Results) -> list[Table]:
    machine = results.machine
    load = _load_rows(results.load, results.mode == "sweep")
    load.append(
        ("SLOs", describe_slos(results.slo) or "none, so every request that succeeds is good")
    )
    names = ["Server"] if len(results.servers) == 1 else ["Server A", "Server B"]
    hardware = [
        ("hardware", f"{machine.cpu}, {machine.cores} cores, {machine.memory_bytes / 1e9:.1f} GB"),
        ("software", f"{machine.system}, Python {machine.python}, splitserve {machine.splitserve}"),
    ]
    return [
        Table("Load", (), load),
        *(Table(n, (), _server_rows(s)) for n, s in zip(names, results.servers, strict=True)),
        Table("The machine that generated the load", (), hardware),
    ]


def plan_table(workload: Workload) -> Table:
    """What --dry-run prints."""
    load = workload.load
    outlines = workload.preview()
    partial = len(outlines) == PREVIEW_REQUESTS or (load.concurrency and load.mix)
    count = f"{'described by the first ' if partial else ''}{len(outlines):,}"
    if turns := sum(len(outline.next_turns) for outline in outlines):
        count += f", and {turns:,} later turns"
    rows = [*_load_rows(load, swept=False), ("planned", count)]
    if outlines:
        if not (load.concurrency or partial):
            rows.append(("last sent at", f"{outlines[-1].send_s:,.3f} s"))
        rows += [
            ("prompt tokens", _spread([outline.prompt_tokens for outline in outlines])),
            ("output tokens", _spread([o.output_tokens * o.choices for o in outlines])),
            ("longest context", f"{max(outline.context_tokens for outline in outlines):,} tokens"),
            ("shared prefixes", f"{share(_shared(outlines))} of prompt tokens"),
            ("clipped", f"{sum(outline.clipped for outline in outlines):,} requests"),
        ]
    return Table("Planned load", (), rows)


def _load_rows(load: Load, swept: bool) -> Rows:
    arrivals = "bursty" if load.bursty else "Poisson"
    if load.trace_digest and not load.trace_is_untimed:
        arrivals = "the trace's"
    if load.concurrency:
        arrivals = f"{load.concurrency:,} at a time"
    elif load.rate_per_s:
        arrivals += f", {'swept from' if swept else 'at'} {load.rate_per_s:g}/s"
    if load.jitter_s:
        arrivals += f", with {load.jitter_s:g} s of jitter"
    return [
        ("requests", describe_requests(load)),
        ("arrivals", arrivals),
        ("duration", f"{load.duration_s:g} s, of which {load.warmup_s:g} s are warm-up"),
    ]


def describe_slos(slo: Slo) -> str:
    limits = {"TTFT": slo.ttft_ms, "TPOT": slo.tpot_ms}
    limits |= {f"TTFT of {label}": ms for label, ms in slo.ttft_ms_by_label.items()}
    return ", ".join(f"{name} {number(ms)} ms" for name, ms in limits.items() if ms)


def describe_requests(load: Load) -> str:
    kinds = ", ".join(f"{part:.0%} {kind}" for kind, part in (load.mix or {}).items())
    requests = kinds or f"trace {load.trace_digest}"
    if load.length_scale != 1:
        requests += f", lengths times {load.length_scale:g}"
    if load.clip_to_tokens:
        requests += f", clipped to {load.clip_to_tokens:,} tokens"
    if load.tenants > 1:
        requests += f", from {load.tenants:,} tenants"
    return f"{requests}; seed {load.seed}"


def _server_rows(server: ServerInfo) -> Rows:
    rows = [
        ("URL", server.url),
        ("model", server.model or _UNKNOWN),
        ("context", f"{server.max_model_len:,} tokens" if server.max_model_len else _UNKNOWN),
    ]
    if owner := server.model_card.get("owned_by"):
        rows.append(("served by", str(owner)))
    kinds = Counter(
        f"{w['role']} ({w['state']}, {w['blocks']['total']:,} blocks, {w['transport']})"
        for w in server.workers
    )
    return rows + [("workers", f"{count} {kind}") for kind, count in kinds.items()]


def _spread(tokens: Sequence[int]) -> str:
    ranks = percentiles(tokens)
    assert ranks
    return f"{sum(tokens):,} in all; P50 {ranks.p50:,.0f}, P99 {ranks.p99:,.0f}"


def _shared(outlines: Sequence[Outline]) -> float:
    """The hit rate that an unbounded cache with no block boundaries would have."""
    seen: dict[str, int] = {}
    shared_tokens = 0
    for outline in outlines:
        for piece in outline.pieces:
            shared_tokens += min(piece.tokens, seen.get(piece.name, 0))
            seen[piece.name] = max(piece.tokens, seen.get(piece.name, 0))
    return shared_tokens / sum(outline.prompt_tokens for outline in outlines)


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
    header = [f"{name}\n{rank.upper()}" for name in ("TTFT", "TPOT", "gap") for rank in RANKS]
    columns = [(figure, rank) for figure in LATENCIES for rank in RANKS] + [("gap_ms", "max")]
    rows = [
        [name, *(number(summary.latency_ms(*column)) for column in columns)]
        for name, summary in groups.items()
    ]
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
