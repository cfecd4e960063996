"""Reads keys and values from the pool.

A plane is one vector for each token of a block: [block size, dim]. In FP8 it is bytes, and a
float32 scale for each token follows.
"""

import triton
import triton.language as tl

from splitserve.backends.cuda.fp8 import from_fp8

# In FP8, V's scales go into the softmax's weights. This keeps those above float16's subnormals.
V_BOOST = tl.constexpr(256.0)


@triton.jit
def score_keys(
    q: tl.tensor,
    q_rope: tl.tensor,  # a latent head's last dims; None for other heads
    planes: tl.tensor,  # [keys]: the K plane of each one's block
    slots: tl.tensor,  # [keys]: its place in the block
    is_key: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    IS_LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores [rows, keys], V [keys, padded dim], and what V's rows are to be scaled by.

    Slots past the context may hold NaN, and those before a window have no block: both read as 0.
    """
    IS_FP8: tl.constexpr = planes.dtype.element_ty == tl.uint8
    keys = planes + slots * KEY_DIM
    if IS_LATENT:
        v_planes = planes
        k = load_rows(keys, is_key, VALUE_DIM, PADDED_VALUE)
        v = k
    else:
        v_planes = planes + BLOCK_SIZE * (KEY_DIM + 4 * IS_FP8)
        k = load_rows(keys, is_key, KEY_DIM, q.shape[1])
        v = load_rows(v_planes + slots * VALUE_DIM, is_key, VALUE_DIM, PADDED_VALUE)
    scores = tl.dot(q, widened(k, q.dtype, HAS_FP8).T, input_precision="ieee")
    if q_rope is not None:
        rope = load_rows(keys + VALUE_DIM, is_key, KEY_DIM - VALUE_DIM, q_rope.shape[1])
        scores = tl.dot(q_rope, widened(rope, q.dtype, HAS_FP8).T, scores, input_precision="ieee")
    if IS_FP8:
        V_ROW: tl.constexpr = KEY_DIM if IS_LATENT else VALUE_DIM
        scores *= load_scales(planes, slots, is_key, KEY_DIM, BLOCK_SIZE)[None, :]
        v_scales = load_scales(v_planes, slots, is_key, V_ROW, BLOCK_SIZE) * V_BOOST
    else:
        v_scales = tl.full(slots.shape, 1, tl.float32)
    return scores, widened(v, q.dtype, HAS_FP8), v_scales


@triton.jit
def load_rows(
    starts: tl.tensor, is_row: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    """[rows, padded dim], with zeros for what is left out."""
    dims = tl.arange(0, PADDED_DIM)
    return tl.load(starts[:, None] + dims, is_row[:, None] & (dims < DIM), 0)


@triton.jit
def widened(rows: tl.tensor, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Ready to be multiplied. FP8 still lacks its scales."""
    if rows.dtype == tl.uint8:
        rows = from_fp8(rows, DTYPE, HAS_FP8)
    return rows


@triton.jit
def load_scales(
    planes: tl.tensor,
    slots: tl.tensor,
    is_row: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    scales = (planes + BLOCK_SIZE * DIM).to(tl.pointer_type(tl.float32))
    return tl.load(scales + slots, is_row, 0.0)
