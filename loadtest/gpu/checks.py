"""Every check that the command runs on the GPU."""

import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from splitserve.engine.kernels.cuda.card import Card
from splitserve.engine.kernels.cuda.runner import CudaRunner
from splitserve.loadtest.gpu.engine_checks import FAMILIES, NEAR_TIES, check_family
from splitserve.loadtest.gpu.kernel_checks import (
    TOLERANCES,
    check_attention,
    check_forward,
    check_sampler,
)

PROMPT_LENGTHS = [1100, 1, 15, 16, 17, 33, 300]
# Sequences as (new tokens, context length).
MIXED = [(1, 1), (1, 700), (3, 64), (16, 2049), (200, 200), (130, 1000)]
BATCHES = [MIXED, [(1, 9000)], [(40, 5000)], [(900, 1300)], [(1, 7 * n + 1) for n in range(200)]]
ATTENTION_SHAPES = [
    # dtype, heads, kv_heads, head_dim, block size
    (torch.float16, 9, 3, 64, 16),
    (torch.float32, 32, 8, 128, 16),
    (torch.bfloat16, 28, 4, 128, 256),
    (torch.bfloat16, 4, 4, 16, 1),
    (torch.float16, 71, 1, 24, 4),
    (torch.bfloat16, 4, 2, 256, 32),
    (torch.float32, 4, 2, 256, 2),
    (torch.bfloat16, 12, 2, 96, 64),
]


def run_checks(card: Card) -> Iterator[tuple[str, BaseException | None]]:
    """Each check's name and failure. They run in several processes, because compiling is slow."""
    workers = min(os.cpu_count() or 1, max(1, torch.cuda.mem_get_info()[0] // (6 << 30)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _quieten) as pool:
        futures = {name: pool.submit(check) for name, check in _checks(card).items()}
        for name, future in futures.items():
            yield name, future.exception()


def _checks(card: Card) -> dict[str, Callable[[], None]]:
    checks: dict[str, Callable[[], None]] = {}
    for family, dtype in itertools.product(FAMILIES, NEAR_TIES):
        # The budget chunks the first prompt, and lets steps run both in graphs and outside.
        checks[f"{family} against transformers, {dtype}"] = partial(
            check_family, CudaRunner, family, PROMPT_LENGTHS, max_tokens=40, budget=600, dtype=dtype
        )
    checks["attention at 131,072 tokens, past 2^31 values into the pool"] = partial(
        check_attention, card, torch.bfloat16, [*BATCHES, [(1, 131_072)]], pool_offset=2**31
    )
    for dtype, heads, kv_heads, head_dim, block_size in ATTENTION_SHAPES:
        name = f"attention, {heads}/{kv_heads} heads of {head_dim}, blocks of {block_size}, {dtype}"
        shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        checks[name] = partial(check_attention, card, dtype, BATCHES, block_size, **shape)
    for dtype in TOLERANCES:
        checks[f"forward pass, {dtype}"] = partial(
            check_forward, card, dtype, MIXED, hidden_size=4096, qk_norm=True, qkv_bias=True
        )
        checks[f"forward pass of five tokens, {dtype}"] = partial(
            check_forward, card, dtype, MIXED[:3], hidden_size=2000, out_bias=True
        )
        checks[f"sampler, {dtype}"] = partial(
            check_sampler, card, dtype, 128_256, [0, 1e-45, 1e-6, 0.7, 1, 2]
        )
    return checks


def _quieten() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Synchronization debug mode")
