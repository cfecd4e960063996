"""Attention's softmax in base 2, over keys that come in turns and in splits."""

import triton
import triton.language as tl

# Below every score but finite, so that a row which has seen no key yet gives 0 and not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def absorb(
    context: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    v: tl.tensor,
    v_scales: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    weights, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
    scaled = (weights * v_scales[None, :]).to(v.dtype)
    context = tl.dot(scaled, v, context * decay[:, None], input_precision="ieee")
    return context, new_top, total * decay + tl.sum(weights, 1)


@triton.jit
def merge(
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
    # Loads in flight, as registers allow.
    AT_ONCE: tl.constexpr = 1 if ROWS > 16 else 8 if PADDED_DIM <= 128 else 4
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
