"""Times whole steps of the real engine on the wall clock, scheduling and sampling included."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from benchmarks.gpu.layers import busy_experts
from benchmarks.gpu.timing import CardLimits, Figure
from splitserve.backends.checks.synthetic import LLAMA_8B, Form, RandomWeights, server_options
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.runner import CudaRunner
from splitserve.core.cache_layout import CacheLayout
from splitserve.engine.engine import Engine, clock_ms
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Sequence
from splitserve.engine.step import SchedulerLimits
from splitserve.models.spec import ModelSpec
from splitserve.tools.doctor.engine_checks import warmed_up

DECODE_STEPS = 64


@dataclass(frozen=True)
class EngineSetup:
    spec: ModelSpec
    form: Form | None
    has_8_bit_kv: bool

    @property
    def kv_token_bytes(self) -> int:
        return self.spec.kv_token_bytes(1 if self.has_8_bit_kv else 2)

    @property
    def head_weights(self) -> int:
        return self.spec.vocab_size * self.spec.hidden_size

    def read_bytes(self, tokens: int) -> float:
        """The weights that a step reads."""
        spec, weights = self.spec, float(self.spec.weights - self.head_weights)
        if mixture := spec.mixture:
            idle = mixture.experts - busy_experts(mixture, tokens)
            weights -= spec.layers * idle * 3 * spec.hidden_size * mixture.width
        return weights * (self.form.weight_bytes if self.form else 2)


def engine_figures(card: Card, ceilings: CardLimits, setup: EngineSetup) -> Iterator[Figure]:
    engine = build_engine(card, setup)
    has_targets = setup == EngineSetup(LLAMA_8B, None, False)
    of_bandwidth, of_rate = (0.75, 0.65) if has_targets else (None, None)
    with warmed_up():
        yield decode(engine, ceilings, setup, 1, 1024, of_bandwidth)
        yield decode(engine, ceilings, setup, 64, 1024, of_bandwidth)
        yield prefill(engine, ceilings, setup, 4096, of_rate)
        yield decode(engine, ceilings, setup, 1, 32_768)
        yield decode(engine, ceilings, setup, 256, 256)
        yield decode(engine, ceilings, setup, 64, 1024, top_p=0.9)
        yield prefill(engine, ceilings, setup, 512)
    engine.runner.close()


def build_engine(card: Card, setup: EngineSetup) -> Engine:
    options = server_options(torch.bfloat16, has_8_bit_kv=setup.has_8_bit_kv)
    runner = CudaRunner(setup.spec, RandomWeights(card.device, options.dtype, setup.form), options)
    blocks = runner.spare_bytes() // (setup.kv_token_bytes * options.block_size)
    runner.allocate_pool(blocks)
    limits = SchedulerLimits(
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_prefill_beside_decode=options.max_num_batched_tokens,
    )
    return Engine(runner, Scheduler(KVCache(blocks, CacheLayout(options.block_size)), limits))


def decode(
    engine: Engine,
    ceilings: CardLimits,
    setup: EngineSetup,
    sequences: int,
    context: int,
    target: float | None = None,
    top_p: float | None = None,
) -> Figure:
    """The mean step while the contexts grow through `context`. It reads weights and KV once."""
    params = GenerationParams(
        max_tokens=4 * DECODE_STEPS, temperature=1 if top_p else 0, top_p=top_p or 1
    )
    running = [_add(engine, context - DECODE_STEPS, params) for _ in range(sequences)]
    while len(running[-1].tokens) < context - DECODE_STEPS // 2 and engine.step():
        pass
    kv_tokens = sum(len(sequence.tokens) + DECODE_STEPS / 2 for sequence in running)
    began_ms = clock_ms()
    for _ in range(DECODE_STEPS):
        times = engine.step()
        if times is None or times.tokens != sequences:
            raise torch.OutOfMemoryError(f"the pool cannot hold {sequences} x {context:,} tokens")
    step_ms = (clock_ms() - began_ms) / DECODE_STEPS
    for sequence in running:
        engine.scheduler.finish(sequence)
    _drain(engine)
    read_bytes = setup.read_bytes(sequences) + kv_tokens * setup.kv_token_bytes
    name = f"decode step, {sequences} x {context:,}" + (f", top_p {top_p}" if top_p else "")
    return Figure(name, step_ms, read_bytes / ceilings.bytes_per_s * 1e3, "bandwidth", target)


def prefill(
    engine: Engine,
    ceilings: CardLimits,
    setup: EngineSetup,
    tokens: int,
    target: float | None = None,
) -> Figure:
    """The median time to the first token of fresh prompts, sent back to back."""
    spec, times_ms = setup.spec, []
    for _ in range(9):
        _add(engine, tokens, GenerationParams(max_tokens=1))
        began_ms = clock_ms()
        _drain(engine)
        times_ms.append(clock_ms() - began_ms)
    attention = spec.heads * spec.head_dim * tokens**2  # two products, over the causal half
    flops = 2 * (tokens * spec.body_weights + spec.layers * attention + setup.head_weights)
    limit_ms = flops / ceilings.flops_per_s * 1e3
    name = f"prefill, {tokens:,} tokens"
    return Figure(name, statistics.median(times_ms), limit_ms, "matrix rate", target)


def _add(engine: Engine, tokens: int, params: GenerationParams) -> Sequence:
    sequence = Sequence(torch.randint(LLAMA_8B.vocab_size, (tokens,)).tolist(), tokens, params)
    engine.scheduler.add(sequence)
    return sequence


def _drain(engine: Engine) -> None:
    while engine.step():
        engine.scheduler.take_events()
