"""`Kernels` for the CPU: packs the weights, and writes each operation down for `replay`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.backends.cpu import program
from splitserve.backends.cpu.byte_tile import BLOCK_BYTES
from splitserve.backends.cpu.formats import (
    BYTE_BLOCKS,
    F32,
    I8,
    PLAIN_FORMATS,
    ROW_UNIT,
    input_format,
    native_format,
)
from splitserve.backends.cpu.host import LANES, TILE_COLUMNS
from splitserve.backends.cpu.memory import Arena
from splitserve.backends.cpu.packing import Packed, pack
from splitserve.backends.cpu.program import OP_RECORD, Op
from splitserve.engine.runner import RunnerOptions
from splitserve.models.kernels import Expert
from splitserve.models.quantised import Weight
from splitserve.models.spec import ModelSpec


class Rows(NamedTuple):
    address: int = 0
    row_bytes: int = 0
    width: int = 0
    form: int = F32


class PackedExperts(NamedTuple):
    router: Packed
    gate_ups: tuple[Packed, ...]
    downs: tuple[Packed, ...]


class KernelRecorder:
    """Ops run one after another, so every layer reuses the same few buffers."""

    def __init__(self, spec: ModelSpec, options: RunnerOptions) -> None:
        self.spec = spec
        self.options = options
        self.arena = Arena()
        self.buffers: dict[str, torch.Tensor] = {}
        self.sums_at: list[int] = []  # the ranks sum `hidden` before each of these ops
        self._ops: list[Op] = []
        self._expert_ops: list[Op] = []
        self._form = input_format(native_format(options.dtype))  # of the linear layers' inputs
        self.kv_form = native_format(options.dtype)
        if options.has_8_bit_kv:
            self.kv_form = I8
        elif options.block_size == 1:  # values are paired across tokens, and there is only one
            self.kv_form = PLAIN_FORMATS[options.dtype]

    def vector(self, weight: torch.Tensor) -> Rows:
        stored = self.arena.zeros(_padded(len(weight)))
        stored[: len(weight)] = weight
        return Rows(stored.data_ptr())

    def matrix(self, weight: Weight, bias: torch.Tensor | None) -> Packed:
        packed = pack([weight], self.options.dtype, self.arena)
        return packed if bias is None else packed._replace(bias=self.vector(bias).address)

    def gated_matrix(self, gate: Weight, up: Weight) -> Packed:
        return pack([gate, up], self.options.dtype, self.arena)

    def experts(self, router: torch.Tensor, own: range, experts: Iterable[Expert]) -> PackedExperts:
        packed = [(self.gated_matrix(e.gate, e.up), self.matrix(e.down, None)) for e in experts]
        return PackedExperts(self.matrix(router, None), *zip(*packed, strict=True))

    def embed(self, table: Packed | None, step: None) -> Rows:
        hidden = self._buffer("hidden", self.spec.hidden_size)
        self._record(program.EMBED, Rows(), hidden, **(table._asdict() if table else {}))
        self._sum_over_ranks()
        return hidden

    def norm_linear(self, hidden: Rows, norm: Rows, matrix: Packed) -> Rows:
        qkv = self._buffer("qkv", matrix.panels * TILE_COLUMNS)
        x = self._input(self._norm(hidden, norm), matrix)
        return self._record(program.LINEAR, x, qkv, **matrix._asdict())

    def attend(
        self, qkv: Rows, q_norm: Rows | None, k_norm: Rows | None, layer: int, step: None
    ) -> Rows:
        spec = self.spec
        queries = self._buffer("queries", spec.head_dim, input_format(self.kv_form), spec.heads)
        norms = {"q_norm": q_norm.address, "k_norm": k_norm.address} if q_norm and k_norm else {}
        self._record(program.STORE_KV, qkv, queries, layer=layer, **norms)
        context = self._buffer("context", spec.heads * spec.head_dim, self._form)
        window = spec.window(layer) or self.options.max_model_len
        return self._record(program.ATTEND, queries, context, layer=layer, window=window)

    def add_linear(self, hidden: Rows, x: Rows, matrix: Packed) -> Rows:
        return self._add(program.ADD_LINEAR, self._input(x, matrix), hidden, **matrix._asdict())

    def norm_gated(self, hidden: Rows, norm: Rows, gate_up: Packed) -> Rows:
        gated = self._buffer("gated", self.spec.intermediate_size, self._form)
        x = self._input(self._norm(hidden, norm), gate_up)
        return self._record(program.GATED_LINEAR, x, gated, **gate_up._asdict())

    def add_experts(self, hidden: Rows, norm: Rows, experts: PackedExperts) -> Rows:
        mixture = self.spec.mixture
        assert mixture
        fanout, normed = mixture.per_token, self._norm(hidden, norm)
        odds = self._buffer("router logits", mixture.experts)
        self._record(program.LINEAR, normed, odds, **experts.router._asdict())
        self._record(program.ROUTE, odds, Rows())
        x = self._input(normed, experts.gate_ups[0])
        copies = self._buffer(f"copies of {x.row_bytes}", x.row_bytes // 4, F32, fanout)
        self._record(program.SCATTER, x, copies)
        gated = self._buffer("experts' gated", mixture.width, self._form, fanout)
        self._record_experts(program.GATED_LINEAR, copies, gated, experts.gate_ups, fanout)
        x = self._input(gated, experts.downs[0], fanout=fanout)
        outputs = self._buffer("experts' outputs", hidden.width, F32, fanout)
        self._record_experts(program.LINEAR, x, outputs, experts.downs, fanout)
        return self._add(program.COMBINE, outputs, hidden)

    def logits(self, hidden: Rows, norm: Rows, head: Packed, step: None) -> Rows:
        return self._head(hidden, norm, head, self._logits("logits", self.spec.vocab_size))

    def norm(self, hidden: Rows, norm: Rows) -> Rows:
        normed = self._buffer(f"normed from {hidden.address}", self.spec.hidden_size)
        return self._record(program.NORM, hidden, normed, weights=norm.address)

    def keep(self, hidden: Rows, place: int, step: None) -> None:
        kept = self._buffer("kept", len(self.options.kept_layers) * self.spec.hidden_size)
        self._record(program.COPY, hidden, self._part(kept, place))

    def head_inputs(self, target_width: int, step: None) -> tuple[Rows, Rows]:
        own = self._buffer("own inputs", self.spec.hidden_size)
        targets = self._buffer("target's inputs", target_width, self._form)
        self.head_buffers = self.buffers["own inputs"], self.buffers["target's inputs"]
        return own, targets

    def norm_pair_linear(
        self, pair: tuple[Rows, Rows], norms: tuple[Rows, Rows], matrix: Packed
    ) -> Rows:
        width = 2 * self.spec.hidden_size  # a norm writes whole vectors, so it needs some more
        both = self._buffer("normed pair", width + LANES, self._form)._replace(width=width)
        for place, (x, norm) in enumerate(zip(pair, norms, strict=True)):
            self._record(program.NORM, x, self._part(both, place), weights=norm.address)
        qkv = self._buffer("qkv", matrix.panels * TILE_COLUMNS)
        return self._record(program.LINEAR, self._input(both, matrix), qkv, **matrix._asdict())

    def token_ids(self, ids: torch.Tensor) -> Rows:
        stored = self.arena.zeros(len(ids), dtype=torch.int32).copy_(ids)
        return Rows(stored.data_ptr(), width=len(ids))

    def some_logits(self, hidden: Rows, norm: Rows, head: Packed, ids: Rows, step: None) -> Rows:
        some = self._head(hidden, norm, head, self._logits("some logits", ids.width))
        logits = self._logits("logits", self.spec.vocab_size)
        fields = {"order": ids.address, "steps": ids.width}
        return self._record(program.SPREAD, some, logits, sampled=True, **fields)

    def finish(self, logits: Rows | None) -> tuple[NDArray[Any], NDArray[Any]]:
        """End the recording with a draw from `logits`, and give the table and the experts'."""
        if logits:
            self._record(program.SAMPLE, logits, Rows(), sampled=True)
        table = np.array(self._ops, OP_RECORD)
        # The last op that every token needs.
        kind = program.COPY if self.spec.layers in self.options.kept_layers else program.STORE_KV
        table["trailing"][np.flatnonzero(table["kind"] == kind)[-1] + 1 :] = True
        linears = np.flatnonzero(table["kind"] >= program.LINEAR)
        following = np.searchsorted(linears, np.arange(len(table)), side="right")
        table["next_linear"] = linears[following % len(linears)]
        return table, np.array(self._expert_ops, OP_RECORD)

    def _logits(self, name: str, width: int) -> Rows:
        return self._buffer(name, width, rows=self.options.max_samples)

    def _head(self, hidden: Rows, norm: Rows, head: Packed, logits: Rows) -> Rows:
        x = self._input(self._norm(hidden, norm, sampled=True), head, sampled=True)
        return self._record(program.LINEAR, x, logits, sampled=True, **head._asdict())

    def _part(self, rows: Rows, place: int) -> Rows:
        """One of the hidden states that lie side by side in `rows`."""
        part_bytes = self.spec.hidden_size * (4 if rows.form == F32 else 2)
        return rows._replace(address=rows.address + place * part_bytes)

    def _norm(self, hidden: Rows, norm: Rows, sampled: bool = False) -> Rows:
        normed = self._buffer("normed", self.spec.hidden_size, self._form)
        return self._record(program.NORM, hidden, normed, weights=norm.address, sampled=sampled)

    def _input(self, x: Rows, matrix: Packed, sampled: bool = False, fanout: int = 1) -> Rows:
        """`x` as the matrix takes it."""
        fields = {"form": x.form, "sampled": sampled, "fanout": fanout}
        if matrix.order:
            target = self._buffer(f"{x.width} x {fanout} reordered", x.width, self._form, fanout)
            x = self._record(
                program.REORDER, x, target, order=matrix.order, steps=x.width, **fields
            )
        if matrix.form == BYTE_BLOCKS:
            words = matrix.steps * BLOCK_BYTES // 4
            target = self._buffer(f"{x.width} x {fanout} in levels", words, F32, fanout)
            x = self._record(program.QUANTISE, x, target, steps=matrix.steps, **fields)
        return x

    def _add(self, kind: int, source: Rows, hidden: Rows, **fields: int) -> Rows:
        """Only the first rank keeps `hidden` under its part, so that the sum has it once."""
        if self.options.ranks.index:
            self._record(program.EMBED, Rows(), hidden)
        self._record(kind, source, hidden, **fields)
        self._sum_over_ranks()
        return hidden

    def _sum_over_ranks(self) -> None:
        if self.options.ranks.count > 1:
            self.sums_at.append(len(self._ops))

    def _record_experts(
        self, kind: int, source: Rows, target: Rows, matrices: tuple[Packed, ...], fanout: int
    ) -> None:
        fields = {"first_expert": len(self._expert_ops), "panels": matrices[0].panels}
        self._record(program.EXPERTS, source, target, fanout=fanout, **fields)
        self._expert_ops += [_op(kind, source, target, **m._asdict()) for m in matrices]

    def _record(self, kind: int, source: Rows, target: Rows, **fields: int) -> Rows:
        self._ops.append(_op(kind, source, target, **fields))
        return target

    def _buffer(
        self, name: str, width: int, form: int = F32, fanout: int = 1, rows: int | None = None
    ) -> Rows:
        if name not in self.buffers:
            shape = (rows or self.options.max_num_batched_tokens * fanout, _padded(width))
            dtype = torch.float32 if form == F32 else torch.bfloat16
            self.buffers[name] = self.arena.zeros(*shape, dtype=dtype)
        return Rows(self.buffers[name].data_ptr(), self.buffers[name][0].nbytes, width, form)


def _op(kind: int, source: Rows, target: Rows, **fields: int) -> Op:
    places = source.address, source.row_bytes, target.address, target.row_bytes
    return Op(kind, *places, target.form, **fields)


def _padded(width: int) -> int:
    return width + -width % ROW_UNIT
