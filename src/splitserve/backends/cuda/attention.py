"""Causal attention that reads the pool in place: one kernel for prefill and decode."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card, await_inputs
from splitserve.backends.cuda.online_softmax import NO_SCORE, absorb, merge
from splitserve.backends.cuda.planes import V_BOOST, load_rows, score_keys
from splitserve.backends.cuda.tiling import HeadShape, Tile, padded_dim

LOG2_E = tl.constexpr(math.log2(math.e))


class Scoring(NamedTuple):
    """Which keys a layer's queries see, and how they weigh them. See `CacheStep`."""

    scale: float
    window: int = 0
    is_chunked: bool = False
    sinks: Tensor | None = None  # [heads]
    softcap: float | None = None
    selected: Tensor | None = None  # [tokens, count]; its items come from `Tiling.plan_selected`


class PagedAttention:
    """Runs the items of one tile size. See `tiling.py` for rows, tiles and items."""

    def __init__(self, shape: HeadShape, block_size: int, tile: Tile, card: Card) -> None:
        self._shape, self._block_size, self._tile, self._card = shape, block_size, tile, card
        programs = tile.full_items * shape.kv_heads
        self._partials = torch.empty(
            programs, tile.rows, padded_dim(shape.value_dim), device=card.device
        )
        self._log_totals = torch.empty(programs, tile.rows, device=card.device)
        self._arrivals = torch.zeros(programs, dtype=torch.int32, device=card.device)

    def __call__(
        self,
        out: Tensor,  # [tokens, heads, value_dim]
        query: Tensor,  # [tokens, ...]: each token's row starts with its heads
        cache: Tensor,  # [blocks, kv_heads, ...]: the layer's planes
        items: Tensor,
        tables: Tensor,
        scoring: Scoring,
    ) -> None:
        """Write the items' rows of `out`. The step's keys and values are in the pool already."""
        if not len(items):
            return
        shape, tile = self._shape, self._tile
        _attend[(len(items) * shape.kv_heads,)](
            out,
            query,
            cache,
            items,
            tables,
            scoring.sinks,
            scoring.selected,
            0 if scoring.selected is None else scoring.selected.stride(0),
            self._partials,
            self._log_totals,
            self._arrivals,
            SCALE=(scoring.softcap or scoring.scale) * LOG2_E.value,
            CAP_SCALE=scoring.scale / scoring.softcap if scoring.softcap else 0,
            WINDOW=scoring.window,
            IS_CHUNKED=scoring.is_chunked,
            KV_HEADS=shape.kv_heads,
            GROUP=shape.group,
            KEY_DIM=shape.key_dim,
            VALUE_DIM=shape.value_dim,
            PADDED_KEY=padded_dim(shape.key_dim - shape.rope_dim),
            PADDED_ROPE=shape.rope_dim and padded_dim(shape.rope_dim),
            PADDED_VALUE=padded_dim(shape.value_dim),
            IS_LATENT=shape.is_latent,
            QUERY_STRIDE=query.stride(0),
            BLOCK_SIZE=self._block_size,
            BLOCK_STRIDE=cache.stride(0),
            HEAD_STRIDE=cache.stride(1),
            HAS_FP8=self._card.has_fp8,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.warps,
            # Reading ahead through one more level of indices takes one more stage.
            num_stages=tile.stages + (scoring.selected is not None),
            # With the conversions from FP8, the limit would push the inner loop's values to memory.
            maxnreg=None if cache.dtype == torch.uint8 else tile.registers,
            **self._card.early_launch,
        )


@triton.jit(do_not_specialize=["selected_stride"])
def _attend(
    out: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    selected: tl.tensor,
    selected_stride: tl.tensor,
    partials: tl.tensor,  # [program, row, padded dim]: the result over one split's keys
    log_totals: tl.tensor,  # [program, row]: log2 of that split's softmax denominator
    arrivals: tl.tensor,  # [program]: finished splits of a tile; zero between launches
    SCALE: tl.constexpr,  # from a score, capped if need be, to a logit in base 2
    CAP_SCALE: tl.constexpr,  # of a score on its way into tanh; 0 for no cap
    WINDOW: tl.constexpr,  # 0 for none
    IS_CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    IS_LATENT: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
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

    rows = first_row + tl.arange(0, ROWS)
    tokens, heads = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    is_row = rows < end_row
    queries = query + tokens * QUERY_STRIDE + heads * KEY_DIM
    q = load_rows(queries, is_row, VALUE_DIM if IS_LATENT else KEY_DIM, PADDED_KEY)
    q_rope = None
    if PADDED_ROPE:
        q_rope = load_rows(queries + VALUE_DIM, is_row, KEY_DIM - VALUE_DIM, PADDED_ROPE)
    cache += kv_head.to(tl.int64) * HEAD_STRIDE
    positions = rows // GROUP + shift
    first_position, last_position = first_row // GROUP + shift, (end_row - 1) // GROUP + shift
    begin = first_key
    if WINDOW:
        # The items were cut for a whole context. Here their splits share the window's turns.
        first_seen = _window_start(first_position, WINDOW, IS_CHUNKED)
        skipped = first_seen // KEYS
        turns = last_position // KEYS + 1 - skipped
        first_key = (skipped + turns * split // splits) * KEYS
        end_key = tl.minimum((skipped + turns * (split + 1) // splits) * KEYS, last_position + 1)
        begin = tl.maximum(_window_start(last_position, WINDOW, IS_CHUNKED), first_key)
        begin = tl.cdiv(begin, KEYS) * KEYS
    edge = tl.maximum(first_key, tl.minimum(end_key, first_position + 1) // KEYS * KEYS)
    begin = tl.minimum(begin, edge)

    context = tl.zeros([ROWS, PADDED_VALUE], tl.float32)
    top, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # a sink is one more key of the first split, with a value of 0
        logits = tl.load(sinks + heads, split == 0, -float("inf")).to(tl.float32) * LOG2_E
        top = tl.maximum(top, logits)
        total = tl.exp2(logits - top)
    # Every row sees the turns from `begin` to `edge`, so only the others are masked.
    for IS_MASKED in tl.static_range(1 if selected is not None else 2):
        if selected is not None:
            low, high = first_key, end_key
        elif IS_MASKED:
            low, high = edge - (begin - first_key), end_key
        else:
            low, high = begin, edge
        for turn in tl.range(low, high, KEYS, num_stages=1 if IS_MASKED else None):
            start = turn
            if IS_MASKED and WINDOW:
                start = tl.where(turn < edge, turn - (edge - begin), turn)
            keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
            is_key = keys < end_key if IS_MASKED else tl.full([KEYS], True, tl.int1)
            if selected is not None:
                chosen = selected + (first_row // GROUP).to(tl.int64) * selected_stride
                keys = tl.load(chosen + keys, keys < end_key, -1)
                is_key = keys >= 0
            if IS_MASKED and WINDOW:
                is_key &= keys >= first_seen
            blocks = tl.load(table + keys // BLOCK_SIZE, is_key, 0).to(tl.int64)
            scores, v, v_scales = score_keys(
                q,
                q_rope,
                cache + blocks * BLOCK_STRIDE,
                keys % BLOCK_SIZE,
                is_key,
                KEY_DIM,
                VALUE_DIM,
                PADDED_VALUE,
                IS_LATENT,
                BLOCK_SIZE,
                HAS_FP8,
            )
            if CAP_SCALE:
                scores = 2 * tl.sigmoid(scores * (2 * CAP_SCALE)) - 1  # tanh
            if selected is not None:
                scores = tl.where(is_key[None, :], scores, -float("inf"))
            if IS_MASKED:
                is_seen = keys <= positions[:, None]
                if WINDOW:
                    is_seen &= keys >= _window_start(positions, WINDOW, IS_CHUNKED)[:, None]
                scores = tl.where(is_seen, scores, -float("inf"))
            context, top, total = absorb(context, top, total, scores, v, v_scales, SCALE)
    if cache.dtype.element_ty == tl.uint8:
        context *= 1 / V_BOOST
    total = tl.maximum(total, 1e-30)
    context *= (1 / total)[:, None]

    dims = tl.arange(0, PADDED_VALUE)
    is_value = is_row[:, None] & (dims < VALUE_DIM)
    target = out + ((tokens * GROUP * KV_HEADS + heads) * VALUE_DIM)[:, None] + dims
    if splits == 1:
        tl.store(target, context, is_value)
    else:
        scratch_rows = program * ROWS + tl.arange(0, ROWS)
        tl.store(partials + scratch_rows[:, None] * PADDED_VALUE + dims, context, is_row[:, None])
        tl.store(log_totals + scratch_rows, top + tl.log2(total), is_row)
        # The last split to finish merges them all, which saves a launch in every layer.
        first = program - split * KV_HEADS
        tl.debug_barrier()
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals + first, 0)
            whole = merge(partials, log_totals, first, splits, is_row, KV_HEADS, ROWS, PADDED_VALUE)
            tl.store(target, whole, is_value)


@triton.jit
def _window_start(
    positions: tl.tensor, WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr
) -> tl.tensor:
    """The first key that a query at each position sees."""
    return positions // WINDOW * WINDOW if IS_CHUNKED else tl.maximum(positions - WINDOW + 1, 0)
