"""One frame of `splitserve top`."""

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from splitserve.tools.monitor.diagnosis import with_router_slos
from splitserve.tools.monitor.finding import Goals
from splitserve.tools.monitor.reading import Latency
from splitserve.tools.monitor.sides import bottleneck, describe_need, is_split
from splitserve.tools.monitor.window import Window, WorkerWindow, grown_total, hit_rate, ratio

_ROLES = ("prefill", "decode", "colocated", "")
_OTHER_LINES = 13  # of a frame, beside the roles and workers


def frame(window: Window, goals: Goals, height: int | None = None) -> Group:
    """Where `height` cannot hold every worker, it shows the unready and the most loaded."""
    goals, grown = with_router_slos(goals, window), window.grown
    has_prompts = grown.total("prefix_tokens_total")
    traffic = (
        f"{window.per_s(window.ttft.requests):,.1f} requests/s, "
        f"{window.per_s(grown.total('refusals_total')):,.1f} refused/s, "
        f"{window.per_s(window.output_tokens):,.0f} output tokens/s, "
        f"{window.now.total('active_requests'):,.0f} open"
    )
    hits = f"hit rate {f'{hit_rate(grown):.0%}' if has_prompts else '-'}"
    return Group(
        Text(f"{goals.url}, the last {window.seconds:.0f} s", "bold"),
        _verdict(window),
        Text(traffic),
        Text(f"{hits} ({hit_rate(window.now):.0%} since the router started)\n"),
        _latencies(window, goals),
        Text(),
        _workers(window, height),
    )


def _verdict(window: Window) -> Text:
    if not window.ready:
        return Text("No worker is ready", "bold red")
    if window.is_idle:
        return Text("No bottleneck\nthe cluster is idle", "green")
    if not (side := bottleneck(window)):
        return Text(f"No bottleneck\n{describe_need(window)}", "green")
    if not is_split(window):
        side = "the workers, which do both"
    return Text(f"Bottleneck: {side}\n{describe_need(window)}", "bold yellow")


def _table(first: str, *figures: str) -> Table:
    columns = (Column(name, justify="right", no_wrap=True) for name in figures)
    return Table(Column(first, no_wrap=True), *columns, box=None, pad_edge=False)


def _latencies(window: Window, goals: Goals) -> Table:
    def add(name: str, latency: Latency, slo_ms: float | None) -> None:
        figures = latency.mean_ms, latency.percentile_ms(0.5), latency.percentile_ms(0.9), slo_ms
        verdict = Text("missed", "bold red") if latency.misses(slo_ms) else Text("met", "green")
        cells = (f"{ms:,.1f}" if ms else "-" for ms in figures)
        table.add_row(name, *cells, verdict if slo_ms and latency.mean_ms else "")

    table = _table("ms", "mean", "p50", "p90", "SLO", "")
    add("TTFT", window.ttft, goals.ttft_slo_ms)
    add("TPOT", window.tpot, goals.tpot_slo_ms)
    return table


def _workers(window: Window, height: int | None) -> Table:
    table = _table("", "state", "running", "waiting", "pool", "cached", "busy", "tokens/s")
    roles = {role: [w for w in window.workers if w.role == role] for role in _ROLES}
    roles = {role: workers for role, workers in roles.items() if workers}
    for role, workers in roles.items():
        state = f"{sum(w.state == 'ready' for w in workers)}/{len(workers)} ready"
        table.add_row(role or "no role yet", state, *_figures(window, workers), style="bold")
        room = max((height - _OTHER_LINES) // len(roles) - 2, 0) if height else len(workers)
        if len(workers) > room:
            workers.sort(key=lambda w: (w.state == "ready", -w.waiting, -w.running))
        for worker in workers[:room]:
            table.add_row(Text(f"  {worker.id}"), worker.state, *_figures(window, [worker]))
        if len(workers) > room:
            table.add_row(f"  and {len(workers) - room:,} more")
    return table


def _figures(window: Window, workers: list[WorkerWindow]) -> list[str]:
    def now(name: str, /, **labels: str) -> float:
        return sum(worker.now.total(name, **labels) for worker in workers)

    busy = window.per_s(grown_total(workers, "step_seconds_total")) / len(workers)
    return [
        f"{now('running_requests'):,.0f}",
        f"{now('waiting_requests'):,.0f}",
        *(
            f"{ratio(now('kv_blocks', state=s), now('kv_blocks')):.0%}"
            for s in ("in_use", "cached")
        ),
        f"{min(busy, 1):.0%}",
        f"{window.per_s(grown_total(workers, 'step_tokens_total')):,.0f}",
    ]
