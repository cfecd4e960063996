"""Causal attention that reads the pool in place: one kernel for prefill and decode."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card, await_inputs
from splitserve.backends.cuda.fp8 import from_fp8
from splitserve.backends.cuda.online_softmax import NO_SCORE, absorb, merge
from splitserve.backends.cuda.tiling import Tile, padded_dim
from splitserve.models.spec import ModelSpec

# In FP8, V's scales go into the softmax's weights. This keeps those above float16's subnormals.
V_BOOST = tl.constexpr(256.0)


class PagedAttention:
    """Runs the items of one tile size. See `tiling.py` for rows, tiles and items."""

    def __init__(self, spec: ModelSpec, tile: Tile, card: Card) -> None:
        self._spec, self._tile, self._card = spec, tile, card
        programs = tile.full_items * spec.kv_heads
        self._partials = torch.empty(
            programs, tile.rows, padded_dim(spec.head_dim), device=card.device
        )
        self._log_totals = torch.empty(programs, tile.rows, device=card.device)
        self._arrivals = torch.zeros(programs, dtype=torch.int32, device=card.device)

    def __call__(
        self, out: Tensor, qkv: Tensor, pool: Tensor, layer: int, items: Tensor, tables: Tensor
    ) -> None:
        """Write the items' rows of `out`. The step's keys and values are in the pool already."""
        if not len(items):
            return
        spec, tile = self._spec, self._tile
        _attend[(len(items) * spec.kv_heads,)](
            out,
            qkv,
            pool,
            layer,
            items,
            tables,
            self._partials,
            self._log_totals,
            self._arrivals,
            SCALE=math.log2(math.e) / math.sqrt(spec.head_dim),
            KV_HEADS=spec.kv_heads,
            GROUP=spec.heads // spec.kv_heads,
            DIM=spec.head_dim,
            PADDED_DIM=padded_dim(spec.head_dim),
            BLOCK_SIZE=pool.shape[4],
            BLOCK_STRIDE=pool.stride(0),
            HEAD_STRIDE=pool.stride(1),
            PLANE_STRIDE=pool.stride(3),
            WINDOW=spec.window(layer) or 0,
            HAS_FP8=self._card.has_fp8,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            # With the conversions from FP8, the limit would push the inner loop's values to memory.
            maxnreg=None if pool.dtype == torch.uint8 else tile.registers,
            **self._card.early_launch,
        )


@triton.jit(do_not_specialize=["layer"])
def _attend(
    out: tl.tensor,  # [tokens, heads, dim]
    qkv: tl.tensor,  # [tokens, heads + 2 * kv_heads, dim]
    pool: tl.tensor,
    layer: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    partials: tl.tensor,  # [program, row, padded dim]: the result over one split's keys
    log_totals: tl.tensor,  # [program, row]: log2 of that split's softmax denominator
    arrivals: tl.tensor,  # [program]: finished splits of a tile; zero between launches
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PLANE_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    kv_head = program % KV_HEADS
    item = items + program // KV_HEADS * 8
    first_row, end_row, shift = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    table = tables + tl.load(item + 3)
    first_key, end_key = tl.load(item + 4), tl.load(item + 5)
    split, splits = tl.load(item + 6), tl.load(item + 7)
    await_inputs(EARLY)
    if splits == 0:
        return

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    tokens, heads = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    is_row = rows < end_row
    is_value = is_row[:, None] & (dims < DIM)
    q_offsets = (tokens * (GROUP + 2) * KV_HEADS + heads) * DIM
    q = tl.load(qkv + q_offsets[:, None] + dims, is_value, 0.0)
    cache = pool + kv_head.to(tl.int64) * HEAD_STRIDE + layer * (2 * PLANE_STRIDE)
    positions = rows // GROUP + shift
    first_position, last_position = first_row // GROUP + shift, (end_row - 1) // GROUP + shift
    begin = first_key
    if WINDOW:
        # The items were cut for a whole context. Here their splits share the window's turns.
        first_seen = tl.maximum(first_position - WINDOW + 1, 0)
        skipped = first_seen // KEYS
        turns = last_position // KEYS + 1 - skipped
        first_key = (skipped + turns * split // splits) * KEYS
        end_key = tl.minimum((skipped + turns * (split + 1) // splits) * KEYS, last_position + 1)
        begin = tl.cdiv(tl.maximum(last_position - WINDOW + 1, first_key), KEYS) * KEYS
    edge = tl.maximum(first_key, tl.minimum(end_key, first_position + 1) // KEYS * KEYS)
    begin = tl.minimum(begin, edge)

    # Every row sees the turns from `begin` to `edge`: no mask there.
    context = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    top, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    for start in tl.range(begin, edge, KEYS):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        is_key = tl.full([KEYS], True, tl.int1)
        scores, v, v_scales = _score(
            q, cache, table, keys, is_key, DIM, BLOCK_SIZE, BLOCK_STRIDE, PLANE_STRIDE, HAS_FP8
        )
        context, top, total = absorb(context, top, total, scores, v, v_scales, SCALE)
    for turn in tl.range(edge - (begin - first_key), end_key, KEYS, num_stages=1):
        start = tl.where(turn < edge, turn - (edge - begin), turn) if WINDOW else turn
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        is_key = keys < end_key
        if WINDOW:
            is_key &= keys >= first_seen
        scores, v, v_scales = _score(
            q, cache, table, keys, is_key, DIM, BLOCK_SIZE, BLOCK_STRIDE, PLANE_STRIDE, HAS_FP8
        )
        is_seen = keys <= positions[:, None]
        if WINDOW:
            is_seen &= keys > positions[:, None] - WINDOW
        scores = tl.where(is_seen, scores, -float("inf"))
        context, top, total = absorb(context, top, total, scores, v, v_scales, SCALE)
    if pool.dtype.element_ty == tl.uint8:
        context *= 1 / V_BOOST
    total = tl.maximum(total, 1e-30)
    context *= (1 / total)[:, None]

    target = out + ((tokens * GROUP * KV_HEADS + heads) * DIM)[:, None] + dims
    if splits == 1:
        tl.store(target, context, is_value)
    else:
        scratch_rows = program * ROWS + tl.arange(0, ROWS)
        tl.store(partials + scratch_rows[:, None] * PADDED_DIM + dims, context, is_row[:, None])
        tl.store(log_totals + scratch_rows, top + tl.log2(total), is_row)
        # The last split to finish merges them all, which saves a launch in every layer.
        first = program - split * KV_HEADS
        tl.debug_barrier()
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals + first, 0)
            merged = merge(partials, log_totals, first, splits, is_row, KV_HEADS, ROWS, PADDED_DIM)
            tl.store(target, merged, is_value)


@triton.jit
def _score(
    q: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    is_key: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PLANE_STRIDE: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores [rows, keys], V [keys, padded dim], and what V's rows are to be scaled by.

    Slots past the context may hold NaN, and those before a window have no block: both read as 0.
    """
    dims = tl.arange(0, q.shape[1])
    planes = cache + tl.load(table + keys // BLOCK_SIZE, is_key, 0).to(tl.int64) * BLOCK_STRIDE
    source = (planes + keys % BLOCK_SIZE * DIM)[:, None] + dims
    wanted = is_key[:, None] & (dims < DIM)
    k, v = tl.load(source, wanted, 0), tl.load(source + PLANE_STRIDE, wanted, 0)
    if cache.dtype.element_ty == tl.uint8:
        scales = (planes + BLOCK_SIZE * DIM).to(tl.pointer_type(tl.float32)) + keys % BLOCK_SIZE
        scores = tl.dot(q, from_fp8(k, q.dtype, HAS_FP8).T, input_precision="ieee")
        scores *= tl.load(scales, is_key, 0.0)[None, :]
        v = from_fp8(v, q.dtype, HAS_FP8)
        v_scales = tl.load(scales + PLANE_STRIDE // 4, is_key, 0.0) * V_BOOST
    else:
        scores = tl.dot(q, k.T, input_precision="ieee")
        v_scales = tl.full(keys.shape, 1, tl.float32)
    return scores, v, v_scales
