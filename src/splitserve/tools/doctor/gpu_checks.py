"""The checks for a GPU."""

import dataclasses
import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from splitserve.backends.checks.at_start import check_kernels
from splitserve.backends.checks.kernel_checks import (
    check_attention,
    check_faults,
    check_forward,
    check_head,
    check_sampler,
)
from splitserve.backends.checks.layer_checks import check_experts, check_linear
from splitserve.backends.checks.synthetic import LLAMA_8B, QWEN3_30B_A3B, Form, server_options
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.runner import CudaRunner
from splitserve.core.check import Check
from splitserve.models.spec import MoeConfig
from splitserve.tools.doctor.engine_checks import (
    FAMILIES,
    MIXTURE_FAMILIES,
    NEAR_TIES,
    check_family,
)
from splitserve.tools.doctor.published_layers import LAYERS
from splitserve.tools.doctor.runner_checks import check_ranks, check_runner
from splitserve.tools.doctor.running import run_apart
from splitserve.tools.doctor.step_checks import RECURRENCES, check_layer, check_recurrence

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
PROMPT_LENGTHS = [1100, 1, 15, 16, 17, 33, 300]
# Sequences as (new tokens, context length).
MIXED = [(1, 1), (1, 700), (3, 64), (16, 2049), (200, 200), (130, 1000)]
BATCHES = [MIXED, [(1, 9000)], [(40, 5000)], [(900, 1300)], [(1, n + 1) for n in range(200)]]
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
FORMS = [Form(name, group) for name in ("int8", "fp8", "int4") for group in (128, None)]
FORMS += [Form("int8", 48), Form("int4", 32), Form("int4", 128, is_reordered=True)]
TOKEN_COUNTS = [1, 16, 40, 300, 1100]  # each size of tile, and past the fused kernel
MIXTURES = [
    MoeConfig(experts=8, per_token=2, width=1792),
    MoeConfig(experts=60, per_token=6, width=200, is_normalised=False),
]
MODELS: dict[str, dict[str, Any]] = {
    # Only float32 is sure to pick the reference's experts.
    "int4 experts, torch.float32": {
        "dtype": torch.float32,
        "form": Form("int4"),
        "mixture": dataclasses.replace(MIXTURES[1], dense_layers=frozenset({0})),
    },
    "FP8 weights and KV, a window, torch.float32": {
        "dtype": torch.float32,
        "form": Form("fp8"),
        "has_8_bit_kv": True,
        "sliding_window": 100,
        "full_layers": frozenset({0}),
    },
    "int8, torch.bfloat16": {"dtype": torch.bfloat16, "form": Form("int8")},
    "torch.bfloat16": {"dtype": torch.bfloat16},
}
_LARGEST_CHECK_BYTES, _PROCESS_BYTES = 14 << 30, 6 << 30  # estimates; one check is that large
STARTED_MODELS = {"Llama-3.1-8B": LLAMA_8B, "Qwen3-30B-A3B": QWEN3_30B_A3B}
TWO_RANKS, TRANSFORMERS = "two ranks over NCCL", "against transformers"


def skipped_checks() -> dict[str, str]:
    """Why this machine cannot run the checks with these words in their names."""
    reasons = {}
    if torch.cuda.device_count() < 2:
        reasons[TWO_RANKS] = "needs two GPUs"
    if not importlib.util.find_spec("transformers"):
        reasons[TRANSFORMERS] = "it is not installed"
    return reasons


def run_checks(card: Card) -> Iterator[Check]:
    """They run in several processes, because compiling is slow."""
    room_bytes = torch.cuda.mem_get_info()[0] - _LARGEST_CHECK_BYTES
    processes = min(os.cpu_count() or 1, 1 + max(0, room_bytes // _PROCESS_BYTES))
    yield from run_apart(list_checks(card), processes)
    for name, reason in skipped_checks().items():
        yield Check(name, "warn", f"skipped: {reason}")


def list_checks(card: Card) -> dict[str, Callable[[], None]]:
    """The most telling first, for a run that is cut short."""
    checks: dict[str, Callable[[], None]] = {}
    for name, spec in STARTED_MODELS.items():
        options = server_options(torch.bfloat16)
        checks[f"a worker's start, {name}"] = partial(check_kernels, card, spec, options)
    for family, dtype in itertools.product(FAMILIES, NEAR_TIES):
        if family in MIXTURE_FAMILIES and dtype != torch.float32:
            continue  # rounding can change which experts a token picks
        # The budget chunks the first prompt, and lets steps run both in graphs and outside.
        checks[f"{family} {TRANSFORMERS}, {dtype}"] = partial(
            check_family, CudaRunner, family, PROMPT_LENGTHS, max_tokens=40, budget=600, dtype=dtype
        )
    batches = [MIXED[:1], MIXED, [(900, 1300)]]  # in graphs and outside
    for name, changes in MODELS.items():
        model: dict[str, Any] = {"hidden_size": 512, "intermediate_size": 1024, "out_bias": True}
        model |= changes
        checks[f"runner, {name}"] = partial(check_runner, CudaRunner, batches, **model)
        checks[f"{TWO_RANKS}, {name}"] = partial(check_ranks, "nccl", CudaRunner, batches, **model)
    for dtype in DTYPES:
        checks[f"forward pass, {dtype}"] = partial(
            check_forward, card, dtype, [MIXED], hidden_size=4096, qk_norm=True, qkv_bias=True
        )
        checks[f"forward pass of five tokens, {dtype}"] = partial(
            check_forward, card, dtype, [MIXED[:3]], hidden_size=2000, out_bias=True
        )
        checks[f"EAGLE-3 head, {dtype}"] = partial(check_head, card, dtype, MIXED, hidden_size=4096)
        checks[f"sampler, {dtype}"] = partial(
            check_sampler, card, dtype, 128_256, [0, 1e-45, 1e-6, 0.7, 1, 2]
        )
        checks[f"NaN and infinite logits, {dtype}"] = partial(check_faults, card, dtype, 128_256)
    checks |= _general_path_checks(card)
    checks["attention at 131,072 tokens, past 2^31 values into the pool"] = partial(
        check_attention, card, torch.bfloat16, [*BATCHES, [(1, 131_072)]], pool_offset=2**31
    )
    for dtype, heads, kv_heads, head_dim, block_size in ATTENTION_SHAPES:
        name = f"attention, {heads}/{kv_heads} heads of {head_dim}, blocks of {block_size}, {dtype}"
        shape: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
        check = checks[name] = partial(check_attention, card, dtype, BATCHES, block_size, **shape)
        checks[f"{name}, FP8 KV"] = partial(check, has_8_bit_kv=True)
    for dtype, window, has_8_bit_kv in itertools.product(DTYPES, (5, 1000), (False, True)):
        name = f"attention in a window of {window}, {dtype}"
        checks[f"{name}, FP8 KV" if has_8_bit_kv else name] = partial(
            check_attention, card, dtype, BATCHES, has_8_bit_kv=has_8_bit_kv, sliding_window=window
        )
    for dtype, form in itertools.product(DTYPES, FORMS):
        checks[f"linear layers, {form}, {dtype}"] = partial(
            check_linear, card, dtype, form, TOKEN_COUNTS, outputs=1000, inputs=4000
        )
    for dtype, mixture in itertools.product(DTYPES, MIXTURES):
        for kind in (None, Form("int8"), Form("fp8"), Form("int4")):
            checks[f"{mixture.experts} experts, {kind or 'plain'}, {dtype}"] = partial(
                check_experts, card, dtype, kind, TOKEN_COUNTS, mixture, hidden_size=1024
            )
    skipped = skipped_checks()
    return {name: check for name, check in checks.items() if not any(s in name for s in skipped)}


def _general_path_checks(card: Card) -> dict[str, Callable[[], None]]:
    checks: dict[str, Callable[[], None]] = {}
    for (name, layer), dtype in itertools.product(LAYERS.items(), (torch.float32, torch.bfloat16)):
        check = checks[f"{name}, {dtype}"] = partial(check_layer, card, dtype, layer, BATCHES[:4])
        if dtype == torch.bfloat16:
            checks[f"{name}, {dtype}, FP8 KV"] = partial(check, has_8_bit_kv=True)
    for name, dtype in itertools.product(RECURRENCES, (torch.float32, torch.bfloat16)):
        checks[f"{name} against the CPU, {dtype}"] = partial(
            check_recurrence, card, dtype, name, heads=8, dim=128
        )
    return checks
