"""Linear layers, on the matrices that `packing` lays out."""

from splitserve.backends.cpu.byte_tile import Bytes, multiply_bytes
from splitserve.backends.cpu.formats import BLOCK, BYTE_BLOCKS, store_as
from splitserve.backends.cpu.host import (
    HAS_AVX512_BF16,
    LANES,
    LINE_BYTES,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
)
from splitserve.backends.cpu.jit import kernel
from splitserve.backends.cpu.program import (
    ADD_LINEAR,
    GATED_LINEAR,
    Op,
    Step,
    first_row,
    row_count,
)
from splitserve.backends.cpu.quantised_row import multiply_row
from splitserve.backends.cpu.simd import (
    LOG2_E,
    ceil_div,
    exp2,
    int64s,
    load,
    maximum,
    prefetch,
    splat,
    store,
)
from splitserve.backends.cpu.tile import Ahead, Left, Product, Right, multiply
from splitserve.backends.cpu.widening import WIDENED_BYTES, panel_scales, widen_slice

# A task's inputs stay in the second-level cache from panel to panel. CPUs with AVX-512's
# bfloat16 have larger caches, and measure faster with more.
TASK_ROWS = (32 if HAS_AVX512_BF16 else 16) * TILE_ROWS
_STREAM_AHEAD_BYTES = 2048  # weights that one tile alone reads are prefetched just in time
_ROW_BYTES = TILE_COLUMNS * 4  # of a panel
_NO_BYTES = Bytes(0, 0, 0, 0, 0, 0, 0)

# A thread's scratch memory starts with a `Right`'s offsets.
_WIDENED = 64
_SUMS = _WIDENED + WIDENED_BYTES
SCRATCH_BYTES = _SUMS + TASK_ROWS * _ROW_BYTES


@kernel
def linear_tasks(op: Op, step: Step) -> int:
    return ceil_div(row_count(op, step), TASK_ROWS) * op.panels


@kernel
def task_weights(op: Op, task: int) -> Ahead:
    strip_bytes = op.steps * op.step_bytes
    return Ahead(op.weights + task % op.panels * strip_bytes, op.panels * strip_bytes, 0)


@kernel
def task_rows(op: Op, step: Step, task: int) -> tuple[int, int]:
    """The first of its share of the rows, and how many."""
    share, all_rows = task // op.panels, row_count(op, step)
    shares = ceil_div(all_rows, TASK_ROWS)
    share_rows = ceil_div(all_rows, shares * TILE_ROWS) * TILE_ROWS
    return first_row(op, step) + share * share_rows, min(share_rows, all_rows - share * share_rows)


@kernel
def linear(op: Op, task: int, first: int, rows: int, next_weights: Ahead, scratch: int) -> None:
    """One panel times those rows. The thread will read `next_weights` after it."""
    panel, target = task % op.panels, op.target + first * op.target_row_bytes
    sums = Product(target + panel * _ROW_BYTES, op.target_row_bytes, LANES * 4, 0)
    if op.kind == GATED_LINEAR:
        sums = Product(scratch + _SUMS, _ROW_BYTES, LANES * 4, 0)
    if op.coding:
        for line in range(panel_scales(op, panel + 1), panel_scales(op, panel + 2), LINE_BYTES):
            prefetch(line)
    inputs = Left(op.source + first * op.source_row_bytes, op.source_row_bytes, rows)
    for start in range(0, op.steps, op.slice_steps):
        _multiply_slice(op, panel, start, inputs, sums, next_weights, scratch)

    if op.bias:
        for row in range(rows):
            _add_bias(sums.address + row * sums.row_bytes, op.bias + panel * _ROW_BYTES)
    if op.kind == GATED_LINEAR:
        for row in range(rows):
            gated = target + row * op.target_row_bytes
            _gate(sums.address + row * sums.row_bytes, op.target_form, gated, panel)


@kernel
def _multiply_slice(
    op: Op, panel: int, start: int, inputs: Left, sums: Product, next_weights: Ahead, scratch: int
) -> None:
    weights, vector_bytes, _ = task_weights(op, panel)
    steps, address = min(op.slice_steps, op.steps - start), weights + start * op.step_bytes
    adds = int(start > 0 or op.kind == ADD_LINEAR)
    if op.coding and op.form != BYTE_BLOCKS and inputs.rows == 1:
        product = Product(sums.address, sums.row_bytes, LANES * 4, adds)
        multiply_row(op, weights, panel, start, steps, inputs.address, product, scratch + _WIDENED)
        return
    tiles = ceil_div(inputs.rows, TILE_ROWS)
    pace = ceil_div(op.step_bytes, tiles)  # spreads the next slice's reads over all of the tiles
    upcoming, apart = address + steps * op.step_bytes, vector_bytes
    if tiles == 1:
        upcoming = address + _STREAM_AHEAD_BYTES
    elif start + steps == op.steps:
        upcoming, apart, _ = next_weights

    right, blocks = Right(op.form, address, scratch, op.step_bytes, steps, steps), _NO_BYTES
    if op.form == BYTE_BLOCKS:
        group, in_group = divmod(start, op.group // BLOCK)
        scales = panel_scales(op, panel) + group * _ROW_BYTES
        blocks = Bytes(op.coding, address, vector_bytes, steps, scales, op.group // BLOCK, in_group)
    elif op.coding:
        widen_slice(op, weights, panel, start, steps, scratch + _WIDENED)
        right = Right(op.form, scratch + _WIDENED, scratch, _ROW_BYTES, steps, steps)
        vector_bytes = LANES * 4
    for column in range(TILE_VECTORS):
        int64s(scratch)[column] = column * vector_bytes

    row = 0
    for tile in range(tiles):
        count = ceil_div(inputs.rows - row, tiles - tile)
        source = inputs.address + row * inputs.row_bytes + start * op.input_step_bytes
        left = Left(source, inputs.row_bytes, count)
        product = Product(sums.address + row * sums.row_bytes, sums.row_bytes, LANES * 4, adds)
        ahead = Ahead(upcoming + tile * steps * pace, apart, pace)
        if op.form == BYTE_BLOCKS:
            multiply_bytes(product, left, blocks, ahead)
        else:
            multiply(product, left, right, ahead)
        row += count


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
