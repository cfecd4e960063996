"""Compares the GPU kernels with the plain torch reference. A failed check raises `CheckError`."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitserve.backends import reference
from splitserve.backends.checks.comparisons import (
    FP8,
    CheckError,
    expect_close,
    expect_rounded_alike,
    from_fp8_pool,
    to_fp8_pool,
)
from splitserve.backends.checks.synthetic import (
    Form,
    RandomWeights,
    edited_sampling,
    faulty_rows,
    reference_step,
    scattered_batch,
    server_options,
    small_spec,
    without_freed_blocks,
)
from splitserve.backends.cuda import sampler
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.kernels import CudaKernels, CudaStep
from splitserve.backends.cuda.logits import edited, peaks, score
from splitserve.backends.cuda.model import DeviceModel
from splitserve.backends.cuda.padding import Padding
from splitserve.backends.cuda.tiling import HeadShape, Tiling
from splitserve.backends.cuda.upload import Arrays
from splitserve.backends.pool_layout import block_shape
from splitserve.engine.batch import NO_BLOCK, HeadInputs, SamplingBatch
from splitserve.engine.runner import FINAL, faults_by_sample, scores_by_sample
from splitserve.models.decoder import Decoder
from splitserve.models.heads.eagle3 import Eagle3
from splitserve.models.heads.eagle3_spec import Eagle3Spec


def check_attention(
    card: Card,
    dtype: torch.dtype,
    batches: Sequence[Sequence[tuple[int, int]]],
    block_size: int = 16,
    pool_offset: int = 0,
    has_8_bit_kv: bool = False,
    **shape: Any,
) -> None:
    """`attend` on batches of (new tokens, context length), `pool_offset` values into a pool."""
    spec = small_spec(**shape)
    options = server_options(dtype, block_size, has_8_bit_kv=has_8_bit_kv)
    tiling = Tiling.choose(HeadShape.of(spec), dtype.itemsize, card)
    kernels = CudaKernels(spec, options, tiling, card)
    attend = reference.ReferenceKernels(spec, kv_dtype=FP8 if has_8_bit_kv else None).attend
    one_block = block_shape(spec, options)
    skipped, window = pool_offset // math.prod(one_block) + 1, spec.window(1)
    torch.manual_seed(0)
    for sequences in batches:
        batch, shifted = (
            without_freed_blocks(scattered_batch(sequences, block_size, first), block_size, window)
            for first in (0, skipped - 1)
        )
        expected = reference_step(spec, batch, block_size, dtype, card.device)
        written = to_fp8_pool(expected.pool) if has_8_bit_kv else expected.pool
        pool = written.new_empty(skipped + len(written), *one_block)
        pool[skipped:] = written
        pool[0] = written[NO_BLOCK]  # NaN, for a kernel that reads before the pool
        if has_8_bit_kv:
            expected = dataclasses.replace(expected, pool=from_fp8_pool(written))
        _, inputs = Padding(tiling, options).pad(shifted)
        step = device_step(inputs, pool[1:])
        width, tokens = (spec.heads + 2 * spec.kv_heads) * spec.head_dim, len(batch.token_ids)
        qkv = pool.new_empty(len(step.token_ids), width, dtype=dtype).normal_()
        given = qkv[:tokens].clone()
        wanted = attend(given, None, None, 1, expected)
        context = kernels.attend(qkv, None, None, 1, step)
        if has_8_bit_kv:
            stored = from_fp8_pool(pool[skipped:])
            expect_rounded_alike(stored, expected.pool, tokens * 2 * spec.kv_heads * spec.head_dim)
            # So that no tie counts twice, the reference reads this pool and writes a spare block.
            spare = np.full_like(batch.slots, (len(stored) - 1) * block_size)
            diverted = dataclasses.replace(batch, slots=spare)
            wanted = attend(
                given, None, None, 1, reference.ReferenceStep(diverted, stored, expected.rope)
            )
        else:
            expect_close("the pool", pool[skipped:], expected.pool, dtype)
        expect_close(f"attention over {sequences[:8]}", context[:tokens], wanted, dtype)


def check_forward(
    card: Card,
    dtype: torch.dtype,
    batches: Sequence[Sequence[tuple[int, int]]],
    form: Form | None = None,
    **shape: Any,
) -> None:
    """The logits of whole padded steps, which go through every kernel but the sampler."""
    spec, options = small_spec(**shape), server_options(dtype)
    weights = RandomWeights(card.device, dtype, form)
    model = DeviceModel(spec, weights, options, card)
    decoder = Decoder(spec, weights, reference.ReferenceKernels(spec, str(card.device)))
    torch.manual_seed(0)
    for sequences in batches:
        batch = scattered_batch(sequences, options.block_size)
        expected = reference_step(spec, batch, options.block_size, dtype, card.device)
        _, inputs = model.padding.pad(batch)
        model.stage(inputs)
        model.forward(inputs, expected.pool.clone())
        wanted = decoder.forward(expected)
        assert wanted is not None
        expect_close(f"the logits of {sequences}", model.logits[: len(sequences)], wanted, dtype)


def check_head(
    card: Card, dtype: torch.dtype, sequences: Sequence[tuple[int, int]], **shape: Any
) -> None:
    """An EAGLE-3 head's logits and hidden states, from a target's hidden states and its own."""
    layer, options = small_spec(layers=1, **shape), server_options(dtype, kept_layers=(FINAL,))
    spec = Eagle3Spec(
        **vars(layer),
        target_layers=(0, 1),
        target_width=2 * layer.hidden_size,
        token_ids=tuple(range(1, layer.vocab_size, 2)),
        norm_before_residual=True,
    )
    weights = RandomWeights(card.device, dtype, None)
    model = DeviceModel(spec, weights, options, card)
    head = Eagle3(spec, weights, reference.ReferenceKernels(spec, str(card.device)))
    torch.manual_seed(0)
    batch = scattered_batch(sequences, options.block_size)
    tokens, guessed = len(batch.token_ids), list(spec.token_ids)
    for are_own, width in ((False, spec.target_width), (True, spec.hidden_size)):
        given = HeadInputs(torch.randn(tokens, width, device=card.device).to(dtype), are_own)
        batch = dataclasses.replace(batch, head_inputs=given)
        expected = reference_step(spec, batch, options.block_size, dtype, card.device)
        _, inputs = model.padding.pad(batch)
        given.put(*model.head_inputs)
        model.stage(inputs)
        model.forward(inputs, expected.pool.clone())
        logits, wanted = model.logits[: len(sequences)], head.forward(expected)
        if not torch.equal(logits.isneginf(), wanted.isneginf()):
            raise CheckError("the head has logits for other tokens than its own")
        expect_close("the head's logits", logits[:, guessed], wanted[:, guessed], dtype)
        expect_close("the head's hidden states", model.kept[:tokens, 0], expected.kept[0], dtype)


def check_faults(card: Card, dtype: torch.dtype, vocab_size: int) -> None:
    """Rows that cannot be drawn from are found, and still give ids that a next step may read."""
    logits, sampling, wanted = faulty_rows(vocab_size)
    logits = logits.to(card.device, dtype)
    tokens = torch.full((len(logits),), -1, dtype=torch.int32, device=card.device)
    edited_logits = edited(logits, sampling)
    sampler.sample(tokens, edited_logits, sampling)
    if not all(0 <= token < vocab_size for token in tokens.tolist()):
        raise CheckError(f"drew {tokens.tolist()} from a vocabulary of {vocab_size:,}")
    if (found := faults_by_sample(peaks(logits, edited_logits).cpu().numpy())) != wanted:
        raise CheckError(f"found the faults {found}, not {wanted}")


def check_sampler(
    card: Card, dtype: torch.dtype, vocab_size: int, temperatures: Sequence[float]
) -> None:
    """Every temperature with every filter, with ties in the logits, edits, masks and scores."""
    filters = [(0, 1, 0), (1, 1, 0), (40, 1, 0), (0, 0, 0), (0, 0.9, 0), (40, 0.5, 0.1)]
    filters += [(vocab_size - 1, 0.3, 0), (0, 1, 0.2), (0, 1, 1)]
    rows = np.array([(t, *cuts) for t, cuts in itertools.product(temperatures, filters)])
    torch.manual_seed(0)
    logits = (torch.randn(len(rows), vocab_size) * 3).to(dtype)
    logits[::2] = logits[::2].round()
    sampling = SamplingBatch(
        temperatures=rows[:, 0].astype(np.float32),
        top_ks=rows[:, 1].astype(np.int32),
        top_ps=rows[:, 2].astype(np.float32),
        min_ps=rows[:, 3].astype(np.float32),
        noise_keys=np.random.default_rng(0).integers(-(2**63), 2**63, len(rows)),
    )
    with_edits, logits = edited_sampling(sampling, logits), logits.to(card.device)
    # Without edits the kernel reads the logits in `dtype`, and with them in float32.
    _checked_draw(logits, sampling)
    _check_scores(logits, with_edits, _checked_draw(logits, with_edits))


def _checked_draw(logits: Tensor, sampling: SamplingBatch) -> Tensor:
    tokens = torch.full((len(logits),), -1, dtype=torch.int32, device=logits.device)
    sampler.sample(tokens, edited(logits, sampling), sampling)
    rows = np.column_stack(
        [sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.min_ps]
    )
    wanted = reference.sample(logits, sampling)
    for row, token, wanted_token in zip(rows, tokens.tolist(), wanted, strict=True):
        if token != wanted_token:
            raise CheckError(f"temperature and cuts {row} drew {token}, not {wanted_token}")
    return tokens


def _check_scores(logits: Tensor, sampling: SamplingBatch, tokens: Tensor) -> None:
    scores = scores_by_sample(sampling, *(t.tolist() for t in score(logits, sampling, tokens)))
    wanted = reference.score(logits, sampling, tokens.tolist())
    for sample, (logprob, _, top_logprobs) in wanted.items():
        got = scores[sample]
        values = [got.logprob, *got.top_logprobs]
        # Tied tokens may come in any order, so their ids are checked by their logits.
        named = logits[sample].float().log_softmax(0)[got.top_ids].tolist()
        if not np.allclose(values + named, [logprob, *top_logprobs * 2], atol=1e-4):
            raise CheckError(f"sample {sample} scored {got}, not {logprob} and {top_logprobs}")


def device_step(inputs: Arrays, pool: Tensor) -> CudaStep:
    staged = {name: torch.tensor(array, device=pool.device) for name, array in inputs.items()}
    samples = pool.new_zeros(1, dtype=torch.int32)
    unused = torch.empty(0)
    return CudaStep(
        **staged,
        pool=pool,
        last_samples=samples,
        logits=unused,
        kept=unused,
        head_inputs=(),
        long_chunks=(),
    )
