"""A ranking as tables, a plot and a verdict."""

from collections.abc import Sequence

from splitserve.config import Config
from splitserve.config.routing import PROCESS_QUEUE
from splitserve.loadtest.report.display import Table, number, share
from splitserve.loadtest.report.page import Chart, Series
from splitserve.tools.planner.goodput import Outcome, Setup, Trial
from splitserve.tools.planner.search import NOISE, Ranking


def ranking_tables(ranking: Ranking, price: float | None, unit: str) -> list[Table]:
    """`unit` is what a budget counts, here and below: a worker, a GPU or a rank."""
    few = ranking.screened_budget.gpus
    title = f"{few:,} {unit}s, simulated on {ranking.screened_requests:,} requests"
    tables = [_outcomes_table(title, ranking.screened, price, unit)]
    if ranking.final_requests > ranking.screened_requests or ranking.finalists[0].setup.gpus > few:
        title = f"The best of each kind, on {ranking.final_requests:,} requests"
        tables.append(_outcomes_table(title, ranking.finalists, price, unit))
    return tables


def trial_table(setup: Setup, trial: Trial, price: float | None, unit: str) -> Table:
    outcome = Outcome(setup, trial.rate_per_s * trial.summary.attainment, trial)
    title = f"Simulated at {number(trial.rate_per_s)} requests a second"
    return _outcomes_table(title, [outcome], price, unit)


def ratio_chart(ranking: Ranking, unit: str) -> Chart:
    budget = ranking.screened_budget
    splits, tuned = list[tuple[float, float]](), list[tuple[float, float]]()
    for setup, goodput_per_s, _ in ranking.screened:
        if setup.prefill:
            points = splits if setup in budget.splits else tuned
            points.append((setup.prefill * setup.sizes[0], goodput_per_s))
    colocated = max(o.goodput_per_s for o in ranking.screened if o.setup.colocated)
    series = [
        Series("split", sorted(splits)),
        Series("colocated, at its best", [(0, colocated), (budget.gpus, colocated)]),
        Series("split, other settings", tuned, joined=False),
    ]
    x_label = f"prefill {unit}s, of {budget.gpus:,}"
    return Chart("Simulated goodput by ratio", x_label, "requests/s", series)


def verdict(
    ranking: Ranking, config: Config, target_rate: float | None, unit: str = "worker"
) -> list[str]:
    if not (best := ranking.best):
        return [f"No split meets the SLOs, nor do colocated workers. {_why_not(ranking, config)}"]
    found = [f"Best: {best.setup}, at {number(best.goodput_per_s)} requests a second."]
    if idle := ranking.budget.gpus - best.setup.gpus:
        found.append(f"It leaves {idle:,} of the {ranking.budget.gpus:,} {unit}s unused.")
    if target_rate and best.goodput_per_s < target_rate:
        found.append(f"That falls short of {number(target_rate)}, and no more can be simulated.")
    elif target_rate:
        found.append(
            f"No fewer serve 90% of {number(target_rate)} in time; add some for peaks and faults."
        )
    split, colocated = ranking.best_of(colocated=False), ranking.best_of(colocated=True)
    if not split:
        if ranking.budget.splits:
            found.append("No split meets the SLOs.")
    elif not colocated:
        found.append("Disaggregation pays: colocated workers do not meet the SLOs.")
    else:
        ratio = split.goodput_per_s / colocated.goodput_per_s
        pays = "pays" if ratio > NOISE else "does not pay"
        against = f"{split.setup} has {ratio:.2f} times the goodput of {colocated.setup}"
        found.append(f"Disaggregation {pays}: {against}.")
    settings = best.setup.settings.items()
    flags = " ".join(f"--{name.replace('_', '-')} {n}" for name, n in settings)
    found.append(f"Its settings: {flags}")
    if (few := ranking.screened_budget.gpus) < ranking.budget.gpus:
        found.append(f"Ratios were screened on {few} {unit}s; --every-split simulates them all.")
    elif pruned := ranking.budget.places - len({o.setup.prefill for o in ranking.screened}):
        found.append(f"{pruned:,} splits were pruned; --every-split simulates them too.")
    if vain := ranking.tried_in_vain:
        found.append(f"{vain} other chunk sizes and batch limits were no better.")
    if ranking.final_requests < ranking.needed_requests:
        needed = f"{ranking.needed_requests:,} requests"
        found.append(
            f"The goodputs are too high, since queues take {needed} to fill: see --requests."
        )
    most_queued = config.max_queued_requests or PROCESS_QUEUE
    if best.goodput_per_s * (config.ttft_slo_ms or 0) > 1e3 * most_queued:
        advice = "raise max_queued_requests" + (
            "" if config.max_queued_requests else ", or add routers"
        )
        found.append(f"At that rate a router's queue may fill: {advice}.")
    return found


def _why_not(ranking: Ranking, config: Config) -> str:
    summary = ranking.finalists[0].trial.summary
    slos = (
        ("TTFT", summary.ttft_ms, config.ttft_slo_ms),
        ("TPOT", summary.tpot_ms, config.tpot_slo_ms),
    )
    seen = (
        f"P90 {name} is {number(ms.p90)} ms, against {number(slo)}" for name, ms, slo in slos if ms
    )
    return f"Even when idle, {', and '.join(seen)}: loosen them, or choose faster workers."


def _outcomes_table(
    title: str, outcomes: Sequence[Outcome], price: float | None, unit: str
) -> Table:
    spent = "cost" if price else f"{unit}-hours"
    header = ["", "chunk", "batch\nlimit", "goodput,\nrequests/s"]
    header += [f"{spent} per\nM {kind}" for kind in ("tokens", "output tokens")]
    header += ["in SLO", "refused", "hit\nrate"]
    header += [f"{name}\n{rank}" for name in ("TTFT", "TPOT") for rank in ("P50", "P90")]
    latencies = [(figure, rank) for figure in ("ttft_ms", "tpot_ms") for rank in ("p50", "p90")]
    rows = []
    for setup, goodput_per_s, trial in outcomes:
        summary = trial.summary
        cost = 1e6 * setup.gpus * (price or 1) / 3600 / goodput_per_s if goodput_per_s else None
        tokens = trial.prompt_tokens + trial.output_tokens, trial.output_tokens
        shares = summary.attainment, summary.errors / summary.requests, summary.hit_rate
        row = [str(setup), *(f"{limit:,}" if limit else "default" for limit in setup.limits)]
        row += [number(goodput_per_s), *(number(cost / n if cost and n else None) for n in tokens)]
        row += map(share, shares)
        row += [number(summary.latency_ms(*latency)) for latency in latencies]
        rows.append(row)
    return Table(title, header, rows)
