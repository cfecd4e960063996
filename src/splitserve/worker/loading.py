"""Turns the configuration into a warm engine."""

import contextlib
import dataclasses
import functools
import gc
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from splitserve.config import Config, Role
from splitserve.core.block_hash import chain_root
from splitserve.core.errors import StartupError
from splitserve.engine.engine import Engine
from splitserve.engine.eviction import LRU, EvictionPolicy
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.speculation.speculator import Speculator
from splitserve.engine.step import SchedulerLimits
from splitserve.models.checkpoint import fetch_checkpoint, fetch_description
from splitserve.models.description import Described, describe, served_dtype
from splitserve.models.spec import ModelSpec
from splitserve.text.vocabulary import tokenizer_digest
from splitserve.worker.cores import claim_cores, pin_rank
from splitserve.worker.devices import choose_device, load_runner, memory_explained
from splitserve.worker.drafters import Reserved, drafter_loader
from splitserve.worker.grammars import Grammars
from splitserve.worker.pool_size import pool_blocks
from splitserve.worker.profiles import role_profiles
from splitserve.worker.ranks.child import start_child
from splitserve.worker.ranks.group import RankGroup, StartRank
from splitserve.worker.ranks.runner import RankedRunner
from splitserve.worker.slot import WorkerSlot
from splitserve.worker.step_timing import measure_step_cost

logger = logging.getLogger(__name__)
PROTOCOL = "7"


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    pool: torch.Tensor  # the first rank's shard
    grammars: Grammars
    fingerprint: dict[str, str]
    vocab_size: int
    max_model_len: int
    profiles: dict[Role, SchedulerLimits]
    group: RankGroup | None  # where there are several ranks

    def end_ranks(self) -> None:
        """Closing the engine does it too, but this works while a step hangs."""
        if self.group:
            self.group.close()


def load_engine(
    config: Config,
    slot: WorkerSlot,
    report: Callable[[str], None],
    start_rank: StartRank | None = None,
) -> Loaded:
    """The other ranks are child processes, unless `start_rank` starts them."""
    device = choose_device(config, slot.ranks)
    report("loading weights")
    files = fetch_description(config.model, config.revision)
    spec = describe(files, config.quantization, config.model_impl)
    spec.check_ranks(slot.ranks)  # before the weights are downloaded
    folder = fetch_checkpoint(config.model, config.revision, config.model_impl)
    if folder != files:  # the hub's branch has moved meanwhile
        spec = describe(folder, config.quantization, config.model_impl)
    with memory_explained(), contextlib.ExitStack() as on_failure:
        group = None
        if slot.ranks > 1:
            group = on_failure.enter_context(contextlib.closing(RankGroup()))
            group.start(slot, start_rank or functools.partial(start_child, config), device)
        config = config.for_pool(slot.pool)
        loaded = _load(config, slot, report, folder, spec, device, group)
        on_failure.pop_all()
    return loaded


def _load(
    config: Config,
    slot: WorkerSlot,
    report: Callable[[str], None],
    folder: Path,
    spec: Described,
    device: str,
    group: RankGroup | None,
) -> Loaded:
    dtype = served_dtype(spec, config.dtype, device)
    if dtype not in ("float32", "bfloat16", "float16"):
        raise StartupError(f"the checkpoint's dtype {dtype} is not supported; set --dtype")
    ranks = slot.ranks
    threads = claim_cores(slot.cores, slot.neighbours)
    pin_rank(slot.cores, ranks, 0)
    # Sized for every role, so that a role can change with the pool left in place.
    profiles = role_profiles(config, device, threads)
    memory = config.gpu_memory_utilization
    if device == "cpu":  # where the ranks have one memory between them
        memory = config.cpu_memory_utilization / ranks
    options = RunnerOptions(
        dtype=getattr(torch, dtype),
        has_8_bit_kv=config.kv_cache_dtype != "auto",
        may_round_inputs=dtype == "bfloat16",
        block_size=config.block_size,
        max_model_len=spec.context_tokens(config.max_model_len),
        max_num_seqs=max(p.max_num_seqs for p in profiles.values()),
        max_num_batched_tokens=max(p.max_num_batched_tokens for p in profiles.values()),
        threads=max(threads // ranks, 1),
        memory_fraction=memory / slot.neighbours,
    )
    torch.set_num_threads(options.threads)
    loader = drafter_loader(config, folder, spec)
    options = dataclasses.replace(options, kept_layers=loader.kept_layers if loader else ())
    grammars = Grammars(folder, spec.vocab_size)
    runner: Runner
    if group:
        runner = RankedRunner(group, folder, spec, options)
        weights = runner.weights
    else:
        runner, weights = load_runner(folder, spec, options, device)
    layout = spec.cache_layout(config.block_size, options.kv_value_bytes, ranks)
    reserved = loader.load(layout, options, device) if loader else Reserved()
    block_bytes = layout.block_bytes + reserved.block_bytes
    gc.collect()  # so that no tensor which loading has dropped counts against the pool
    spare_bytes = runner.spare_bytes() - (reserved.step_bytes if device == "cuda" else 0)
    blocks = pool_blocks(config, layout, options, spare_bytes // block_bytes, device)
    if device == "cpu":  # before any other rank needs the kernels
        _await_cpu_kernels(report)
    report("warming up")
    pool = runner.allocate_pool(blocks)

    fingerprint = {
        "protocol": PROTOCOL,
        "weights": weights.digest(),
        "tokenizer": tokenizer_digest(folder),
        **_architecture(spec, options.max_model_len),
        "dtype": dtype,
        "kv_dtype": config.kv_cache_dtype,
        "layout": runner.layout,
        "block_size": str(config.block_size),
    }
    limits = profiles[slot.role]
    cost = measure_step_cost(runner, options, spec, layout)
    growth = cost.growth(config.block_size, limits.max_num_batched_tokens)
    is_lru = config.kv_eviction_policy == "lru"
    policy = LRU if is_lru else EvictionPolicy(growth, config.kv_retention_share)
    cache = KVCache(blocks, layout, chain_root(fingerprint), policy)
    engine = Engine(runner, Scheduler(cache, limits, cost), cost)
    if loader:
        drafter = loader.start(runner, engine.scheduler)
        engine.speculator = Speculator(engine.scheduler, drafter, cost, config.spec_tokens)
    max_model_len = layout.longest_tokens(
        blocks, options.max_num_batched_tokens, options.max_model_len
    )
    if max_model_len < options.max_model_len:
        logger.warning("%s: the pool limits max_model_len to %d", slot.id, max_model_len)
    return Loaded(
        engine, pool, grammars, fingerprint, spec.vocab_size, max_model_len, profiles, group
    )


def _await_cpu_kernels(report: Callable[[str], None]) -> None:
    from splitserve.worker import kernel_cache

    if kernel_cache.is_cold():
        report("waiting for the kernels to compile (first start only)")
        kernel_cache.fill()


def _architecture(spec: Described, context_tokens: int) -> dict[str, str]:
    """Whatever else changes a token's KV, and is not in the weights."""
    if not isinstance(spec, ModelSpec):
        return spec.fingerprint(context_tokens)
    windowed = [layer for layer in range(spec.layers) if spec.window(layer)]
    attention = f"window {spec.sliding_window} in layers {windowed}" if windowed else "full"
    if mixture := spec.mixture:
        attention += f"; {mixture.per_token} of {mixture.experts} experts"
        if mixture.is_normalised:
            attention += ", normalised"
    quantisation = spec.quantisation
    return {
        "rope": json.dumps(dict(spec.rope), sort_keys=True),
        "norm_eps": str(spec.norm_eps),
        "heads": f"{spec.heads}/{spec.kv_heads}x{spec.head_dim}",
        "attention": attention,
        "quantization": quantisation.fingerprint if quantisation else "none",
    }
