"""The fused operations between matrix products. Each treats a token alone, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card, await_inputs
from splitserve.backends.cuda.fp8 import LIMIT, to_fp8


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, card: Card, rows: Tensor | None = None
) -> Tensor:
    """Of every row of `x`, or of `rows` alone."""
    width = x.shape[1]
    out = x.new_empty(len(x if rows is None else rows), width)
    padded = triton.next_power_of_2(width)
    warps = min(16, max(1, padded // 512))
    _rms_norm[(len(out),)](
        out, x, weight, rows, eps, width, padded, num_warps=warps, **card.early_launch
    )
    return out


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    source = row if rows is None else tl.load(rows + row).to(tl.int64)
    gains = tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    await_inputs(EARLY)
    values = tl.load(x + source * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
    tl.store(out + row * WIDTH + columns, values * gains, columns < WIDTH)


def swiglu(gate_up: Tensor, card: Card) -> Tensor:
    """silu(first half of each row) * second half"""
    width, span = gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(len(gate_up), width)
    _swiglu[(len(out) * triton.cdiv(width, span),)](out, gate_up, width, span, **card.early_launch)
    return out


@triton.jit
def _swiglu(
    out: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    SPANS: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row = (tl.program_id(0) // SPANS).to(tl.int64)
    columns = tl.program_id(0) % SPANS * SPAN + tl.arange(0, SPAN)
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


def rotate_and_store(
    qkv: Tensor,
    norms: tuple[Tensor | None, Tensor | None],
    eps: float,
    rope: Tensor,
    positions: Tensor,
    blocks: Tensor,
    pool: Tensor,
    layer: int,
    card: Card,
) -> None:
    """Norm and rotate q in place, and k on its way to the pool with v. Block -1 is padding."""
    (_, kv_heads, _, _, block_size, _), dim = pool.shape, rope.shape[1]
    all_heads, span = qkv.shape[1] // dim, 16
    _rotate_and_store[(len(qkv), triton.cdiv(all_heads, span))](
        qkv,
        *norms,
        rope,
        positions,
        blocks,
        pool,
        layer,
        EPS=eps,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PADDED_HALF=triton.next_power_of_2(dim // 2),
        BLOCK_SIZE=block_size,
        BLOCK_STRIDE=pool.stride(0),
        HEAD_STRIDE=pool.stride(1),
        PLANE_STRIDE=pool.stride(3),
        SPAN=span,
        **card.early_launch,
    )


@triton.jit(do_not_specialize=["layer"])
def _rotate_and_store(
    qkv: tl.tensor,  # [tokens, heads + 2 * kv_heads, dim]
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    pool: tl.tensor,
    layer: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PLANE_STRIDE: tl.constexpr,
    SPAN: tl.constexpr,  # heads to a program
    EARLY: tl.constexpr,
) -> None:
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    position, block = tl.load(positions + token), tl.load(blocks + token).to(tl.int64)
    heads = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    is_q, is_v, is_dim = heads < HEADS, heads >= HEADS + KV_HEADS, dims < HALF
    is_value = (heads < HEADS + 2 * KV_HEADS) & is_dim
    cos = tl.load(rope + position * DIM + dims, is_dim, 0.0)
    sin = tl.load(rope + position * DIM + HALF + dims, is_dim, 0.0)
    await_inputs(EARLY)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    first = tl.load(source, is_value, 0.0).to(tl.float32)
    second = tl.load(source + HALF, is_value, 0.0).to(tl.float32)

    x, y = first, second
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / DIM + EPS)
        x *= scale * _gains(q_norm, k_norm, is_q, dims, is_dim)
        y *= scale * _gains(q_norm, k_norm, is_q, dims + HALF, is_dim)
    first = tl.where(is_v, first, x * cos - y * sin)
    second = tl.where(is_v, second, y * cos + x * sin)

    tl.store(source, first, is_value & is_q)
    tl.store(source + HALF, second, is_value & is_q)
    kv_head = tl.where(is_v, heads - HEADS - KV_HEADS, heads - HEADS).to(tl.int64)
    plane = pool + block * BLOCK_STRIDE + kv_head * HEAD_STRIDE
    plane += (2 * layer + is_v.to(tl.int32)) * PLANE_STRIDE
    slot = position % BLOCK_SIZE
    is_stored = (heads >= HEADS) & (heads < HEADS + 2 * KV_HEADS) & (block >= 0)
    if pool.dtype.element_ty == tl.uint8:
        peaks = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
        scales = tl.div_rn(tl.maximum(peaks, 1e-30), LIMIT)
        # The maxima and the rounding drop a NaN, so the scale passes it on.
        scales += tl.sum(0 * first + 0 * second, 1, keep_dims=True)
        first, second = to_fp8(tl.div_rn(first, scales)), to_fp8(tl.div_rn(second, scales))
        plane_scales = (plane + BLOCK_SIZE * DIM).to(tl.pointer_type(tl.float32))
        tl.store(plane_scales + slot, scales, is_stored)
    tl.store(plane + slot * DIM + dims, first, is_stored & is_dim)
    tl.store(plane + slot * DIM + HALF + dims, second, is_stored & is_dim)


@triton.jit
def _gains(
    q_norm: tl.tensor, k_norm: tl.tensor, is_q: tl.tensor, dims: tl.tensor, is_dim: tl.tensor
) -> tl.tensor:
    q_gains, k_gains = tl.load(q_norm + dims, is_dim, 0.0), tl.load(k_norm + dims, is_dim, 0.0)
    return tl.where(is_q, q_gains.to(tl.float32), k_gains.to(tl.float32))
