"""The command that measures a server under load."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

Mix = Annotated[
    str | None,
    Option(
        help="A weighted mix of short, long_input, long_output, long_conversation, "
        "structured_or_parallel, shared_prefix, and mean prompt and output tokens such as "
        "2000/300. Default: short:3,long_input:1."
    ),
]
Trace = Annotated[
    Path | None,
    Option(help="A recorded, Mooncake, Alibaba, Azure, BurstGPT, Vidur or ShareGPT trace."),
]
TraceTimeUnit = Annotated[
    Literal["s", "ms", "us"] | None, Option(help="Of the trace's times. Default: its format's.")
]
TraceBlockSize = Annotated[
    int | None, Option(help="Tokens for each of its hash_ids. Default: the size that they fit.")
]
Rate = Annotated[
    float | None, Option(help="Mean requests a second. Default: 1, or the trace's own.")
]
Bursty = Annotated[bool, Option("--bursty", help="Arrive in clumps, not as Poisson.")]
Seed = Annotated[int, Option(help="Decides arrivals and lengths.")]
LengthScale = Annotated[float, Option(help="Multiply prompt and output lengths.")]
Jitter = Annotated[float, Option(help="Spread a trace's clumps over so many seconds.")]
ClipTo = Annotated[int | None, Option(help="Cut longer requests to so many tokens.")]
Html = Annotated[Path | None, Option("--html", help="Save a report with plots.")]


def loadtest(
    urls: Annotated[
        list[str] | None,
        Argument(
            metavar="URL [URL_B]",
            help="grpc://host:port or an OpenAI-compatible base URL. Two are compared.",
        ),
    ] = None,
    workload: Mix = None,
    trace: Trace = None,
    trace_time_unit: TraceTimeUnit = None,
    trace_block_size: TraceBlockSize = None,
    rate: Rate = None,
    bursty: Bursty = False,
    concurrency: Annotated[int | None, Option(help="Keep this many open, with no rate.")] = None,
    duration: Annotated[
        float | None, Option(help="Seconds of sending. Default: 60, a soak 1,800, a whole trace.")
    ] = None,
    warmup: Annotated[
        float | None, Option(help="The first seconds, left out. Default: a tenth of the run.")
    ] = None,
    seed: Seed = 0,
    tenants: Annotated[int, Option(help="Spread the requests over this many.")] = 1,
    length_scale: LengthScale = 1.0,
    jitter: Jitter = 0.0,
    clip_to: ClipTo = None,
    ttft_slo_ms: Annotated[
        float | None, Option("--ttft-slo-ms", "--slo-ttft-ms", help="Limit on time to first token.")
    ] = None,
    tpot_slo_ms: Annotated[
        float | None,
        Option("--tpot-slo-ms", "--slo-tpot-ms", help="Limit on time per later token."),
    ] = None,
    sweep: Annotated[
        bool, Option("--sweep", help="Find the highest rate at which 90% meet the SLOs.")
    ] = False,
    soak: Annotated[bool, Option("--soak", help="Run long, and flag upward trends.")] = False,
    rounds: Annotated[int | None, Option(help="Runs on each of two URLs. Default: 5.")] = None,
    interval: Annotated[float | None, Option(help="A soak's, in seconds. Default: 60.")] = None,
    baseline: Annotated[Path | None, Option(help="Fail if worse than these results.")] = None,
    tolerance: Annotated[
        float | None, Option(help="How much worse than the baseline may be. Default: 0.1.")
    ] = None,
    json_path: Annotated[Path | None, Option("--json", help="Save the results.")] = None,
    html_path: Html = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Describe the load; send nothing.")] = False,
    model: Annotated[str | None, Option(help="Default: the first in /v1/models.")] = None,
    api_keys: Annotated[
        list[str] | None,
        Option(
            "--api-key",
            envvar="LOADTEST_API_KEY",
            help="Repeat it for a key per tenant. Default: SPLITSERVE_API_KEY, for splitserve.",
        ),
    ] = None,
    status_url: Annotated[
        str | None, Option(help="A gRPC router's HTTP URL, for its configuration and memory.")
    ] = None,
    timeout: Annotated[float, Option(help="Seconds that one request may take.")] = 600.0,
) -> None:
    """Measure a server's latency, throughput and goodput under load."""
    flags: dict[str, Any] = locals() | {"urls": urls or [], "api_keys": api_keys or []}

    from splitserve.loadtest.command import run_command
    from splitserve.loadtest.options import LoadTestOptions

    raise Exit(run_command(LoadTestOptions(**flags)))
