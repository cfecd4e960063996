"""The model's operations on a GPU. What is not quantised is all of one dtype."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.backends.cuda import rowwise
from splitserve.backends.cuda.attention import PagedAttention, Scoring
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.decoding import reorder, widen
from splitserve.backends.cuda.experts import ExpertLayer, Experts
from splitserve.backends.cuda.flash_prefill import FlashPrefill
from splitserve.backends.cuda.fp8_product import Fp8Products, fp8_product
from splitserve.backends.cuda.padding import graph_tokens
from splitserve.backends.cuda.panels import Panels, stack, to_panels
from splitserve.backends.cuda.products import Products
from splitserve.backends.cuda.thin_linear import suits, thin_linear
from splitserve.backends.cuda.tiling import HeadShape, Tiling
from splitserve.core.errors import StartupError
from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import KV_SCALE_BYTES
from splitserve.models.kernels import Expert
from splitserve.models.quantised import Weight, join_rows
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec


class Linear(NamedTuple):
    weight: Tensor | Panels  # [outputs, inputs]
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
    kept: Tensor  # [most tokens, kept layers, hidden]
    head_inputs: tuple[Tensor, ...]  # a draft head's two, each [most tokens, its width]
    long_chunks: Sequence[Sequence[int]]  # which have no items; on the host


class CudaKernels:
    """`spec` is this rank's."""

    def __init__(
        self,
        spec: ModelSpec,
        options: RunnerOptions,
        tiling: Tiling,
        card: Card,
        flash: FlashPrefill | None = None,
    ) -> None:
        if options.has_8_bit_kv and spec.head_dim % KV_SCALE_BYTES:
            raise StartupError(
                f"8-bit KV on a GPU needs a head_dim that is a multiple of {KV_SCALE_BYTES}, "
                f"and the model's is {spec.head_dim}; leave --kv-cache-dtype at auto"
            )
        self._spec, self._dtype, self._ranks, self._card = spec, options.dtype, options.ranks, card
        self._rope = rope_table(spec, options.max_model_len).to(card.device)
        self._narrow = PagedAttention(HeadShape.of(spec), options.block_size, tiling.narrow, card)
        self._wide = PagedAttention(HeadShape.of(spec), options.block_size, tiling.wide, card)
        self._flash = flash
        self._products = Products(card)
        self._fp8_products = Fp8Products(card) if options.may_round_inputs else None
        self._fused_tokens = graph_tokens(options)
        self._experts = spec.mixture and ExpertLayer(spec.mixture, self._products, card)

    def vector(self, weight: Tensor) -> Tensor:
        return weight.to(self._card.device, self._dtype, copy=True).contiguous()

    def matrix(self, weight: Weight, bias: Tensor | None) -> Linear:
        stored = self.vector(weight) if isinstance(weight, Tensor) else self._panels(weight)
        return Linear(stored, None if bias is None else self.vector(bias))

    def gated_matrix(self, gate: Weight, up: Weight) -> Linear:
        return self.matrix(join_rows([gate, up]), None)

    def experts(self, router: Tensor, own: range, experts: Iterable[Expert]) -> Experts:
        pairs = [(self._panels(join_rows([e.gate, e.up])), self._panels(e.down)) for e in experts]
        gate_up, down = map(stack, zip(*pairs, strict=True))
        return Experts(self._panels(router), own, gate_up, down)

    def embed(self, table: Linear | None, step: CudaStep) -> Tensor:
        ids = step.token_ids
        if table is None:
            hidden = ids.new_zeros(len(ids), self._spec.hidden_size, dtype=self._dtype)
        else:
            ids = torch.where(ids < 0, step.last_samples.index_select(0, (~ids).relu_()), ids)
            hidden = self._rows(table.weight, ids)
        if self._ranks.count > 1:
            hidden = self._add_summed(torch.zeros_like(hidden), hidden)
        if self._experts:  # a row of NaN picks no expert, so padding reads no expert's weights
            hidden.masked_fill_(step.blocks[:, None] < 0, math.nan)
        return hidden

    def norm_linear(self, hidden: Tensor, norm: Tensor, matrix: Linear) -> Tensor:
        return self._linear(self.norm(hidden, norm), matrix)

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
        cache, scoring = (
            step.pool[:, :, layer],
            Scoring(spec.head_dim**-0.5, spec.window(layer) or 0),
        )
        self._narrow(context, qkv, cache, step.narrow_items, step.block_tables, scoring)
        self._wide(context, qkv, cache, step.wide_items, step.block_tables, scoring)
        if self._flash and step.long_chunks:
            self._flash(context, qkv, cache, step.long_chunks, step.block_tables)
        return context

    def add_linear(self, hidden: Tensor, x: Tensor, matrix: Linear) -> Tensor:
        if self._ranks.count > 1 or self._is_in_fp8(matrix.weight, x):
            return self._add_summed(hidden, self._linear(x, matrix))
        x, weight = self._operands(x, matrix.weight)
        if isinstance(weight, Panels):
            return self._products(hidden, x, weight, matrix.bias, add=True)
        if matrix.bias is not None:
            hidden += matrix.bias
        if suits(x, self._card):
            return thin_linear(x, weight, self._card, add_to=hidden)
        return hidden.addmm_(x, weight.T)

    def norm_gated(self, hidden: Tensor, norm: Tensor, gate_up: Linear) -> Tensor:
        x = self.norm(hidden, norm)
        if self._is_in_fp8(gate_up.weight, x):
            return rowwise.swiglu(self._linear(x, gate_up), self._card)
        x, weight = self._operands(x, gate_up.weight)
        if isinstance(weight, Panels):
            return self._products(x.new_empty(len(x), weight.rows // 2), x, weight, gated=True)
        if suits(x, self._card):
            return thin_linear(x, weight, self._card, gated=True)
        return rowwise.swiglu(F.linear(x, weight), self._card)

    def add_experts(self, hidden: Tensor, norm: Tensor, experts: Experts) -> Tensor:
        assert self._experts
        x = self.norm(hidden, norm)
        if self._ranks.count > 1:
            return self._add_summed(hidden, self._experts(x, experts))
        return self._experts(x, experts, add_to=hidden)

    def logits(self, hidden: Tensor, norm: Tensor, head: Linear, step: CudaStep) -> Tensor:
        logits = step.logits[: len(step.sample_rows)]
        if not len(logits):
            return logits
        x, weight = self.norm(hidden, norm, step.sample_rows), head.weight
        if isinstance(weight, Panels):  # never widened: that would take gigabytes from the pool
            return self._products(logits, self._ordered(x, weight), weight)
        return torch.mm(x, weight.T, out=logits)

    def keep(self, hidden: Tensor, place: int, step: CudaStep) -> None:
        step.kept[: len(hidden), place] = hidden

    def head_inputs(self, target_width: int, step: CudaStep) -> tuple[Tensor, Tensor]:
        own, targets = (rows[: len(step.token_ids)] for rows in step.head_inputs)
        return own, targets

    def norm_pair_linear(
        self, pair: tuple[Tensor, Tensor], norms: tuple[Tensor, Tensor], matrix: Linear
    ) -> Tensor:
        return self._linear(torch.cat(list(map(self.norm, pair, norms)), 1), matrix)

    def token_ids(self, ids: Tensor) -> Tensor:
        return ids.to(self._card.device)

    def some_logits(
        self, hidden: Tensor, norm: Tensor, head: Linear, ids: Tensor, step: CudaStep
    ) -> Tensor:
        logits = step.logits[: len(step.sample_rows)]
        if not len(logits):
            return logits
        some = self._linear(self.norm(hidden, norm, step.sample_rows), head)
        return logits.fill_(-math.inf).index_copy_(1, ids, some)

    def _is_in_fp8(self, weight: Tensor | Panels, x: Tensor) -> TypeGuard[Panels]:
        if not self._fp8_products or len(x) <= self._fused_tokens or isinstance(weight, Tensor):
            return False
        return self._fp8_products.suit(x, weight)

    def _linear(self, x: Tensor, matrix: Linear) -> Tensor:
        stored = matrix.weight
        if self._is_in_fp8(stored, x):
            product = fp8_product(self._ordered(x, stored), stored)
            return product if matrix.bias is None else product.add_(matrix.bias)
        x, weight = self._operands(x, matrix.weight)
        if isinstance(weight, Panels):
            return self._products(x.new_empty(len(x), weight.rows), x, weight, matrix.bias)
        if matrix.bias is None and suits(x, self._card):
            return thin_linear(x, weight, self._card)
        return F.linear(x, weight, matrix.bias)

    def _operands(self, x: Tensor, weight: Tensor | Panels) -> tuple[Tensor, Tensor | Panels]:
        """For many tokens, writing a quantised matrix out should cost less than cuBLAS gains.

        No graph does so, because the graphs' memory is reckoned in proportion to their tokens.
        """
        if isinstance(weight, Tensor):
            return x, weight
        x = self._ordered(x, weight)
        return x, widen(weight, self._dtype, self._card) if len(x) > self._fused_tokens else weight

    def _ordered(self, x: Tensor, weight: Panels) -> Tensor:
        return x if weight.order is None else reorder(x, weight.order, self._card)

    def _rows(self, table: Tensor | Panels, ids: Tensor) -> Tensor:
        if isinstance(table, Tensor):
            return table.index_select(0, ids)
        return widen(table, self._dtype, self._card, ids)

    def _add_summed(self, hidden: Tensor, part: Tensor) -> Tensor:
        """The addition is an ordinary launch, so none of ours starts early beside a collective."""
        self._ranks.all_reduce(part)
        return hidden.add_(part)

    def _panels(self, weight: Weight) -> Panels:
        return to_panels(weight, self._dtype, self._card.device)

    def norm(self, hidden: Tensor, norm: Tensor, rows: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(hidden, norm, self._spec.norm_eps, self._card, rows)
