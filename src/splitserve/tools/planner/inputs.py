"""Checks the flags of `splitserve plan`, and reads the model and the costs that they name."""

from collections.abc import Mapping
from pathlib import Path

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.core.output_files import check_outputs
from splitserve.loadtest.options import RANGES, check_ranges, refuse_first
from splitserve.models.checkpoint import fetch_config
from splitserve.models.description import Described, describe, served_dtype
from splitserve.tools.planner.deployment import MAX_WORKERS
from splitserve.tools.planner.hardware import Hardware, read_profile
from splitserve.tools.planner.options import PlanOptions
from splitserve.tools.planner.roofline import estimate
from splitserve.tools.planner.search import worker_sizes

_RANGES = {
    "workers": (1, MAX_WORKERS),
    "gpus": (1, 2**20),
    "target_rate": RANGES["rate"],
    "requests": (10, 1e6),
    "price": (1e-6, 1e9),
}
_ALIKE = ("device", "dtype", "quantization", "kv_cache_dtype", "token_bytes")


def check_options(options: PlanOptions) -> None:
    check_ranges(options, RANGES | _RANGES)
    config, searches = options.config, options.searches
    workers = config.prefill + config.decode + config.colocated
    writes_files = options.values or options.html_path
    problems = {
        "give one of --profile and --hardware": bool(options.profile) != (options.hardware is None),
        "choose one of --workers, --gpus and --target-rate": (
            sum(map(bool, (options.workers, options.gpus, options.target_rate))) > 1
        ),
        "choose one of --workload and --trace": options.workload and options.trace,
        "goodput needs --ttft-slo-ms and --tpot-slo-ms": (
            searches and not (options.ledger or (config.ttft_slo_ms and config.tpot_slo_ms))
        ),
        "a search finds the rate itself, so it takes no --rate": searches and options.rate,
        "--every-split and --values need --workers, --gpus or --target-rate": (
            (options.every_split or options.values) and not searches
        ),
        "--ledger writes no --values or --html": options.ledger and writes_files,
        "--length must be 1 or more": min(options.length or [1]) < 1,
        f"at most {MAX_WORKERS:,} workers can be simulated": workers > MAX_WORKERS,
        "pools are not simulated: give --decode or --colocated": (
            not (searches or config.decode or config.colocated)
        ),
    }
    refuse_first(problems)
    inputs = {f"--profile {path}": path for path in options.profile or ()}
    others = {"--trace": options.trace, "--config": options.config_file}
    check_outputs(inputs | others, {"--values": options.values, "--html": options.html_path})


def read_costs(options: PlanOptions) -> tuple[Config, Described, dict[int, Hardware]]:
    """The completed settings, the model, and the costs of a worker by its number of ranks."""
    config = options.config
    profiles = {path: read_profile(path) for path in options.profile or ()}
    advice = ""
    if profiles and "model" not in config.model_fields_set:
        advice = f"; that name is from {next(iter(profiles))}, so give --model"
    if profiles:
        config = _with_defaults(config, profiles)
    if options.searches:
        colocated = int(config.tensor_parallel_size in worker_sizes(config))
        config = config.model_copy(update={"prefill": 1, "decode": 1, "colocated": colocated})
    try:
        folder = fetch_config(config.model, config.revision)
    except SplitserveError as error:
        raise SplitserveError(f"{error}{advice}") from None
    spec = describe(folder, config.quantization, config.model_impl)
    sizes = [config.ranks(role) for role, count in config.counts.items() if count]
    spec.context_tokens(config.max_model_len)  # what the model rules out is refused first
    for ranks in sizes:
        spec.check_ranks(ranks)
    if not profiles:
        return config, spec, {n: estimate(options.hardware or "", spec, config, n) for n in sizes}
    costs = _by_size(profiles, config, spec)
    measured = costs[sizes[0]]
    if measured.dtype != served_dtype(spec, "auto", measured.device):
        config = config.model_copy(update={"dtype": measured.dtype})
    return config, spec, costs


def budget_gpus(options: PlanOptions, config: Config) -> int:
    """How many GPUs a search may use, or 0 if no flag says."""
    sizes = worker_sizes(config)
    if options.workers and len(sizes) > 1:
        raise SplitserveError(
            f"workers have {' or '.join(map(str, sizes))} ranks, so --workers is no budget: "
            "give --gpus"
        )
    if options.gpus and not sizes[0] <= options.gpus <= MAX_WORKERS * sizes[0]:
        raise SplitserveError(
            f"--gpus is {options.gpus:,}; with workers of {sizes[0]} it must be from {sizes[0]} "
            f"to {MAX_WORKERS * sizes[0]:,}"
        )
    return options.gpus or (options.workers or 0) * sizes[0]


def _with_defaults(config: Config, profiles: Mapping[Path, Hardware]) -> Config:
    """Settings that were not given take the values that the profiles were measured with."""
    first = next(iter(profiles.values()))
    measured: dict[str, object] = {"model": first.model, "kv_cache_dtype": first.kv_cache_dtype}
    if first.quantization == "int8":  # the other kinds come with the checkpoint
        measured["quantization"] = "int8"
    if len(profiles) == 1:
        measured["tensor_parallel_size"] = first.ranks
    unset = {name: measured[name] for name in measured.keys() - config.model_fields_set}
    return config.model_copy(update=unset)


def _by_size(
    profiles: Mapping[Path, Hardware], config: Config, spec: Described
) -> dict[int, Hardware]:
    """The profile of each size that the configuration's workers have."""
    paths: dict[int, Path] = {}
    first_path, first = next(iter(profiles.items()))
    for path, hardware in profiles.items():
        _check_profile(path, hardware, config, spec)
        if differing := [n for n in _ALIKE if getattr(hardware, n) != getattr(first, n)]:
            raise SplitserveError(f"{first_path} and {path} differ in {differing[0]}")
        if (other := paths.setdefault(hardware.ranks, path)) != path:
            raise SplitserveError(
                f"{other} and {path} both have a tensor-parallel size of {hardware.ranks}: give one"
            )
    sizes = {role: config.ranks(role) for role, count in config.counts.items() if count}
    for role, ranks in sizes.items():
        if ranks not in paths:
            measured = ", ".join(f"{size} in {path}" for size, path in paths.items())
            raise SplitserveError(
                f"{role} workers have a tensor-parallel size of {ranks}, and what was measured is "
                f"{measured}: plan for that, or profile such workers and add a --profile"
            )
    costs = {}
    for ranks in sizes.values():
        layout = spec.cache_layout(config.block_size, first.kv_value_bytes, ranks)
        costs[ranks] = profiles[paths[ranks]].model_copy(update={"layout": layout})
    return costs


def _check_profile(path: Path, hardware: Hardware, config: Config, spec: Described) -> None:
    planned = {
        "quantization": spec.quantisation.method if spec.quantisation else "none",
        "kv_cache_dtype": config.kv_cache_dtype,
    }
    for name, value in planned.items():
        if (measured := getattr(hardware, name)) != value:
            raise SplitserveError(
                f"{path} was measured with {name} {measured}, and the plan has {value}: "
                "profile the workers that you plan for"
            )
    first_group = spec.cache_layout(config.block_size, hardware.kv_value_bytes).groups[0]
    is_foreign = first_group.whole_bytes // config.block_size != hardware.token_bytes
    is_foreign |= hardware.ranks not in spec.rank_counts
    if is_foreign or config.dtype not in ("auto", hardware.dtype):
        raise SplitserveError(
            f"{path} is of {hardware.model} in {hardware.dtype}, which is not "
            f"{config.model} in {config.dtype}: profile the model that you plan for"
        )
