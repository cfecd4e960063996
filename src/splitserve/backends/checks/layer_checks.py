"""Compares quantised layers and experts with the reference, one operation at a time."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from splitserve.backends.checks.comparisons import TOLERANCES, CheckError, expect_close
from splitserve.backends.checks.kernel_checks import device_step
from splitserve.backends.checks.synthetic import Form, RandomWeights, server_options, small_spec
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.kernels import CudaKernels
from splitserve.backends.cuda.padding import Shape, blank_inputs
from splitserve.backends.cuda.tiling import HeadShape, Tiling
from splitserve.backends.reference import ReferenceKernels
from splitserve.models.spec import ModelSpec, MoeConfig


def check_linear(
    card: Card,
    dtype: torch.dtype,
    form: Form,
    token_counts: Sequence[int],
    outputs: int,
    inputs: int,
) -> None:
    """Every use of a quantised matrix: with a bias, added, gated, and as the two tables."""
    kernels, reference = _both(card, dtype, small_spec(hidden_size=inputs))
    weights = RandomWeights(card.device, dtype, form)
    gate, up = (weights(f"mlp.{name}.weight", outputs, inputs) for name in ("gate_proj", "up_proj"))
    norm, bias = weights.plain("norm", inputs), weights.plain("bias", outputs)
    matrix, wide_matrix = kernels.matrix(up, bias), reference.matrix(up, bias)
    gate_up, wide_gate_up = kernels.gated_matrix(gate, up), reference.gated_matrix(gate, up)
    embedding = weights("model.embed_tokens.weight", outputs, inputs)
    table, wide_table = kernels.matrix(embedding, None), reference.matrix(embedding, None)
    head, wide_head = kernels.matrix(gate, None), reference.matrix(gate, None)
    for tokens in token_counts:
        x = norm.new_empty(tokens, inputs).normal_()
        hidden = norm.new_empty(tokens, outputs).normal_()
        step = device_step(blank_inputs(Shape(tokens, tokens, 0, 0)), x)
        step = dataclasses.replace(step, logits=torch.empty_like(hidden))
        ids, rows = step.token_ids.random_(outputs), step.sample_rows.random_(tokens)
        wide_x, wide_norm = x.float(), norm.float()
        results = {
            "with a bias": (
                kernels.norm_linear(x, norm, matrix),
                reference.norm_linear(wide_x, wide_norm, wide_matrix),
            ),
            "added": (
                kernels.add_linear(hidden.clone(), x, matrix),
                reference.add_linear(hidden.float(), wide_x, wide_matrix),
            ),
            "gated": (
                kernels.norm_gated(x, norm, gate_up),
                reference.norm_gated(wide_x, wide_norm, wide_gate_up),
            ),
            "as the head": (
                kernels.logits(x, norm, head, step),
                reference.norm_linear(wide_x[rows], wide_norm, wide_head),
            ),
            "as the embedding": (kernels.embed(table, step), wide_table[0][ids]),
        }
        for use, (got, wanted) in results.items():
            expect_close(f"{use}, {tokens} tokens", got, wanted, dtype)


def check_experts(
    card: Card,
    dtype: torch.dtype,
    form: Form | None,
    token_counts: Sequence[int],
    mixture: MoeConfig,
    hidden_size: int,
) -> None:
    """On a rank that lacks the first and the last expert, beside a padding row of NaN."""
    kernels, reference = _both(card, dtype, small_spec(hidden_size=hidden_size, mixture=mixture))
    weights, own = RandomWeights(card.device, dtype, form), range(1, mixture.experts - 1)
    experts = [weights.expert(i, mixture.width, hidden_size) for i in own]
    router = weights.plain("router", mixture.experts, hidden_size)
    norm = weights.plain("norm", hidden_size)
    stored, wide = kernels.experts(router, own, experts), reference.experts(router, own, experts)
    for tokens in token_counts:
        # Rounding may decide a near tie either way, so the rows are chosen to have none.
        rows = norm.new_empty(8 * tokens + 64, hidden_size).normal_(0, 0.1)
        logits = reference.norm_linear(rows.float(), norm.float(), (router.float(), None))
        last, next_best = logits.topk(mixture.per_token + 1).values[:, -2:].T
        rows = rows[last - next_best > TOLERANCES[dtype]][:tokens]
        wanted = reference.add_experts(rows.float(), norm.float(), wide)
        hidden = torch.cat([torch.full_like(rows[:1], math.nan), rows])
        got, again = (kernels.add_experts(hidden.clone(), norm, stored)[1:] for _ in range(2))
        expect_close(f"{tokens} tokens", got, wanted, dtype)
        if not torch.equal(got, again):
            raise CheckError(f"the same {tokens} tokens gave other bits the second time")


def layer_kernels(card: Card, dtype: torch.dtype, spec: ModelSpec) -> CudaKernels:
    """For all operations but attention."""
    options = server_options(dtype, max_model_len=16)
    return CudaKernels(spec, options, Tiling.choose(HeadShape.of(spec), dtype.itemsize, card), card)


def _both(card: Card, dtype: torch.dtype, spec: ModelSpec) -> tuple[CudaKernels, ReferenceKernels]:
    torch.manual_seed(0)
    return layer_kernels(card, dtype, spec), ReferenceKernels(spec, str(card.device))
