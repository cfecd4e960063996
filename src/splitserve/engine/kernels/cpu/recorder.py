"""`Kernels` for the CPU: packs the weights, and writes each operation down for `replay`."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from splitserve.engine.kernels.cpu import program
from splitserve.engine.kernels.cpu.formats import (
    F32,
    FORMATS,
    PLAIN_FORMATS,
    input_format,
    native_format,
    pairing,
    value_bytes,
)
from splitserve.engine.kernels.cpu.host import LANES, TILE_COLUMNS, TILE_VECTORS
from splitserve.engine.kernels.cpu.memory import Arena
from splitserve.engine.kernels.cpu.program import OP_RECORD, Op
from splitserve.engine.runner import RunnerOptions
from splitserve.model_spec import ModelSpec


class Rows(NamedTuple):
    address: int
    row_bytes: int


class Packed(NamedTuple):
    """The fields of an `Op` that describe its matrix."""

    weights: int
    form: int
    panels: int
    steps: int
    bias: int


class Recorder:
    """Ops run one after another, so every layer reuses the same few buffers."""

    def __init__(self, spec: ModelSpec, options: RunnerOptions) -> None:
        self.spec = spec
        self.options = options
        self.arena = Arena()
        self.buffers: dict[str, torch.Tensor] = {}
        self._ops: list[Op] = []
        self._form = native_format(options.dtype)
        # Values are paired across tokens, which a block of one token cannot do.
        self.kv_form = self._form if options.block_size > 1 else PLAIN_FORMATS[options.dtype]

    def vector(self, weight: torch.Tensor) -> Rows:
        stored = self.arena.zeros(_padded(len(weight)))
        stored[: len(weight)] = weight
        return Rows(stored.data_ptr(), 0)

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Packed:
        dtype, form = self.options.dtype, self._form
        if dtype == torch.float32 and PLAIN_FORMATS[weight.dtype] in FORMATS:
            dtype, form = weight.dtype, PLAIN_FORMATS[weight.dtype]  # 16 bits widen exactly
        pair = pairing(form)
        rows = _padded_matrix(weight, TILE_COLUMNS, pair).to(dtype).contiguous()
        steps = rows.view(torch.int32) if pair == 2 else rows
        strips = steps.unflatten(0, (-1, TILE_VECTORS, LANES)).permute(1, 0, 3, 2)
        stored = self.arena.zeros(*strips.shape, dtype=strips.dtype).copy_(strips)
        bias_address = 0 if bias is None else self.vector(bias).address
        return Packed(stored.data_ptr(), form, stored.shape[1], stored.shape[2], bias_address)

    def gated_matrix(self, gate: torch.Tensor, up: torch.Tensor) -> Packed:
        half = TILE_COLUMNS // 2
        halves = [_padded_matrix(w, half, 1).unflatten(0, (-1, half)) for w in (gate, up)]
        return self.matrix(torch.cat(halves, dim=1).flatten(0, 1), None)

    def embed(self, table: Packed, step: None) -> Rows:
        hidden = self._buffer("hidden", self.spec.hidden_size)
        return self._record(program.EMBED, Rows(0, 0), hidden, **table._asdict())

    def norm_linear(self, hidden: Rows, norm: Rows, matrix: Packed) -> Rows:
        qkv = self._buffer("qkv", matrix.panels * TILE_COLUMNS)
        return self._record(program.LINEAR, self._norm(hidden, norm), qkv, **matrix._asdict())

    def attend(
        self, qkv: Rows, q_norm: Rows | None, k_norm: Rows | None, layer: int, step: None
    ) -> Rows:
        spec = self.spec
        rows = self.options.max_num_batched_tokens * spec.heads
        queries = self._buffer("queries", spec.head_dim, input_format(self.kv_form), rows)
        norms = {"q_norm": q_norm.address, "k_norm": k_norm.address} if q_norm and k_norm else {}
        self._record(program.STORE_KV, qkv, queries, layer=layer, **norms)
        context = self._buffer("context", spec.heads * spec.head_dim, input_format(self._form))
        return self._record(program.ATTEND, queries, context, layer=layer, form=self._form)

    def add_linear(self, hidden: Rows, x: Rows, matrix: Packed) -> Rows:
        return self._record(program.ADD_LINEAR, x, hidden, **matrix._asdict())

    def norm_gated(self, hidden: Rows, norm: Rows, gate_up: Packed) -> Rows:
        gated = self._buffer("gated", self.spec.intermediate_size, input_format(self._form))
        normed = self._norm(hidden, norm)
        return self._record(program.GATED_LINEAR, normed, gated, **gate_up._asdict())

    def logits(self, hidden: Rows, norm: Rows, head: Packed, step: None) -> Rows:
        logits = self._buffer("logits", self.spec.vocab_size, F32, self.options.max_samples)
        normed = self._norm(hidden, norm, sampled=True)
        return self._record(program.LINEAR, normed, logits, sampled=True, **head._asdict())

    def finish(self, logits: Rows) -> NDArray[Any]:
        """End the recording with a draw from `logits`, and give the table."""
        self._record(program.SAMPLE, logits, Rows(0, 0), sampled=True)
        table = np.array(self._ops, OP_RECORD)
        last_store = np.flatnonzero(table["kind"] == program.STORE_KV)[-1]
        table["trailing"][last_store + 1 :] = True
        linears = np.flatnonzero(table["kind"] >= program.LINEAR)
        following = np.searchsorted(linears, np.arange(len(table)), side="right")
        table["next_linear"] = linears[following % len(linears)]
        return table

    def _norm(self, hidden: Rows, norm: Rows, sampled: bool = False) -> Rows:
        normed = self._buffer("normed", self.spec.hidden_size, input_format(self._form))
        fields = {"weights": norm.address, "form": self._form, "sampled": sampled}
        return self._record(program.NORM, hidden, normed, **fields)

    def _record(self, kind: int, source: Rows, target: Rows, **fields: int) -> Rows:
        self._ops.append(Op(kind, *source, *target, **fields))
        return target

    def _buffer(self, name: str, width: int, form: int = F32, rows: int | None = None) -> Rows:
        if name not in self.buffers:
            shape = (rows or self.options.max_num_batched_tokens, _padded(width))
            dtype = torch.float32 if form == F32 else torch.bfloat16
            self.buffers[name] = self.arena.zeros(*shape, dtype=dtype)
        return Rows(self.buffers[name].data_ptr(), _padded(width) * value_bytes(form))


def _padded(width: int) -> int:
    return width + -width % TILE_COLUMNS


def _padded_matrix(weight: torch.Tensor, row_unit: int, column_unit: int) -> torch.Tensor:
    rows, columns = -weight.shape[0] % row_unit, -weight.shape[1] % column_unit
    return F.pad(weight, (0, columns, 0, rows)) if rows or columns else weight
