"""Compares a runner's logits with the reference's, on one rank or two."""

import datetime
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from splitserve.backends.checks.comparisons import FP8, expect_close, from_fp8_pool, to_fp8_pool
from splitserve.backends.checks.synthetic import (
    Form,
    RandomWeights,
    reference_step,
    scattered_batch,
    server_options,
    small_spec,
)
from splitserve.backends.reference import ReferenceKernels
from splitserve.engine.batch import greedy_sampling
from splitserve.engine.ranks import ALONE, Ranks
from splitserve.models.decoder import Decoder
from splitserve.tools.doctor.engine_checks import RunnerType, warmed_up

Batches = Sequence[Sequence[tuple[int, int]]]  # each sequence's new tokens and context length
TIMEOUT = datetime.timedelta(minutes=15)  # one rank may still be compiling


def check_runner(
    runner_type: RunnerType,
    batches: Batches,
    dtype: torch.dtype,
    form: Form | None = None,
    ranks: Ranks = ALONE,
    has_8_bit_kv: bool = False,
    has_reference_layout: bool = True,
    precision: torch.dtype | None = None,
    **shape: Any,
) -> None:
    """Weights are made in host memory, as a checkpoint's are, and are the same on each rank.

    A runner that orders a block otherwise than the reference can be given only whole prompts,
    and only its logits are compared. `precision` is what it rounds inputs to, if not `dtype`.
    """
    spec, host = small_spec(**shape), torch.device("cpu")
    limits = {"max_model_len": 4096, "max_num_batched_tokens": 2048}
    options = server_options(dtype, 16, ranks=ranks, has_8_bit_kv=has_8_bit_kv, **limits)
    weights, heads = RandomWeights(host, dtype, form), ranks.share(spec.kv_heads)
    runner = runner_type(spec, weights, options)
    reference = Decoder(
        spec, weights, ReferenceKernels(spec, kv_dtype=FP8 if has_8_bit_kv else None)
    )
    torch.manual_seed(0)
    steps = [reference_step(spec, scattered_batch(b, 16), 16, dtype, host) for b in batches]
    pool = runner.allocate_pool(max(len(step.pool) for step in steps))
    for step in steps:
        written = to_fp8_pool(step.pool) if has_8_bit_kv else step.pool
        pool[: len(written)] = written[:, heads]
        if has_8_bit_kv:
            step.pool.copy_(from_fp8_pool(written))
        samples = len(step.batch.sample_rows) if ranks.index == 0 else 0
        with warmed_up():
            runner.launch(step.batch)
            runner.sample(greedy_sampling(samples))()
        wanted, what = reference.forward(step), f"{len(step.batch.token_ids)} tokens"
        assert wanted is not None
        # A value near a tie may round to either FP8 neighbour, which moves the logits as much as
        # bfloat16 does. `check_attention` compares such pools.
        precision = precision or (torch.bfloat16 if has_8_bit_kv else dtype)
        if samples:
            expect_close(f"the logits of {what}", runner.logits(samples), wanted, precision)
        if has_reference_layout and not has_8_bit_kv:
            stored = pool[: len(written)].cpu()
            expect_close(f"rank {ranks.index}'s KV of {what}", stored, step.pool[:, heads], dtype)
    runner.close()


def check_ranks(backend: str, runner_type: RunnerType, batches: Batches, **model: Any) -> None:
    """`check_runner` in two processes, which under NCCL have a GPU each."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = (backend, f"file://{folder}/store", runner_type, batches, model)
        spawn(_rank, arguments, nprocs=2)


def _rank(
    index: int,
    backend: str,
    store: str,
    runner_type: RunnerType,
    batches: Batches,
    model: dict[str, Any],
) -> None:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    if backend == "nccl":
        torch.cuda.set_device(index)
    dist.init_process_group(backend, store, TIMEOUT, world_size=2, rank=index)
    check_runner(runner_type, batches, ranks=Ranks(index, 2, dist.all_reduce), **model)
    dist.destroy_process_group()
