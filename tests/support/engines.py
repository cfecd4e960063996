"""Drives an engine in the test's own thread."""

import torch

from splitserve.core.cache_layout import CacheLayout
from splitserve.engine.engine import Engine
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.runner import RunnerOptions
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Sequence
from splitserve.engine.step import SchedulerLimits
from splitserve.models.spec import load_spec
from splitserve.models.weights import SafetensorsWeights


def make_engine(
    runner_type,
    folder,
    *,
    dtype=torch.float32,
    blocks=64,
    block_size=16,
    budget=48,
    threads=1,
    quantization="none",
):
    """An engine whose pool starts full of NaN, so that reading an unwritten slot shows."""
    spec = load_spec(folder, quantization)
    options = RunnerOptions(
        dtype=dtype,
        block_size=block_size,
        max_model_len=min(spec.max_positions, blocks * block_size),
        max_num_seqs=8,
        max_num_batched_tokens=budget,
        threads=threads,
    )
    runner = runner_type(spec, SafetensorsWeights(folder, spec.quantisation), options)
    runner.allocate_pool(blocks).fill_(float("nan"))
    limits = SchedulerLimits(
        max_num_seqs=8, max_num_batched_tokens=budget, max_prefill_beside_decode=budget
    )
    return Engine(runner, Scheduler(KVCache(blocks, CacheLayout(block_size), b"test"), limits))


def generate(engine, prompts, **params):
    sequences = [Sequence(list(p), len(p), GenerationParams(**params)) for p in prompts]
    for sequence in sequences:
        sequence.processors = sequence.params.new_processors(sequence.prompt_tokens)
        engine.scheduler.add(sequence)
    while engine.step():
        engine.scheduler.take_events()
    return [sequence.tokens[sequence.prompt_tokens :] for sequence in sequences]
