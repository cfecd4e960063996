"""The commands that measure a worker's costs, and plan a cluster from them."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from splitserve.cli import loadtest
from splitserve.cli.admin import AdminToken, Url, ask_router, router_url
from splitserve.cli.flags import with_config
from splitserve.config import Config, load_config

_SETTINGS = (
    *("model", "revision", "dtype", "ttft_slo_ms", "tpot_slo_ms"),
    *("prefill", "decode", "colocated", "max_num_seqs", "max_num_batched_tokens"),
    *("handoff", "routing_policy", "block_size", "kv_blocks", "max_model_len"),
    *("gpu_memory_utilization", "quantization", "kv_cache_dtype", "tensor_parallel_size"),
    *("prefill_tensor_parallel_size", "decode_tensor_parallel_size"),
)


def profile(
    url: Url = "",
    output: Annotated[Path, Option(help="Where to save it.")] = Path("profile.json"),
    duration: Annotated[float, Option(min=5, max=3600, help="Seconds of probes.")] = 60,
    api_key: Annotated[
        str, Option(envvar="LOADTEST_API_KEY", help="For the probes. Default: SPLITSERVE_API_KEY.")
    ] = "",
    admin_token: AdminToken = "",
) -> None:
    """Measure what a live cluster's workers cost, for `plan`. It loads them fully."""
    from splitserve.tools.planner.profiler import write_profile

    def ask_steps(after_s: dict[str, float]) -> dict[str, Any]:
        return ask_router(url, admin_token, "POST", "/admin/steps", {"after_s": after_s}, None, 30)

    api_key = api_key or load_config({}).api_key or ""
    write_profile(router_url(url, None), api_key, ask_steps, duration, output)


@functools.partial(with_config, names=_SETTINGS)
def plan(
    config: Config,
    config_file: Path | None,
    profile: Annotated[
        list[Path] | None,
        Option(help="Costs that `splitserve profile` saved. Repeat it for each size of worker."),
    ] = None,
    hardware: Annotated[
        str | None,
        Option(
            help="Or estimate them: h100, h200, a100, l40s, and/or tflops=N, memory_gb_per_s=N, "
            "memory_gib=N, link_gb_per_s=N, reduce_gb_per_s=N."
        ),
    ] = None,
    workers: Annotated[int | None, Option(help="Rank the ways to use so many.")] = None,
    gpus: Annotated[int | None, Option(help="Or so many GPUs, one for each rank.")] = None,
    target_rate: Annotated[
        float | None, Option(help="Or find the fewest for so many requests a second.")
    ] = None,
    workload: loadtest.Mix = None,
    trace: loadtest.Trace = None,
    trace_time_unit: loadtest.TraceTimeUnit = None,
    trace_block_size: loadtest.TraceBlockSize = None,
    rate: loadtest.Rate = None,
    bursty: loadtest.Bursty = False,
    seed: loadtest.Seed = 0,
    length_scale: loadtest.LengthScale = 1.0,
    jitter: loadtest.Jitter = 0.0,
    clip_to: loadtest.ClipTo = None,
    requests: Annotated[
        int | None, Option(help="In each simulated run. Default: enough to fill the cluster.")
    ] = None,
    every_split: Annotated[bool, Option("--every-split", help="Do not prune the search.")] = False,
    price: Annotated[float | None, Option(help="Of one GPU, or rank, for an hour.")] = None,
    ledger: Annotated[bool, Option("--ledger", help="Print the memory ledger alone.")] = False,
    length: Annotated[
        list[int] | None, Option(help="Tokens in a row of the ledger. Repeat it for more rows.")
    ] = None,
    values: Annotated[Path | None, Option(help="Save the best setup as Helm values.")] = None,
    html_path: loadtest.Html = None,
) -> None:
    """Find the best prefill:decode ratio by simulation, or simulate one setup."""
    flags: dict[str, Any] = locals() | {"length": length or [], "profile": profile or []}

    from splitserve.tools.planner.command import run_command
    from splitserve.tools.planner.options import PlanOptions

    raise Exit(run_command(PlanOptions(**flags)))
