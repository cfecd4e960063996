"""Causal attention that reads the pool in place: one kernel for prefill and decode."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.engine.kernels.cuda.card import Card, await_inputs
from splitserve.engine.kernels.cuda.tiling import Tile, padded_dim
from splitserve.model_spec import ModelSpec

# Below every score but finite, so that a row which has seen no key yet gives 0 and not NaN.
NO_SCORE = tl.constexpr(-1e30)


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
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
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
    cache = pool + kv_head.to(tl.int64) * HEAD_STRIDE + layer * (2 * BLOCK_SIZE * DIM)
    positions = rows // GROUP + shift

    # An online softmax in base 2. Whole turns that every row sees need no mask.
    context = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    top, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    seen_by_all = tl.minimum(end_key, first_row // GROUP + shift + 1)
    edge = tl.maximum(first_key, seen_by_all // KEYS * KEYS)
    for start in tl.range(first_key, edge, KEYS):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        k, v = _fetch(cache, table, keys, None, dims, DIM, BLOCK_SIZE, BLOCK_STRIDE)
        scores = tl.dot(q, k.T, input_precision="ieee")
        context, top, total = _absorb(context, top, total, scores, v, SCALE)
    for start in tl.range(edge, end_key, KEYS, num_stages=1):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        k, v = _fetch(cache, table, keys, end_key, dims, DIM, BLOCK_SIZE, BLOCK_STRIDE)
        scores = tl.dot(q, k.T, input_precision="ieee")
        scores = tl.where(keys <= positions[:, None], scores, -float("inf"))
        context, top, total = _absorb(context, top, total, scores, v, SCALE)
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
            merged = _merge(partials, log_totals, first, splits, is_row, KV_HEADS, ROWS, PADDED_DIM)
            tl.store(target, merged, is_value)


@triton.jit
def _fetch(
    cache: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    end_key: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """K and V, each [keys, padded dim]. Slots from `end_key` on may hold NaN: they read as 0."""
    wanted = (dims < DIM)[None, :]
    if end_key is None:
        blocks = tl.load(table + keys // BLOCK_SIZE)
    else:
        blocks = tl.load(table + keys // BLOCK_SIZE, keys < end_key, 0)
        wanted &= (keys < end_key)[:, None]
    k = cache + (blocks.to(tl.int64) * BLOCK_STRIDE + keys % BLOCK_SIZE * DIM)[:, None] + dims
    return tl.load(k, wanted, 0.0), tl.load(k + BLOCK_SIZE * DIM, wanted, 0.0)


@triton.jit
def _absorb(
    context: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    v: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    weights, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
    context = tl.dot(weights.to(v.dtype), v, context * decay[:, None], input_precision="ieee")
    return context, new_top, total * decay + tl.sum(weights, 1)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    first: tl.tensor,
    splits: tl.tensor,
    is_row: tl.tensor,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """Weigh the splits in their own order, so that the result does not depend on who was last."""
    dims = tl.arange(0, PADDED_DIM)
    context = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    top, total = tl.full([ROWS, 1], NO_SCORE, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    AT_ONCE: tl.constexpr = 8 if ROWS == 16 else 1  # loads in flight, as registers allow
    for start in tl.range(0, splits, AT_ONCE, num_stages=1):
        for offset in tl.static_range(AT_ONCE):
            rows = (first + (start + offset) * KV_HEADS) * ROWS + tl.arange(0, ROWS)[:, None]
            wanted = is_row[:, None] & (start + offset < splits)
            # Other processors wrote these, so the loads go past this one's cache.
            log_total = tl.load(log_totals + rows, wanted, NO_SCORE, cache_modifier=".cg")
            partial = tl.load(partials + rows * PADDED_DIM + dims, wanted, 0, cache_modifier=".cg")
            new_top = tl.maximum(top, log_total)
            weight, decay = tl.exp2(log_total - new_top), tl.exp2(top - new_top)
            context = context * decay + partial * weight
            top, total = new_top, total * decay + weight
    return context / total
