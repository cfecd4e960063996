"""`splitserve loadtest`, from its options to its exit status."""

import asyncio
import contextlib
import gc
import os
import signal

import orjson
import uvloop

from splitserve.core.errors import SplitserveError
from splitserve.core.output_files import check_outputs, write_output
from splitserve.loadtest.baseline import read_baseline
from splitserve.loadtest.driver import Watch
from splitserve.loadtest.experiment import Experiment
from splitserve.loadtest.options import LoadTestOptions
from splitserve.loadtest.report.findings import findings
from splitserve.loadtest.report.page import render_page
from splitserve.loadtest.report.progress import RunProgress
from splitserve.loadtest.report.setting import plan_table, setting_tables
from splitserve.loadtest.report.tables import result_tables
from splitserve.loadtest.report.terminal import show
from splitserve.loadtest.results import Results
from splitserve.loadtest.targets.connect import is_local, is_splitserve, open_target

_DEFAULT_TOLERANCE = 0.1
_INTERRUPTED = 130


def run_command(options: LoadTestOptions) -> int:
    experiment = options.experiment()
    workload, load = experiment.workload, experiment.workload.load
    check_outputs(
        {"--trace": options.trace, "--baseline": options.baseline},
        {"--json": options.json_path, "--html": options.html_path},
    )
    baseline = None
    if options.baseline:
        tolerance = _DEFAULT_TOLERANCE if options.tolerance is None else options.tolerance
        baseline = read_baseline(options.baseline, experiment.mode, load, experiment.slo, tolerance)
    if options.dry_run:
        show([plan_table(workload)])
        return 0
    if not load.concurrency and all(o.send_s < load.warmup_s for o in workload.outlines()):
        raise SplitserveError("no request falls after the warm-up; raise --rate or --duration")

    results = uvloop.run(_measure(options, experiment))
    if baseline and not results.interrupted:
        results.against_baseline = baseline.compare(results)
    try:  # first the files, which a closed pipe must not cost
        if options.json_path:
            write_output(options.json_path, orjson.dumps(results, option=orjson.OPT_INDENT_2))
        if options.html_path:
            write_output(options.html_path, render_page(results).encode())
    finally:
        show([*setting_tables(results), *result_tables(results)], findings(results))
    if results.interrupted:
        return _INTERRUPTED
    served = {run.server for run in results.runs if run.summary.requests > run.summary.errors}
    regressed = any(difference.verdict == "worse" for difference in results.against_baseline)
    return int(regressed or len(served) < len(results.servers))


async def _measure(options: LoadTestOptions, experiment: Experiment) -> Results:
    async with contextlib.AsyncExitStack() as stack:
        targets = [
            await stack.enter_async_context(
                open_target(
                    url,
                    model=options.model,
                    api_keys=options.api_keys or await _cluster_keys(url, len(options.urls) == 1),
                    status_url=options.status_url,
                    admin_token=os.environ.get("SPLITSERVE_ADMIN_TOKEN", ""),
                )
            )
            for url in options.urls
        ]
        progress = stack.enter_context(RunProgress(experiment.workload.load.duration_s))
        watch = Watch(on_start=progress.start, on_record=progress.count)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, watch.stop.set)
        gc.freeze()  # or each full collection walks all that was imported, delaying sends
        return await experiment.carry_out(targets, watch, progress.interval)


async def _cluster_keys(url: str, is_only_url: bool) -> list[str]:
    """The variable is exported for a cluster. A peer that is measured beside it must not get it."""
    key = os.environ.get("SPLITSERVE_API_KEY")
    if key and ((is_only_url and is_local(url)) or await is_splitserve(url)):
        return [key]
    return []
