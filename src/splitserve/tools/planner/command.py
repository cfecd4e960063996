"""`splitserve plan`, from its options to its exit status."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.core.output_files import write_output
from splitserve.loadtest.load.workload import Workload, read_workload
from splitserve.loadtest.report.display import Table, show
from splitserve.loadtest.report.page import Chart, page
from splitserve.loadtest.report.tables import describe_requests, describe_slos
from splitserve.loadtest.summary import Slo
from splitserve.models.description import Described
from splitserve.models.spec import ModelSpec
from splitserve.tools.planner.attention_work import attention_work
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.goodput import Setup, Simulator
from splitserve.tools.planner.hardware import Costs, Hardware, any_layout
from splitserve.tools.planner.helm_values import helm_values
from splitserve.tools.planner.inputs import budget_gpus, check_options, read_costs
from splitserve.tools.planner.ledger import ledger
from splitserve.tools.planner.options import PlanOptions
from splitserve.tools.planner.report import ranking_tables, ratio_chart, trial_table, verdict
from splitserve.tools.planner.requests import Sample, first_outlines
from splitserve.tools.planner.roofline import at_lengths
from splitserve.tools.planner.search import Planner

_REQUESTS = 2_000  # of a described workload, for one setup


def run_command(options: PlanOptions) -> int:
    """The status is 1 if no setup meets the SLOs, or none reaches the target rate."""
    check_options(options)
    workload = read_workload(options, bool(options.rate or options.searches or options.ledger))
    if workload.trace and workload.trace[-1].time_s == 0 and not options.jitter:
        raise SplitserveError("the trace's requests all have one time: spread them by --jitter")
    config, spec, costs = read_costs(options)
    gpus = budget_gpus(options, config)
    cluster = Setting(config, costs, config.block_size)
    pools = map(cluster.longest_tokens, cluster.roles)
    max_model_len = min(spec.context_tokens(config.max_model_len), *pools)
    if (config.max_model_len or 0) > max_model_len:
        raise SplitserveError(
            f"max_model_len is {config.max_model_len:,}; the pool holds {max_model_len:,} tokens"
        )
    setting, lengths = ledger(spec, cluster, max_model_len, options.length or ())
    show([*setting, *lengths])
    if options.ledger:
        return 0

    workload.check_fits(max_model_len, "for that model and pool")
    slos = describe_slos(Slo(config.ttft_slo_ms, config.tpot_slo_ms)) or "none"
    load_table = Table("Load", (), [("requests", describe_requests(workload.load)), ("SLOs", slos)])
    setting.append(load_table)
    hardware = cluster.of(cluster.generator)
    if hardware.is_estimate and _uneven_costs(spec):
        requests = Sample.of(first_outlines(workload, _REQUESTS), config.block_size).requests
        turns = [(t.prompt_tokens, t.output_tokens) for request in requests for t in request.turns]
        costs = {ranks: at_lengths(own, spec, turns) for ranks, own in costs.items()}
    unit = "worker" if max(costs) == 1 else "GPU" if hardware.device == "cuda" else "rank"
    findings = _cautions(config, spec, hardware)
    status = 0
    plots: dict[str, list[Chart]] = {}
    files = {}
    if options.searches:
        planner = Planner(
            config=config,
            hardware=costs,
            workload=workload,
            requests=options.requests,
            every_split=options.every_split,
            on_progress=_progress(),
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
    try:  # the files come first, so that a closed pipe does not lose them
        for path, text in files.items():
            write_output(path, text.encode())
    finally:
        show([load_table, *tables], findings)
    return status


def _one_setup(
    options: PlanOptions, config: Config, costs: Costs, workload: Workload, unit: str
) -> Table:
    count = options.requests or len(workload.trace) or _REQUESTS
    outlines = first_outlines(workload, count)
    setup = Setup.of(config)
    own_rate = count / (outlines[-1].send_s or 1) if workload.has_own_times else 1
    sample = Sample.of(outlines, config.block_size, any_layout(costs))
    simulator = Simulator(config, costs, sample)
    trial = simulator.run(setup, count, options.rate or own_rate, _progress())
    return trial_table(setup, trial, options.price, unit)


def _cautions(config: Config, spec: Described, hardware: Hardware) -> list[str]:
    left_out = {
        "speculation": config.spec_model or config.spec_method not in (None, "none"),
        "the host and disk tiers": config.kv_offloading_size or config.kv_disk_path,
        "pools": config.pools,
        "tenants": config.tenants,
    }
    found = [f"The simulation leaves out {what}." for what, is_set in left_out.items() if is_set]
    if "gpu_memory_utilization" in config.model_fields_set and not hardware.is_estimate:
        found.append(
            "The pool is the profile's, whatever gpu_memory_utilization is: see --kv-blocks."
        )
    if not hardware.is_estimate and (uneven := _uneven_costs(spec)):
        found.append(
            f"Attention is priced as at the probes' lengths, though {uneven}: "
            "longer requests are quicker than simulated."
        )
    if hardware.is_estimate and not isinstance(spec, ModelSpec):
        found.append(
            "The estimate is of tuned kernels. This model takes the general path, which is slower."
        )
    if hardware.is_estimate:
        found.append(
            "All of this rests on ESTIMATED costs: run `splitserve profile` on such a worker, "
            "and plan again with --profile."
        )
    return found


def _uneven_costs(spec: Described) -> str:
    """Why a step's cost does not grow in step with its context, if it does not."""
    if most_tokens := max(work.most_tokens for work in attention_work(spec, 2, 1)):
        return f"it stops growing at a window or a top-k of {most_tokens:,} tokens"
    return "a recurrent state does not grow" if spec.cache_layout(16, 2).state_blocks else ""


def _progress() -> Callable[[str], None]:
    began_s = time.monotonic()

    def report(news: str) -> None:
        print(f"[{time.monotonic() - began_s:4.0f} s] {news}", file=sys.stderr, flush=True)

    return report
