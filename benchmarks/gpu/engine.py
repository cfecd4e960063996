"""Times whole steps of the real engine on the wall clock, scheduling and sampling included."""

import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from benchmarks.gpu.layers import busy_experts
from benchmarks.gpu.results import Measured
from benchmarks.gpu.timing import CardLimits, Figure
from splitserve.backends.checks.comparisons import CheckError
from splitserve.backends.checks.synthetic import (
    LLAMA_8B,
    QWEN3_30B_A3B,
    Form,
    RandomWeights,
    server_options,
)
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
SHAPES = {"llama-8b": ("Llama-3.1-8B", LLAMA_8B), "qwen3-30b-a3b": ("Qwen3-30B-A3B", QWEN3_30B_A3B)}


@dataclass(frozen=True)
class EngineSetup:
    name: str
    spec: ModelSpec
    form: Form | None = None
    has_8_bit_kv: bool = False

    def __str__(self) -> str:
        return f"{self.name} in {self.form.format if self.form else 'bfloat16'}"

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


DENSE, EXPERTS = EngineSetup(*SHAPES["llama-8b"]), EngineSetup(*SHAPES["qwen3-30b-a3b"])
FP8 = dataclasses.replace(DENSE, form=Form("fp8"), has_8_bit_kv=True)


def engine_figures(engine: Engine, ceilings: CardLimits, setup: EngineSetup) -> Iterator[Measured]:
    """The targets are for an H100."""
    of_bandwidth = {str(DENSE): 0.8, str(EXPERTS): 0.7}.get(str(setup))
    with warmed_up():
        single = decode(engine, ceilings, setup, 1, 1024, of_bandwidth)
        yield single
        if setup == DENSE:
            yield _rate(f"{setup}, one stream", 1e3 / single.value, 165)
        yield decode(engine, ceilings, setup, 64, 1024, of_bandwidth)
        yield prefill(engine, ceilings, setup, 4096, 0.7 if setup == DENSE else None)
        if setup == FP8:
            yield throughput(engine, setup, 1000, 15_000)
        yield decode(engine, ceilings, setup, 1, 32_768)
        yield decode(engine, ceilings, setup, 256, 256)
        yield decode(engine, ceilings, setup, 64, 1024, top_p=0.9)
        yield prefill(engine, ceilings, setup, 512)
    engine.runner.close()


def build_engine(setup: EngineSetup) -> Engine:
    card = Card.current()
    options = server_options(torch.bfloat16, has_8_bit_kv=setup.has_8_bit_kv, may_round_inputs=True)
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
) -> Measured:
    """The mean step while the contexts grow through `context`. It reads weights and KV once."""
    params = GenerationParams(
        max_tokens=4 * DECODE_STEPS, temperature=1 if top_p else 0, top_p=top_p or 1
    )
    running = [_add(engine, setup, context - DECODE_STEPS, params) for _ in range(sequences)]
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
    name = f"{setup}, decode step, {sequences} x {context:,}"
    name += f", top_p {top_p}" if top_p else ""
    name += ", FP8 KV" if setup.has_8_bit_kv else ""
    limit_ms = read_bytes / ceilings.bytes_per_s * 1e3
    return Measured.of(Figure(name, step_ms, limit_ms, "bandwidth", target))


def prefill(
    engine: Engine,
    ceilings: CardLimits,
    setup: EngineSetup,
    tokens: int,
    target: float | None = None,
) -> Measured:
    """The median time to the first token of fresh prompts, sent back to back."""
    spec, times_ms = setup.spec, []
    for _ in range(9):
        _add(engine, setup, tokens, GenerationParams(max_tokens=1))
        began_ms = clock_ms()
        _drain(engine)
        times_ms.append(clock_ms() - began_ms)
    attention = spec.heads * spec.head_dim * tokens**2  # two products, over the causal half
    flops = 2 * (tokens * spec.body_weights + spec.layers * attention + setup.head_weights)
    limit_ms = flops / ceilings.flops_per_s * 1e3
    name = f"{setup}, prefill, {tokens:,} tokens"
    return Measured.of(Figure(name, statistics.median(times_ms), limit_ms, "matrix rate", target))


def throughput(engine: Engine, setup: EngineSetup, tokens: int, target: float) -> Measured:
    """Output tokens over the wall time, for as many requests at once as the worker runs."""
    params = GenerationParams(max_tokens=tokens)
    requests = engine.scheduler.limits.max_num_seqs
    sequences = [_add(engine, setup, tokens, params) for _ in range(requests)]
    began_ms = clock_ms()
    _drain(engine)
    took_ms = clock_ms() - began_ms
    if any(len(sequence.tokens) != 2 * tokens for sequence in sequences):
        raise CheckError("a request ended before its last token")
    name = f"{setup}, {requests} requests of {tokens:,} in and {tokens:,} out"
    return _rate(name, requests * tokens / took_ms * 1e3, target)


def _rate(name: str, tokens_per_s: float, target: float) -> Measured:
    against = f"{target:,} tokens/s"
    return Measured(name, tokens_per_s, "tokens/s", against, tokens_per_s / target, 1)


def _add(engine: Engine, setup: EngineSetup, tokens: int, params: GenerationParams) -> Sequence:
    sequence = Sequence(torch.randint(setup.spec.vocab_size, (tokens,)).tolist(), tokens, params)
    engine.scheduler.add(sequence)
    return sequence


def _drain(engine: Engine) -> None:
    while engine.step():
        engine.scheduler.take_events()
