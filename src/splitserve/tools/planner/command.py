"""`splitserve plan`, from its options to its exit status."""

import sys
import time
from datetime import UTC, datetime

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.core.output_files import write_output
from splitserve.loadtest.load.workload import Workload
from splitserve.loadtest.report.chart import Chart
from splitserve.loadtest.report.page import page
from splitserve.loadtest.report.setting import describe_requests
from splitserve.loadtest.report.tables import Table, number
from splitserve.loadtest.report.terminal import show
from splitserve.models.spec import ModelSpec
from splitserve.tools.planner.fleet import Setting
from splitserve.tools.planner.goodput import Setup, Simulator
from splitserve.tools.planner.hardware import Costs, Hardware
from splitserve.tools.planner.helm_values import helm_values
from splitserve.tools.planner.ledger import ledger
from splitserve.tools.planner.options import PlanOptions
from splitserve.tools.planner.report import ranking_tables, ratio_chart, trial_table, verdict
from splitserve.tools.planner.sample import Sample, first_outlines
from splitserve.tools.planner.search import Planner
from splitserve.tools.planner.windows import within_windows

_REQUESTS = 2_000  # of a described workload, for one setup


def run_command(options: PlanOptions) -> int:
    """1 if no setup meets the SLOs, or none the target rate."""
    options.check()
    workload = options.read_workload()
    config, spec, costs = options.read_costs()
    gpus, cluster = options.budget_gpus(config), Setting(config, costs, config.block_size)
    pools = map(cluster.pool_tokens, cluster.roles)
    max_model_len = min(spec.context_tokens(config.max_model_len), *pools)
    if (config.max_model_len or 0) > max_model_len:
        raise SplitserveError(
            f"max_model_len is {config.max_model_len:,}; the pool holds {max_model_len:,} tokens"
        )
    setting, lengths = ledger(spec, cluster, max_model_len, options.length)
    show([*setting, *lengths])
    if options.ledger:
        return 0

    workload.check_fits(max_model_len, "for that model and pool")
    setting.append(_load_table(workload, config))
    if spec.sliding_window:
        requests = Sample.of(first_outlines(workload, _REQUESTS), config.block_size).requests
        turns = [(t.prompt_tokens, t.output_tokens) for request in requests for t in request.turns]
        costs = {ranks: within_windows(own, spec, turns) for ranks, own in costs.items()}
    hardware = cluster.of(cluster.generator)
    unit = "worker" if max(costs) == 1 else "GPU" if hardware.device == "cuda" else "rank"
    findings, status, plots = _cautions(config, spec, hardware), 0, dict[str, list[Chart]]()
    files = {}
    if options.searches:
        planner = Planner(
            config=config,
            hardware=costs,
            workload=workload,
            requests=options.requests,
            every_split=options.every_split,
            on_progress=_Progress(),
            unit=unit,
        )
        rate = options.target_rate
        ranking = planner.rank_for_rate(rate) if rate else planner.rank(gpus)
        tables = ranking_tables(ranking, options.price, unit)
        plots = {"Goodput": [ratio_chart(ranking, unit)]}
        findings = verdict(ranking, config, rate, unit) + findings
        status = int(not ranking.best or ranking.best.goodput_per_s < (rate or 0))
        if options.values and ranking.best:
            remark = f"Simulated for {hardware.name}. {findings[0]}"
            files[options.values] = helm_values(config, ranking.best.setup, remark)
    else:
        tables = [_one_setup(options, config, costs, workload, unit)]
    if options.html_path:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        files[options.html_path] = page("Plan", now, findings, setting, [*tables, *lengths], plots)
    try:  # first the files, which a closed pipe must not cost
        for path, text in files.items():
            write_output(path, text.encode())
    finally:
        show([setting[-1], *tables], findings)
    return status


def _one_setup(
    options: PlanOptions, config: Config, costs: Costs, workload: Workload, unit: str
) -> Table:
    count = options.requests or len(workload.trace) or _REQUESTS
    sample = Sample.of(outlines := first_outlines(workload, count), config.block_size)
    setup = Setup.of(config)
    is_timed = workload.trace and not workload.load.trace_is_untimed
    own_rate = count / (outlines[-1].send_s or 1) if is_timed else 1
    simulator = Simulator(config, costs, sample)
    trial = simulator.run(setup, count, options.rate or own_rate, _Progress())
    return trial_table(setup, trial, options.price, unit)


def _load_table(workload: Workload, config: Config) -> Table:
    slos = {"TTFT": config.ttft_slo_ms, "TPOT": config.tpot_slo_ms}
    limits = ", ".join(f"{name} {number(ms)} ms" for name, ms in slos.items() if ms)
    return Table(
        "Load", (), [("requests", describe_requests(workload.load)), ("SLOs", limits or "none")]
    )


def _cautions(config: Config, spec: ModelSpec, hardware: Hardware) -> list[str]:
    left_out = {
        "speculation": config.spec_model or config.spec_method == "ngram",
        "the host and disk tiers": config.kv_offloading_size or config.kv_disk_path,
        "pools": config.pools,
        "tenants": config.tenants,
    }
    found = [f"The simulation leaves out {what}." for what, is_set in left_out.items() if is_set]
    if "gpu_memory_utilization" in config.model_fields_set and not hardware.is_estimate:
        found.append(
            "The pool is the profile's, whatever gpu_memory_utilization is: see --kv-blocks."
        )
    if spec.sliding_window and not hardware.is_estimate:
        found.append(
            f"Attention is priced as at the probes' lengths, though it stops growing at the "
            f"window of {spec.sliding_window:,} tokens: longer requests are quicker than simulated."
        )
    if hardware.is_estimate:
        found.append(
            "All of this rests on ESTIMATED costs: run `splitserve profile` on such a worker, "
            "and plan again with --profile."
        )
    return found


class _Progress:
    def __init__(self) -> None:
        self._began_s = time.monotonic()

    def __call__(self, news: str) -> None:
        print(f"[{time.monotonic() - self._began_s:4.0f} s] {news}", file=sys.stderr, flush=True)
