"""Chooses a worker's device, and the runner for it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.models.description import Described
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import SafetensorsWeights, Weights

if TYPE_CHECKING:
    from splitserve.models.heads.mtp import MtpHead

_8_BIT_KV = {"cuda": "fp8", "cpu": "int8"}


def choose_device(config: Config, ranks: int) -> str:
    device = "cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu"
    if config.device == "cuda" and device == "cpu":
        raise StartupError("device is cuda, but torch finds no GPU")
    if device == "cuda" and ranks > (gpus := torch.cuda.device_count()):
        raise StartupError(
            f"a tensor-parallel size of {ranks} needs as many GPUs, and this worker sees {gpus}"
        )
    if config.kv_cache_dtype not in ("auto", _8_BIT_KV[device]):
        raise StartupError(
            f"kv_cache_dtype is {config.kv_cache_dtype}, and 8-bit KV on "
            f"{'a GPU' if device == 'cuda' else 'the CPU'} is {_8_BIT_KV[device]}: "
            f"set --kv-cache-dtype {_8_BIT_KV[device]}, or auto"
        )
    return device


def torch_device(device: str) -> torch.device:
    """A GPU by its number, because steps run on another thread."""
    return torch.device(f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device)


def load_runner(
    folder: Path, spec: Described, options: RunnerOptions, device: str
) -> tuple[Runner, SafetensorsWeights]:
    """One rank's runner, and the model's tensors. All the ranks call it together."""
    if not isinstance(spec, ModelSpec):
        return general_runner(spec, SafetensorsWeights(folder, spec.quantisation), options, device)
    weights = SafetensorsWeights(folder, spec.quantisation, unpack_on=device)
    runner = tuned_runner(spec, weights, options, device)
    if options.ranks.index == 0:
        weights.refuse_unread()
    return runner, weights


def general_runner(
    spec: GeneralSpec,
    weights: SafetensorsWeights,
    options: RunnerOptions,
    device: str,
    head: "MtpHead | None" = None,
) -> tuple[Runner, SafetensorsWeights]:
    from splitserve.backends.torch.runner import TorchRunner
    from splitserve.models.general.loading import load_model  # takes seconds to import
    from splitserve.worker.model_check import check_model

    place, ranks = torch_device(device), options.ranks
    model, weights = load_model(spec, weights, options.dtype, place, ranks, options.max_model_len)
    if ranks.index == 0:
        weights.refuse_unread()
    check_model(model, spec, options, place)
    model.keep_layers(options.kept_layers)
    if head:
        head.attach(model, options.dtype, place)
    plan = spec.cache_plan(options.block_size, options.kv_value_bytes, ranks.count)
    return TorchRunner(model, plan, spec.vocab_size, options, place), weights


def tuned_runner(spec: ModelSpec, weights: Weights, options: RunnerOptions, device: str) -> Runner:
    # Imported on demand: each needs a compiler that the other's machine may lack.
    if device == "cuda":
        from splitserve.backends.checks.at_start import check_kernels
        from splitserve.backends.cuda.card import Card
        from splitserve.backends.cuda.runner import CudaRunner

        check_kernels(Card.current(), spec, options)  # while the GPU's memory is free
        return CudaRunner(spec, weights, options)
    from splitserve.backends.cpu.runner import CpuRunner

    return CpuRunner(spec, weights, options)


@contextlib.contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"out of memory: {str(error).partition('. ')[2][:160]}") from error
