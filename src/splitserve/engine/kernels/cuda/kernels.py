"""The model's operations on a GPU. Weights, activations and the pool share one dtype."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.engine.kernels.cuda import rowwise
from splitserve.engine.kernels.cuda.attention import PagedAttention
from splitserve.engine.kernels.cuda.card import Card
from splitserve.engine.kernels.cuda.thin_linear import suits, thin_linear
from splitserve.engine.kernels.cuda.tiling import Tiling
from splitserve.engine.models.rope import rope_table
from splitserve.engine.runner import RunnerOptions
from splitserve.model_spec import ModelSpec


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True, kw_only=True)
class CudaStep:
    """A padded batch on the device. Padding tokens compute rows that nothing reads."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    blocks: Tensor  # [tokens]: where the token's KV goes, or -1
    sample_rows: Tensor  # [samples]
    narrow_items: Tensor  # see `Tiling.plan`
    wide_items: Tensor
    block_tables: Tensor
    pool: Tensor
    last_samples: Tensor  # of the step before
    logits: Tensor  # [max_num_seqs, vocab]: where the result goes; every graph shares it


class CudaKernels:
    def __init__(self, spec: ModelSpec, options: RunnerOptions, tiling: Tiling, card: Card) -> None:
        self._spec, self._dtype, self._card = spec, options.dtype, card
        self._rope = rope_table(spec, options.max_model_len).to(card.device)
        self._narrow = PagedAttention(spec, tiling.narrow, card)
        self._wide = PagedAttention(spec, tiling.wide, card)

    def vector(self, weight: Tensor) -> Tensor:
        return weight.to(self._card.device, self._dtype, copy=True).contiguous()

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return Linear(self.vector(weight), None if bias is None else self.vector(bias))

    def gated_matrix(self, gate: Tensor, up: Tensor) -> Linear:
        both = self._rope.new_empty(2, *gate.shape, dtype=self._dtype)
        both[0], both[1] = gate, up
        return Linear(both.flatten(0, 1), None)

    def embed(self, table: Linear, step: CudaStep) -> Tensor:
        return rowwise.embed(table.weight, step.token_ids, step.last_samples)

    def norm_linear(self, hidden: Tensor, norm: Tensor, matrix: Linear) -> Tensor:
        x = self._norm(hidden, norm)
        if matrix.bias is None and suits(x, self._card):
            return thin_linear(x, matrix.weight, self._card)
        return F.linear(x, *matrix)

    def attend(
        self, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, layer: int, step: CudaStep
    ) -> Tensor:
        spec = self._spec
        rowwise.rotate_and_store(
            qkv,
            (q_norm, k_norm),
            spec.norm_eps,
            self._rope,
            step.positions,
            step.blocks,
            step.pool,
            layer,
            self._card,
        )
        context = qkv.new_empty(len(qkv), spec.heads * spec.head_dim)
        self._narrow(context, qkv, step.pool, layer, step.narrow_items, step.block_tables)
        self._wide(context, qkv, step.pool, layer, step.wide_items, step.block_tables)
        return context

    def add_linear(self, hidden: Tensor, x: Tensor, matrix: Linear) -> Tensor:
        if matrix.bias is not None:
            hidden += matrix.bias
        if suits(x, self._card):
            return thin_linear(x, matrix.weight, self._card, add_to=hidden)
        return hidden.addmm_(x, matrix.weight.T)

    def norm_gated(self, hidden: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        x = self._norm(hidden, norm)
        if suits(x, self._card):
            return thin_linear(x, gate_up.weight, self._card, gated=True)
        return rowwise.swiglu(F.linear(x, gate_up.weight), self._card)

    def logits(self, hidden: Tensor, norm: Tensor, head: Linear, step: CudaStep) -> Tensor:
        logits = step.logits[: len(step.sample_rows)]
        if len(logits):
            torch.mm(self._norm(hidden, norm, step.sample_rows), head.weight.T, out=logits)
        return logits

    def _norm(self, hidden: Tensor, weight: Tensor, rows: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(hidden, weight, self._spec.norm_eps, self._card, rows)
