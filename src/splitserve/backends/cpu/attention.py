"""Causal attention over the pool, in place, as two matrix products around an online softmax.

The context is cut into spans at fixed positions, and a hidden key's weight is exactly 0, so a
query gets the same bits in a prefill chunk as in a decode step. Lanes past the end of the
context or of a head may be computed from any bytes, and are dropped before they meet another.
The blocks before a window may have been freed, so their table entries are never read.
"""

import numpy as np

from splitserve.backends.cpu.formats import I8, input_format, pairing, store_as, value_bytes
from splitserve.backends.cpu.host import (
    LANES,
    LINE_BYTES,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
)
from splitserve.backends.cpu.jit import kernel
from splitserve.backends.cpu.kv_store import key_plane, plane_bytes, plane_scales
from splitserve.backends.cpu.program import Model, Op, Step, first_row
from splitserve.backends.cpu.simd import (
    LOG2_E,
    ceil_div,
    exp2,
    float32s,
    int64s,
    lane_max,
    lane_sum,
    load,
    maximum,
    prefetch,
    splat,
    store,
)
from splitserve.backends.cpu.tile import Ahead, Left, Product, Right, multiply

SPAN = 256  # keys; a multiple of every block size
TASK_QUERIES = 16 * TILE_ROWS  # share each span while it is in the cache

# A thread's scratch memory, in bytes from its start.
_SCORE_ROW_BYTES = (SPAN + TILE_COLUMNS) * 4
_SCORES = 0  # float32 [TILE_ROWS, SPAN]
_WEIGHTS = _SCORES + TILE_ROWS * _SCORE_ROW_BYTES  # their exponentials, as a product's input
_KEYS = _WEIGHTS + TILE_ROWS * _SCORE_ROW_BYTES  # int64: where each vector of keys starts
_VALUES = _KEYS + SPAN * 8  # int64 [blocks, TILE_VECTORS]
_KEY_SCALES = _VALUES + SPAN * TILE_VECTORS * 8  # float32 [SPAN], for 8-bit KV
_VALUE_SCALES = _KEY_SCALES + _SCORE_ROW_BYTES
_STATES = _VALUE_SCALES + _SCORE_ROW_BYTES  # one for each query
# A query's state, in float32s: its peak score, its sum of weights by lane, its sum of values.
_PEAK, _TOTAL, _OUTPUT = 0, LANES, 2 * LANES
# Below every score but finite, so that a query that has seen no key yet gets weights of 0, not NaN.
_NO_SCORE = -1e30


def run_tokens(group: int) -> int:
    """The most tokens of a sequence that one task takes."""
    return max(1, TASK_QUERIES // group)


def scratch_bytes(group: int, head_dim: int) -> int:
    return _STATES + run_tokens(group) * group * _state_bytes(head_dim)


@kernel
def _state_bytes(head_dim: int) -> int:
    return (_OUTPUT + ceil_div(head_dim, TILE_COLUMNS) * TILE_COLUMNS) * 4


@kernel
def attend(op: Op, model: Model, step: Step, task: int, scratch: int) -> None:
    """One KV head, for one run of a sequence's tokens."""
    head, run = divmod(task, len(step.query_runs))
    token, tokens, table = step.query_runs[run, 0], step.query_runs[run, 1], step.query_runs[run, 2]
    if token + tokens <= first_row(op, step):
        return
    group, dim, position = model.group, model.head_dim, step.positions[token]
    queries = op.source + (head * len(step.positions) + token) * group * op.source_row_bytes
    rows, states, state_bytes = tokens * group, scratch + _STATES, _state_bytes(dim)
    scale = LOG2_E / np.sqrt(dim)
    for row in range(rows):
        store(states + row * state_bytes, _PEAK, splat(_NO_SCORE))
        for i in range(_TOTAL, state_bytes // 4, LANES):
            store(states + row * state_bytes, i, splat(0.0))

    first_key = max(0, position + 1 - op.window)
    for start in range(first_key // SPAN * SPAN, position + tokens, SPAN):
        blocks = step.block_tables[table + start // model.block_size :]
        hidden = max(0, first_key - start) // model.block_size
        span_keys = min(SPAN, position + tokens - start)
        _locate(model, blocks, hidden, head, op.layer, span_keys, scratch)
        for first in range(max(0, start - position) * group, rows, TILE_ROWS):
            count = min(TILE_ROWS, rows - first)
            keys = min(SPAN, position + (first + count - 1) // group + 1 - start)
            left = Left(queries + first * op.source_row_bytes, op.source_row_bytes, count)
            _score(model, left, keys, scratch)
            for row in range(count):
                visible = position + (first + row) // group + 1 - start
                state = states + (first + row) * state_bytes
                scores = scratch + _SCORES + row * _SCORE_ROW_BYTES
                _mask(model, scores, visible - op.window, visible, keys, scratch)
                _soften(model, scores, keys, scale, state, scratch)
            _mix(model, count, hidden, keys, states + first * state_bytes, scratch)

    for row in range(rows):
        state = states + row * state_bytes
        target = op.target + (token + row // group) * op.target_row_bytes
        column = (head * group + row % group) * dim
        inverse = splat(1 / lane_sum(load(state, _TOTAL)))
        for i in range(0, dim, LANES):
            context = load(state, _OUTPUT + i) * inverse
            store_as(op.target_form, target, column + i, context, dim - i)


@kernel
def _locate(
    model: Model, blocks: np.ndarray, hidden: int, head: int, layer: int, keys: int, scratch: int
) -> None:
    """List where the span's vectors are, and bring them into the cache.

    The block after the `hidden` ones stands in for them: their scores are masked.
    """
    key_starts, value_starts = int64s(scratch + _KEYS), int64s(scratch + _VALUES)
    unit_bytes = pairing(model.kv_form) * value_bytes(model.kv_form)
    vectors = 0
    for block in range(ceil_div(keys, model.block_size)):
        plane = key_plane(model, blocks[max(block, hidden)], head, layer)
        for offset in range(0, model.block_size, LANES):
            key_starts[vectors] = plane + offset * unit_bytes
            vectors += 1
        for column in range(TILE_VECTORS):
            start = plane + plane_bytes(model) + column * LANES * unit_bytes
            value_starts[block * TILE_VECTORS + column] = start
        for line in range(0, 2 * plane_bytes(model), LINE_BYTES):
            prefetch(plane + line)
    for spare in range(vectors, ceil_div(vectors, TILE_VECTORS) * TILE_VECTORS):
        key_starts[spare] = key_starts[0]
    if model.kv_form == I8:
        for first in range(0, keys, min(LANES, model.block_size)):
            block, offset = divmod(first, model.block_size)
            scales = plane_scales(model, key_plane(model, blocks[max(block, hidden)], head, layer))
            store(scratch + _KEY_SCALES, first, load(scales, offset))
            store(scratch + _VALUE_SCALES, first, load(scales + plane_bytes(model), offset))
        store(scratch + _VALUE_SCALES, keys, splat(0.0))


@kernel
def _score(model: Model, queries: Left, keys: int, scratch: int) -> None:
    form, vector_keys = model.kv_form, min(LANES, model.block_size)
    steps = model.head_dim // pairing(form)
    step_bytes = model.block_size * pairing(form) * value_bytes(form)
    for vector in range(0, ceil_div(keys, vector_keys), TILE_VECTORS):
        scores = scratch + _SCORES + vector * vector_keys * 4
        right = Right(form, 0, scratch + _KEYS + vector * 8, step_bytes, steps, steps)
        product = Product(scores, _SCORE_ROW_BYTES, vector_keys * 4, 0)
        multiply(product, queries, right, Ahead(scratch, 0, 0))


@kernel
def _mask(model: Model, scores: int, first: int, end: int, keys: int, scratch: int) -> None:
    """Hide all but the keys from `first` to `end`, and apply the scales of 8-bit keys."""
    if model.kv_form == I8:
        for i in range(0, keys, LANES):
            store(scores, i, load(scores, i) * load(scratch + _KEY_SCALES, i))
    for i in range(min(first, keys)):
        float32s(scores)[i] = -np.inf
    for i in range(min(end, keys), ceil_div(keys, LANES) * LANES, LANES):
        store(scores, i, splat(-np.inf))


@kernel
def _soften(model: Model, scores: int, keys: int, scale: float, state: int, scratch: int) -> None:
    """Turn a query's scores into weights, and rescale its state if they hold a new peak."""
    form = input_format(model.kv_form)
    peaks = load(state, _PEAK)
    for i in range(0, keys, LANES):
        peaks = maximum(peaks, load(scores, i))
    peak = lane_max(peaks)
    if peak > float32s(state)[_PEAK]:
        decay = exp2((load(state, _PEAK) - splat(peak)) * splat(scale))
        store(state, _PEAK, splat(peak))
        for i in range(_TOTAL, _OUTPUT + model.head_dim, LANES):
            store(state, i, load(state, i) * decay)
    total = load(state, _TOTAL)
    for i in range(0, keys, LANES):
        weights = exp2((load(scores, i) - splat(peak)) * splat(scale))
        total = total + weights
        if model.kv_form == I8:
            weights = weights * load(scratch + _VALUE_SCALES, i)
        store_as(form, scores - _SCORES + _WEIGHTS, i, weights, LANES)
    store(state, _TOTAL, total)


@kernel
def _mix(model: Model, rows: int, hidden: int, keys: int, states: int, scratch: int) -> None:
    """The `hidden` blocks are left out, since a weight of 0 would not cancel a NaN."""
    form, pair, first = model.kv_form, pairing(model.kv_form), hidden * model.block_size
    unit_bytes, steps = pair * value_bytes(form), ceil_div(keys - first, pair)
    step_bytes, block_steps = model.head_dim * unit_bytes, model.block_size // pair
    weights = Left(
        scratch + _WEIGHTS + first * value_bytes(input_format(form)), _SCORE_ROW_BYTES, rows
    )
    values = scratch + _VALUES + hidden * TILE_VECTORS * 8
    for i in range(0, model.head_dim, TILE_COLUMNS):
        right = Right(form, i * unit_bytes, values, step_bytes, block_steps, steps)
        product = Product(states + (_OUTPUT + i) * 4, _state_bytes(model.head_dim), LANES * 4, 1)
        multiply(product, weights, right, Ahead(scratch, 0, 0))
