"""The flags of `splitserve plan`. The CLI imports this at start, so it stays light."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from splitserve.config import Config
from splitserve.loadtest import options as shared


@dataclass
class PlanOptions:
    config: Config
    config_file: Path | None
    profile: Annotated[
        list[Path] | None,
        Option(help="Costs that `splitserve profile` saved. Repeat it for each size of worker."),
    ] = None
    hardware: Annotated[
        str | None,
        Option(
            help="Or estimate them: h100, h200, a100, l40s, and/or tflops=N, memory_gb_per_s=N, "
            "memory_gib=N, link_gb_per_s=N, reduce_gb_per_s=N."
        ),
    ] = None
    workers: Annotated[int | None, Option(help="Rank the ways to use so many.")] = None
    gpus: Annotated[int | None, Option(help="Or so many GPUs, one for each rank.")] = None
    target_rate: Annotated[
        float | None, Option(help="Or find the fewest for so many requests a second.")
    ] = None
    workload: shared.Mix = None
    trace: shared.Trace = None
    trace_time_unit: shared.TraceTimeUnit = None
    trace_block_size: shared.TraceBlockSize = None
    rate: shared.Rate = None
    bursty: shared.Bursty = False
    seed: shared.Seed = 0
    length_scale: shared.LengthScale = 1.0
    jitter: shared.Jitter = 0.0
    clip_to: shared.ClipTo = None
    requests: Annotated[
        int | None, Option(help="In each simulated run. Default: enough to fill the cluster.")
    ] = None
    every_split: Annotated[bool, Option("--every-split", help="Do not prune the search.")] = False
    price: Annotated[float | None, Option(help="Of one GPU, or rank, for an hour.")] = None
    ledger: Annotated[bool, Option("--ledger", help="Print the memory ledger alone.")] = False
    length: Annotated[
        list[int] | None, Option(help="Tokens in a row of the ledger. Repeat it for more rows.")
    ] = None
    values: Annotated[Path | None, Option(help="Save the best setup as Helm values.")] = None
    html_path: shared.Html = None

    @property
    def searches(self) -> bool:
        return bool(self.workers or self.gpus or self.target_rate)
