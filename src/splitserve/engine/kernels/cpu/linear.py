"""Embedding, RMS norm and linear layers.

A matrix is packed as [TILE_VECTORS][panel][step][LANES outputs][pairing]. A task so reads a few
stretches of memory from front to back, which a core does faster than one. Rows of activations are
zero-padded to whole panels.
"""

import numpy as np

from splitserve.engine.kernels.cpu.formats import (
    input_format,
    pairing,
    read_as,
    store_as,
    value_bytes,
)
from splitserve.engine.kernels.cpu.host import (
    HAS_BF16_DOT,
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
)
from splitserve.engine.kernels.cpu.jit import kernel
from splitserve.engine.kernels.cpu.program import (
    ADD_LINEAR,
    GATED_LINEAR,
    Model,
    Op,
    Step,
    first_row,
    row_count,
)
from splitserve.engine.kernels.cpu.simd import (
    LOG2_E,
    Vector,
    ceil_div,
    exp2,
    float32s,
    fma,
    int64s,
    keep_first,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from splitserve.engine.kernels.cpu.tile import Ahead, Left, Product, Right, multiply

# A task's inputs stay in the second-level cache from panel to panel. A slice of a panel is
# multiplied with every row while the next is prefetched. CPUs with the dot product have larger
# caches, and measure faster with more of both.
TASK_ROWS = (32 if HAS_BF16_DOT else 16) * TILE_ROWS
SLICE_BYTES = (96 if HAS_BF16_DOT else 24) << 10
_STREAM_AHEAD_BYTES = 2048  # weights that one tile alone reads are prefetched just in time
_OFFSETS_BYTES = 64
SCRATCH_BYTES = _OFFSETS_BYTES + TASK_ROWS * TILE_COLUMNS * 4


@kernel
def embed(op: Op, model: Model, token_id: int, row: int) -> None:
    panel, column = divmod(token_id, TILE_COLUMNS)
    vector, lane = divmod(column, LANES)
    table, pair = op.weights + (vector * op.panels + panel) * _strip_bytes(op), pairing(op.form)
    hidden = float32s(op.target + row * op.target_row_bytes)
    for step in range(op.steps):
        for i in range(pair):
            index = (step * LANES + lane) * pair + i
            hidden[step * pair + i] = read_as(op.form, table, index)
    for padding in range(model.hidden_size, op.target_row_bytes // 4):
        hidden[padding] = 0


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
    target, form = op.target + row * op.target_row_bytes, input_format(op.form)
    scale = inverse_rms(source, model.hidden_size, model.norm_eps)
    for i in range(0, model.hidden_size, LANES):
        store_as(form, target, i, load(source, i) * scale * load(op.weights, i), LANES)


@kernel
def _strip_bytes(op: Op) -> int:
    """Of one of a panel's vectors, through the whole depth."""
    return op.steps * pairing(op.form) * value_bytes(op.form) * LANES


@kernel
def linear_tasks(op: Op, step: Step) -> int:
    return ceil_div(row_count(op, step), TASK_ROWS) * op.panels


@kernel
def task_weights(op: Op, task: int) -> Ahead:
    return Ahead(op.weights + task % op.panels * _strip_bytes(op), op.panels * _strip_bytes(op), 0)


@kernel
def linear(op: Op, step: Step, task: int, next_weights: Ahead, scratch: int) -> None:
    """One panel times one share of the rows. The thread will read `next_weights` after it."""
    share, panel = divmod(task, op.panels)
    all_rows = row_count(op, step)
    shares = ceil_div(all_rows, TASK_ROWS)
    share_rows = ceil_div(all_rows, shares * TILE_ROWS) * TILE_ROWS
    first = first_row(op, step) + share * share_rows
    rows = min(share_rows, all_rows - share * share_rows)
    source = op.source + first * op.source_row_bytes
    target = op.target + first * op.target_row_bytes
    sums, row_bytes = target + panel * TILE_COLUMNS * 4, op.target_row_bytes
    if op.kind == GATED_LINEAR:
        sums, row_bytes = scratch + _OFFSETS_BYTES, TILE_COLUMNS * 4

    weights, vector_bytes, _ = task_weights(op, task)
    step_bytes = pairing(op.form) * value_bytes(op.form) * LANES
    input_step_bytes = pairing(op.form) * value_bytes(input_format(op.form))
    for column in range(TILE_VECTORS):
        int64s(scratch)[column] = column * vector_bytes
    tiles = ceil_div(rows, TILE_ROWS)
    slice_steps = ceil_div(op.steps, ceil_div(TILE_VECTORS * _strip_bytes(op), SLICE_BYTES))
    pace = ceil_div(step_bytes, tiles)  # spreads the next slice's reads over all of the tiles
    for start in range(0, op.steps, slice_steps):
        steps = min(slice_steps, op.steps - start)
        right = Right(op.form, weights + start * step_bytes, scratch, step_bytes, steps, steps)
        upcoming, apart = right.address + steps * step_bytes, vector_bytes
        if tiles == 1:
            upcoming = right.address + _STREAM_AHEAD_BYTES
        elif start + steps == op.steps:
            upcoming, apart, _ = next_weights
        adds = int(start > 0 or op.kind == ADD_LINEAR)
        row = 0
        for tile in range(tiles):
            count = ceil_div(rows - row, tiles - tile)
            inputs = source + row * op.source_row_bytes + start * input_step_bytes
            left = Left(inputs, op.source_row_bytes, count)
            product = Product(sums + row * row_bytes, row_bytes, LANES * 4, adds)
            multiply(product, left, right, Ahead(upcoming + tile * steps * pace, apart, pace))
            row += count

    if op.bias:
        for row in range(rows):
            _add_bias(sums + row * row_bytes, op.bias + panel * TILE_COLUMNS * 4)
    if op.kind == GATED_LINEAR:
        form = input_format(op.form)
        for row in range(rows):
            _gate(sums + row * row_bytes, form, target + row * op.target_row_bytes, panel)


@kernel
def _add_bias(sums: int, bias: int) -> None:
    for i in range(0, TILE_COLUMNS, LANES):
        store(sums, i, load(sums, i) + load(bias, i))


@kernel
def _gate(sums: int, form: int, target: int, panel: int) -> None:
    """A gated panel holds some gates in its first half, and their ups in its second."""
    half = TILE_COLUMNS // 2
    for i in range(0, half, LANES):
        gate = load(sums, i)
        decay = exp2(maximum(gate, splat(-87.0)) * splat(-LOG2_E))
        gated = gate / (splat(1.0) + decay) * load(sums, half + i)
        store_as(form, target, panel * half + i, gated, LANES)
