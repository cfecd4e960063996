"""The flags of `splitserve loadtest`. The CLI imports this at start, so it stays light."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from splitserve.core.errors import SplitserveError

_ANY = (1e-3, 1e9)
RANGES = {
    "rate": (1e-3, 1e5),
    "concurrency": (1, 1e5),
    "duration": _ANY,
    "warmup": (0, 1e9),
    "tenants": (1, 1e5),
    "length_scale": (1e-3, 1e3),
    "jitter": (0, 1e9),
    "clip_to": (2, 1e9),
    "trace_block_size": (1, 1e6),
    "seed": (0, 1e9),
    "ttft_slo_ms": _ANY,
    "tpot_slo_ms": _ANY,
    "rounds": (3, 1e3),
    "interval": (0.01, 1e9),
    "tolerance": (0, 1),
    "timeout": _ANY,
}

# `splitserve plan` takes these too.
Mix = Annotated[
    str | None,
    Option(
        help="A weighted mix of short, long_input, long_output, long_conversation, "
        "structured_or_parallel, shared_prefix, agent, and mean prompt and output tokens such "
        "as 2000/300. Default: short:3,long_input:1."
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


@dataclass(kw_only=True)
class LoadTestOptions:
    """Times are in seconds, unless a name says otherwise."""

    urls: Annotated[
        list[str] | None,
        Argument(
            metavar="URL [URL_B]",
            help="grpc://host:port or an OpenAI-compatible base URL. Two are compared.",
        ),
    ] = None
    workload: Mix = None
    trace: Trace = None
    trace_time_unit: TraceTimeUnit = None
    trace_block_size: TraceBlockSize = None
    rate: Rate = None
    bursty: Bursty = False
    concurrency: Annotated[int | None, Option(help="Keep this many open, with no rate.")] = None
    duration: Annotated[
        float | None, Option(help="Seconds of sending. Default: 60, a soak 1,800, a whole trace.")
    ] = None
    warmup: Annotated[
        float | None, Option(help="The first seconds, left out. Default: a tenth of the run.")
    ] = None
    seed: Seed = 0
    tenants: Annotated[int, Option(help="Spread the requests over this many.")] = 1
    length_scale: LengthScale = 1.0
    jitter: Jitter = 0.0
    clip_to: ClipTo = None
    ttft_slo_ms: Annotated[
        float | None, Option("--ttft-slo-ms", "--slo-ttft-ms", help="Limit on time to first token.")
    ] = None
    tpot_slo_ms: Annotated[
        float | None,
        Option("--tpot-slo-ms", "--slo-tpot-ms", help="Limit on time per later token."),
    ] = None
    sweep: Annotated[
        bool, Option("--sweep", help="Find the highest rate at which 90% meet the SLOs.")
    ] = False
    soak: Annotated[bool, Option("--soak", help="Run long, and flag upward trends.")] = False
    rounds: Annotated[int | None, Option(help="Runs on each of two URLs. Default: 5.")] = None
    interval: Annotated[float | None, Option(help="A soak's, in seconds. Default: 60.")] = None
    baseline: Annotated[Path | None, Option(help="Fail if worse than these results.")] = None
    tolerance: Annotated[
        float | None, Option(help="How much worse than the baseline may be. Default: 0.1.")
    ] = None
    json_path: Annotated[Path | None, Option("--json", help="Save the results.")] = None
    html_path: Html = None
    dry_run: Annotated[bool, Option("--dry-run", help="Describe the load; send nothing.")] = False
    model: Annotated[str | None, Option(help="Default: the first in /v1/models.")] = None
    api_keys: Annotated[
        list[str] | None,
        Option(
            "--api-key",
            envvar="LOADTEST_API_KEY",
            help="Repeat it for a key per tenant. Default: SPLITSERVE_API_KEY, for splitserve.",
        ),
    ] = None
    status_url: Annotated[
        str | None, Option(help="A gRPC router's HTTP URL, for its configuration and memory.")
    ] = None
    timeout: Annotated[float, Option(help="Seconds that one request may take.")] = 600.0

    def check(self) -> None:
        check_ranges(self, RANGES)
        urls = self.urls or []
        two = len(urls) == 2
        no_slo = self.ttft_slo_ms is None and self.tpot_slo_ms is None
        paced = self.rate or self.bursty or self.jitter or self.sweep
        has_grpc = any(url.lower().startswith(("grpc:", "grpcs:")) for url in urls)
        problems = {
            "give the server's URL, as in http://127.0.0.1:8000": not (urls or self.dry_run),
            "give one URL, or two to compare": len(urls) > 2,
            "choose one of --sweep, --soak and a second URL": self.sweep + self.soak + two > 1,
            "choose one of --workload and --trace": self.workload and self.trace,
            "--concurrency has no schedule, so it takes no --rate, --bursty, --jitter or --sweep": (
                self.concurrency and paced
            ),
            "--sweep needs --ttft-slo-ms, --tpot-slo-ms or both": self.sweep and no_slo,
            "--rounds needs a second URL": self.rounds and not two,
            "--interval needs --soak": self.interval and not self.soak,
            "--tolerance needs --baseline": self.tolerance is not None and not self.baseline,
            "--baseline takes one URL": self.baseline and two,
            "--status-url needs a grpc:// URL": self.status_url and not has_grpc,
        }
        refuse_first(problems)


def check_ranges(options: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    for name, (low, high) in ranges.items():
        value = getattr(options, name, None)
        if value is not None and not low <= value <= high:
            flag = "--" + name.replace("_", "-")
            raise SplitserveError(f"{flag} is {value}; it must be from {low:g} to {high:,.0f}")


def refuse_first(problems: Mapping[str, object]) -> None:
    """Raises the first message whose condition is true."""
    for message, found in problems.items():
        if found:
            raise SplitserveError(message)
