"""Completes a plan's settings from its profiles, and refuses those that contradict them."""

from collections.abc import Mapping
from pathlib import Path

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.models.spec import ModelSpec
from splitserve.tools.planner.hardware import Hardware

_ALIKE = ("device", "dtype", "quantization", "kv_cache_dtype", "token_bytes")


def with_defaults(config: Config, profiles: Mapping[Path, Hardware]) -> Config:
    """What was measured, wherever nothing else was asked for."""
    first = next(iter(profiles.values()))
    measured: dict[str, object] = {"model": first.model, "kv_cache_dtype": first.kv_cache_dtype}
    if first.quantization == "int8":  # the other kinds come with the checkpoint
        measured["quantization"] = "int8"
    if len(profiles) == 1:
        measured["tensor_parallel_size"] = first.ranks
    unset = {name: measured[name] for name in measured.keys() - config.model_fields_set}
    return config.model_copy(update=unset)


def by_size(
    profiles: Mapping[Path, Hardware], config: Config, spec: ModelSpec
) -> dict[int, Hardware]:
    """The profile of each size that the configuration's workers have."""
    paths, (first_path, first) = dict[int, Path](), next(iter(profiles.items()))
    for path, hardware in profiles.items():
        _check(path, hardware, config, spec)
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
    return {ranks: profiles[paths[ranks]] for ranks in sizes.values()}


def _check(path: Path, hardware: Hardware, config: Config, spec: ModelSpec) -> None:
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
    is_foreign = spec.kv_token_bytes(hardware.kv_value_bytes) != hardware.token_bytes
    is_foreign |= hardware.ranks not in spec.rank_counts
    if is_foreign or config.dtype not in ("auto", hardware.dtype):
        raise SplitserveError(
            f"{path} is of {hardware.model} in {hardware.dtype}, which is not "
            f"{config.model} in {config.dtype}: profile the model that you plan for"
        )
