"""Checks the flags of `splitserve plan`, and reads the model, the costs and the load they name."""

import math
from dataclasses import dataclass
from pathlib import Path

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.core.output_files import check_outputs
from splitserve.loadtest.load.synthetic import parse_mix
from splitserve.loadtest.load.trace_layouts import TimeUnit
from splitserve.loadtest.load.workload import Load, Workload, trace_digest
from splitserve.loadtest.options import DEFAULT_MIX, RANGES, check_ranges, trace_of
from splitserve.models.checkpoint import fetch_config
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.tools.planner.budget import worker_sizes
from splitserve.tools.planner.fleet import MAX_WORKERS
from splitserve.tools.planner.hardware import Hardware, read_profile
from splitserve.tools.planner.profiled import by_size, with_defaults
from splitserve.tools.planner.roofline import estimate

_RANGES = {
    "workers": (1, MAX_WORKERS),
    "gpus": (1, 2**20),
    "target_rate": RANGES["rate"],
    "requests": (10, 1e6),
    "price": (1e-6, 1e9),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanOptions:
    """By the flags' names."""

    config: Config
    config_file: Path | None
    profile: list[Path]
    hardware: str | None
    workers: int | None
    gpus: int | None
    target_rate: float | None
    workload: str | None
    trace: Path | None
    trace_time_unit: TimeUnit | None
    trace_block_size: int | None
    rate: float | None
    bursty: bool
    seed: int
    length_scale: float
    jitter: float
    clip_to: int | None
    requests: int | None
    every_split: bool
    price: float | None
    ledger: bool
    length: list[int]
    values: Path | None
    html_path: Path | None

    @property
    def searches(self) -> bool:
        return bool(self.workers or self.gpus or self.target_rate)

    def check(self) -> None:
        check_ranges(self, RANGES | _RANGES)
        config, searches = self.config, self.searches
        workers = config.prefill + config.decode + config.colocated
        problems = {
            "give one of --profile and --hardware": bool(self.profile) != (self.hardware is None),
            "choose one of --workers, --gpus and --target-rate": (
                sum(map(bool, (self.workers, self.gpus, self.target_rate))) > 1
            ),
            "choose one of --workload and --trace": self.workload and self.trace,
            "goodput needs --ttft-slo-ms and --tpot-slo-ms": (
                searches and not (self.ledger or (config.ttft_slo_ms and config.tpot_slo_ms))
            ),
            "a search finds the rate itself, so it takes no --rate": searches and self.rate,
            "--every-split and --values need --workers, --gpus or --target-rate": (
                (self.every_split or self.values) and not searches
            ),
            "--ledger writes no --values or --html": self.ledger
            and (self.values or self.html_path),
            "--length must be 1 or more": min(self.length, default=1) < 1,
            f"at most {MAX_WORKERS:,} workers can be simulated": workers > MAX_WORKERS,
            "pools are not simulated: give --decode or --colocated": (
                not (searches or config.decode or config.colocated)
            ),
        }
        for message, found in problems.items():
            if found:
                raise SplitserveError(message)
        inputs = {f"--profile {path}": path for path in self.profile}
        others = {"--trace": self.trace, "--config": self.config_file}
        check_outputs(inputs | others, {"--values": self.values, "--html": self.html_path})

    def read_costs(self) -> tuple[Config, ModelSpec, dict[int, Hardware]]:
        """The costs are by ranks, for each role that has workers. A search may use any."""
        config, profiles = self.config, {path: read_profile(path) for path in self.profile}
        advice = ""
        if profiles and "model" not in config.model_fields_set:
            advice = f"; that name is from {self.profile[0]}, so give --model"
        if profiles:
            config = with_defaults(config, profiles)
        if self.searches:
            colocated = int(config.tensor_parallel_size in worker_sizes(config))
            config = config.model_copy(update={"prefill": 1, "decode": 1, "colocated": colocated})
        try:
            folder = fetch_config(config.model, config.revision)
        except SplitserveError as error:
            raise SplitserveError(f"{error}{advice}") from None
        spec = load_spec(folder, config.quantization)
        sizes = [config.ranks(role) for role, count in config.counts.items() if count]
        spec.context_tokens(config.max_model_len)  # what the model rules out is refused first
        for ranks in sizes:
            spec.per_rank(ranks)
        if not profiles:
            return config, spec, {n: estimate(self.hardware or "", spec, config, n) for n in sizes}
        costs = by_size(profiles, config, spec)
        if (dtype := costs[sizes[0]].dtype) != spec.dtype:
            config = config.model_copy(update={"dtype": dtype})
        return config, spec, costs

    def budget_gpus(self, config: Config) -> int:
        """0 if none was given."""
        sizes = worker_sizes(config)
        if self.workers and len(sizes) > 1:
            raise SplitserveError(
                f"workers have {' or '.join(map(str, sizes))} ranks, so --workers is no budget: "
                "give --gpus"
            )
        if self.gpus and not sizes[0] <= self.gpus <= MAX_WORKERS * sizes[0]:
            raise SplitserveError(
                f"--gpus is {self.gpus:,}; with workers of {sizes[0]} it must be from {sizes[0]} "
                f"to {MAX_WORKERS * sizes[0]:,}"
            )
        return self.gpus or (self.workers or 0) * sizes[0]

    def read_workload(self) -> Workload:
        """At the trace's own pace, or at one request a second. It has no end."""
        trace = trace_of(self, has_pace=bool(self.rate or self.searches or self.ledger))
        if trace and trace[-1].time_s == 0 and not self.jitter:
            raise SplitserveError("the trace's requests all have one time: spread them by --jitter")
        mix = DEFAULT_MIX if self.workload is None else self.workload
        load = Load(
            mix=None if trace else parse_mix(mix),
            trace_digest=trace_digest(trace) if trace else None,
            bursty=self.bursty,
            duration_s=math.inf,
            seed=self.seed,
            length_scale=self.length_scale,
            jitter_s=self.jitter,
            clip_to_tokens=self.clip_to,
            trace_is_untimed=bool(trace) and trace[0].time_s is None,
        )
        return Workload(load, trace)
