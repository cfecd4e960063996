"""What makes a linear layer's input, row by row."""

import numpy as np

from splitserve.backends.cpu.formats import F32, ROW_UNIT, load_as, pairing, store_as
from splitserve.backends.cpu.host import LANES, TILE_COLUMNS
from splitserve.backends.cpu.jit import kernel
from splitserve.backends.cpu.program import Model, Op, Step
from splitserve.backends.cpu.simd import (
    Vector,
    first_lane,
    float32s,
    fma,
    int32s,
    keep_first,
    lane_sum,
    load,
    splat,
)
from splitserve.backends.cpu.widening import panel_scales, widen


@kernel
def embed(op: Op, model: Model, token_id: int, row: int, scratch: int) -> None:
    """With no table it clears the row."""
    panel, column = divmod(token_id, TILE_COLUMNS)
    vector, lane = divmod(column, LANES)
    table, pair = op.weights + (vector * op.panels + panel) * op.steps * op.step_bytes, 1
    hidden, form = float32s(op.target + row * op.target_row_bytes), F32
    if op.coding:
        scales, depth = panel_scales(op, panel) + vector * LANES * 4, op.steps * pairing(op.form)
        widen(op, F32, table, scales, 0, depth, scratch, LANES * 4)
        table = scratch
    else:
        form, pair = op.form, pairing(op.form)
    width = model.hidden_size if op.weights else 0
    for step in range((width + pair - 1) // pair):
        for i in range(pair):
            index = (step * LANES + lane) * pair + i
            hidden[step * pair + i] = first_lane(load_as(form, table, index))
    for padding in range(width, op.target_row_bytes // 4):
        hidden[padding] = 0


def scratch_bytes(hidden_size: int) -> int:
    return (hidden_size + ROW_UNIT) * LANES * 4


@kernel
def inverse_rms(source: int, width: int, eps: float) -> Vector:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        x = keep_first(load(source, i), width - i)
        squares = fma(x, x, squares)
    return splat(1 / np.sqrt(lane_sum(squares) / width + eps))


@kernel
def norm(op: Op, model: Model, step: Step, row: int) -> None:
    source = op.source + (step.sample_rows[row] if op.sampled else row) * op.source_row_bytes
    target, form = op.target + row * op.target_row_bytes, op.target_form
    scale = inverse_rms(source, model.hidden_size, model.norm_eps)
    for i in range(0, model.hidden_size, LANES):
        store_as(form, target, i, load(source, i) * scale * load(op.weights, i), LANES)


@kernel
def reorder(op: Op, row: int) -> None:
    source, target = op.source + row * op.source_row_bytes, op.target + row * op.target_row_bytes
    for i in range(op.steps):
        store_as(op.form, target, i, load_as(op.form, source, int32s(op.order)[i]), 1)


@kernel
def copy(op: Op, model: Model, row: int) -> None:
    source, target = op.source + row * op.source_row_bytes, op.target + row * op.target_row_bytes
    for i in range(0, model.hidden_size, LANES):
        store_as(F32, target, i, load(source, i), min(LANES, model.hidden_size - i))


@kernel
def spread(op: Op, model: Model, row: int) -> None:
    """Put the logits of a part of the vocabulary in their places in the whole."""
    source, target = op.source + row * op.source_row_bytes, op.target + row * op.target_row_bytes
    for i in range(0, model.vocab_size, LANES):
        store_as(F32, target, i, splat(-np.inf), LANES)
    for i in range(op.steps):
        float32s(target)[int32s(op.order)[i]] = float32s(source)[i]
