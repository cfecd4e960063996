"""Kernels that turn `Panels` into numbers, and that put inputs in a matrix's order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card, await_inputs
from splitserve.backends.cuda.fp8 import from_fp8
from splitserve.backends.cuda.panels import Panels


@triton.jit
def read_scales(
    scales: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    ALL_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Of the part that begins at column `start`. `scales` points to the rows' first ones."""
    if GROUP:
        scales += tl.minimum(start, INPUTS - 1) // GROUP * ALL_ROWS
    return tl.load(scales)


@triton.jit
def decode(
    stored: tl.tensor,
    scales: tl.tensor,
    PART: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A part's [rows, span] before scaling, which is exact in `DTYPE`, and its rows' scales."""
    if FORMAT == "int4":
        # From 2^(mantissa bits) on, floats count in ones: an OR stands in for a slow conversion.
        BITS: tl.constexpr = tl.int32 if DTYPE.is_fp32() else tl.int16
        BASE: tl.constexpr = (
            DTYPE.exponent_bias + DTYPE.fp_mantissa_width << DTYPE.fp_mantissa_width
        )
        packed = scales.to(tl.int32, bitcast=True)
        zeros = (packed & 15 | BASE).to(BITS).to(DTYPE, bitcast=True)
        numbers = (stored.to(BITS) >> 4 * PART & 15 | BASE).to(DTYPE, bitcast=True) - zeros[:, None]
        scales = (packed & -16).to(tl.float32, bitcast=True)
    elif FORMAT == "fp8":
        numbers = from_fp8(stored, DTYPE, HAS_FP8)
    else:
        numbers = stored.to(DTYPE)
    return numbers, scales


def widen(weight: Panels, dtype: torch.dtype, card: Card, rows: Tensor | None = None) -> Tensor:
    """A quantised matrix's rows, or `rows` alone, with the columns in their stored order."""
    count, at_once = weight.rows if rows is None else len(rows), 64
    out = weight.values.new_empty(count, weight.inputs, dtype=dtype)
    grid = (triton.cdiv(count, at_once), weight.values.shape[1])
    _widen[grid](out, rows, count, ROWS=at_once, **weight.arguments(card))
    return out


@triton.jit(do_not_specialize=["count"])
def _widen(
    out: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    ALL_ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    places, panel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    rows = places % count if chosen is None else tl.load(chosen + places % count)
    lanes = tl.arange(0, SPAN)[None, :]
    stored = tl.load(values + (panel.to(tl.int64) * ALL_ROWS + rows)[:, None] * SPAN + lanes)
    for part in tl.static_range(PARTS):
        start = (panel * PARTS + part) * SPAN
        factors = read_scales(scales + rows, start, INPUTS, ALL_ROWS, GROUP)
        numbers, factors = decode(stored, factors, part, FORMAT, tl.float32, HAS_FP8)
        target = out + places.to(tl.int64)[:, None] * INPUTS + start + lanes
        is_value = (places < count)[:, None] & (start + lanes < INPUTS)
        tl.store(target, numbers * factors[:, None], is_value)


def reorder(x: Tensor, order: Tensor, card: Card) -> Tensor:
    """`x` with its columns in a matrix's order."""
    out, width, span = x.new_empty(x.shape), x.shape[1], 1024
    _reorder[(len(x), triton.cdiv(width, span))](out, x, order, width, span, **card.early_launch)
    return out


@triton.jit
def _reorder(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    await_inputs(EARLY)
    sources = tl.load(order + columns, columns < WIDTH, 0)
    tl.store(out + row * WIDTH + columns, tl.load(x + row * WIDTH + sources), columns < WIDTH)
