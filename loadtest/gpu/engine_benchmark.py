"""Times whole steps of the real engine on the wall clock, scheduling and sampling included."""

import statistics
from collections.abc import Iterator

import torch

from splitserve.engine.block_pool import BlockPool
from splitserve.engine.engine import Engine, clock_ms
from splitserve.engine.kernels.cuda.card import Card
from splitserve.engine.kernels.cuda.runner import CudaRunner
from splitserve.engine.plan import Profile
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Sequence
from splitserve.loadtest.gpu.engine_checks import warmed_up
from splitserve.loadtest.gpu.synthetic import LLAMA_8B as SPEC
from splitserve.loadtest.gpu.synthetic import RandomWeights, server_options
from splitserve.loadtest.gpu.timing import Ceilings, Figure

DECODE_STEPS = 64
KV_BYTES_PER_TOKEN = 2 * SPEC.kv_values_per_token
HEAD_WEIGHTS = SPEC.vocab_size * SPEC.hidden_size
LAYER_WEIGHTS = SPEC.hidden_size * (
    2 * (SPEC.heads + SPEC.kv_heads) * SPEC.head_dim + 3 * SPEC.intermediate_size
)


def engine_figures(card: Card, ceilings: Ceilings) -> Iterator[Figure]:
    engine = build_engine(card)
    with warmed_up():
        yield decode(engine, ceilings, 1, 1024, target=0.75)
        yield decode(engine, ceilings, 64, 1024, target=0.75)
        yield prefill(engine, ceilings, 4096, target=0.65)
        yield decode(engine, ceilings, 1, 32_768)
        yield decode(engine, ceilings, 256, 256)
        yield decode(engine, ceilings, 64, 1024, top_p=0.9)
        yield prefill(engine, ceilings, 512)
    engine.runner.close()


def build_engine(card: Card) -> Engine:
    options = server_options(torch.bfloat16)
    runner = CudaRunner(SPEC, RandomWeights(card.device, options.dtype), options)
    blocks = runner.spare_bytes() // (KV_BYTES_PER_TOKEN * options.block_size)
    runner.allocate_pool(blocks)
    profile = Profile(
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_prefill_beside_decode=options.max_num_batched_tokens,
    )
    return Engine(runner, Scheduler(BlockPool(blocks), profile, options.block_size, b""))


def decode(
    engine: Engine,
    ceilings: Ceilings,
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
    read_bytes = 2 * (SPEC.layers * LAYER_WEIGHTS + HEAD_WEIGHTS) + kv_tokens * KV_BYTES_PER_TOKEN
    name = f"decode step, {sequences} x {context:,}" + (f", top_p {top_p}" if top_p else "")
    return Figure(name, step_ms, read_bytes / ceilings.bytes_per_s * 1e3, "bandwidth", target)


def prefill(engine: Engine, ceilings: Ceilings, tokens: int, target: float | None = None) -> Figure:
    """The median time to the first token of fresh prompts, sent back to back."""
    times_ms = []
    for _ in range(9):
        _add(engine, tokens, GenerationParams(max_tokens=1))
        began_ms = clock_ms()
        _drain(engine)
        times_ms.append(clock_ms() - began_ms)
    attention = SPEC.heads * SPEC.head_dim * tokens**2  # two products, over the causal half
    flops = 2 * (SPEC.layers * (tokens * LAYER_WEIGHTS + attention) + HEAD_WEIGHTS)
    limit_ms = flops / ceilings.flops_per_s * 1e3
    name = f"prefill, {tokens:,} tokens"
    return Figure(name, statistics.median(times_ms), limit_ms, "matrix rate", target)


def _add(engine: Engine, tokens: int, params: GenerationParams) -> Sequence:
    sequence = Sequence(torch.randint(SPEC.vocab_size, (tokens,)).tolist(), tokens, params)
    engine.scheduler.add(sequence)
    return sequence


def _drain(engine: Engine) -> None:
    while engine.step():
        engine.scheduler.take_events()
