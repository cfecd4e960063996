"""The commands that measure a worker's costs, and plan a cluster from them."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from splitserve.cli.admin import AdminToken, Url, ask_router, router_url
from splitserve.cli.flags import with_config
from splitserve.cli.loadtest import flags_of
from splitserve.config import Config, load_config
from splitserve.tools.planner.options import PlanOptions

_SETTINGS = (
    *("model", "revision", "model_impl", "dtype", "ttft_slo_ms", "tpot_slo_ms"),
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
@flags_of(PlanOptions)
def plan(config: Config, **flags: Any) -> None:
    """Find the best prefill:decode ratio by simulation, or simulate one setup."""
    from splitserve.tools.planner.command import run_command

    raise Exit(run_command(PlanOptions(config, **flags)))
