"""The product of int8 or int4 weights and inputs that are rounded to integers, on x86.

The inputs are int8 with AVX-512 VNNI. Without it they are int16, since the older product of bytes
saturates. They have outliers, so each block of them gets a scale of its own. A block is its levels,
its scale, and the negated sum of its levels, which takes the weights' zero point back out.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils

from splitserve.backends.cpu.formats import BLOCK, cases, load_again, load_as
from splitserve.backends.cpu.host import (
    HAS_INT8_DOT,
    HAS_INT16_DOT,
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_VECTORS,
)
from splitserve.backends.cpu.jit import Builder, Value, kernel, primitive
from splitserve.backends.cpu.simd import (
    FLOAT,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    advance,
    broadcast,
    call,
    float32s,
    fma,
    int32s,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    pointer,
    prefetch,
    rounded,
    splat,
    store,
    vector,
)
from splitserve.backends.cpu.tile import Ahead, Left, Product
from splitserve.backends.cpu.widening import INT4, INT8, split_scales

_LEVEL_BYTES = 1 if HAS_INT8_DOT else 2
_TOP_LEVEL = 2 ** (8 * _LEVEL_BYTES - 1) - 1
_SCALE_AT = BLOCK * _LEVEL_BYTES
BLOCK_BYTES = _SCALE_AT + 8
_SHORT_PAIRS = ir.VectorType(I16, 2 * LANES)


class Bytes(NamedTuple):
    """Some blocks of a panel's depth."""

    coding: int
    address: int
    vector_bytes: int
    blocks: int
    scales: int  # of the first block's group
    group_blocks: int
    first_in_group: int


@kernel
def quantise(form: int, source: int, blocks: int, target: int) -> None:
    for block in range(blocks):
        peaks, total, place = splat(1e-30), splat(0.0), target + block * BLOCK_BYTES
        for i in range(0, BLOCK, LANES):
            peaks = maximum(magnitude(load_as(form, source, block * BLOCK + i)), peaks)
        scale = lane_max(peaks) / _TOP_LEVEL
        for i in range(0, BLOCK, LANES):
            levels = rounded(load_as(form, source, block * BLOCK + i) * splat(1 / scale))
            _store_levels(place, i, levels)
            total = total + levels
        level_sum = lane_sum(total)
        if np.isnan(level_sum):  # no integer holds a NaN, so the scale passes it on
            scale, level_sum = level_sum, np.float32(0)
        float32s(place + _SCALE_AT)[0] = scale
        int32s(place + _SCALE_AT)[1] = -int(level_sum)


@primitive(void(int64, int64, vector))
def _store_levels(builder: Builder, address: Value, index: Value, levels: Value) -> None:
    kind = ir.VectorType(ir.IntType(8 * _LEVEL_BYTES), LANES)
    levels = builder.trunc(builder.fptosi(levels, INTS), kind)
    if not HAS_INT8_DOT:  # a word of weights is multiplied as its even bytes, then its odd ones
        order = [word + i for word in range(0, LANES, 4) for i in (0, 2, 1, 3)]
        levels = builder.shuffle_vector(levels, levels, INTS(order))
    builder.store(levels, pointer(builder, kind, address, index), align=1)


@kernel
def multiply_bytes(product: Product, left: Left, right: Bytes, ahead: Ahead) -> None:
    if not product.adds:
        for row in range(left.rows):
            for i in range(0, TILE_COLUMNS, LANES):
                store(product.address + row * product.row_bytes, i, splat(0.0))
    _multiply(product, left, right, ahead)


_PARTS = (Product, Left, Bytes, Ahead)


@primitive(void(*(types.NamedUniTuple(int64, len(part._fields), part) for part in _PARTS)))
def _multiply(builder: Builder, *arguments: Value) -> None:
    if not HAS_INT16_DOT:  # then no matrix is packed for it
        return
    product, left, right, ahead = (
        part(*cgutils.unpack_tuple(builder, argument))
        for part, argument in zip(_PARTS, arguments, strict=True)
    )
    scales = cgutils.alloca_once_value(builder, right.scales)
    in_group = cgutils.alloca_once_value(builder, right.first_in_group)
    for coding in cases(builder, right.coding, (INT8, INT4)):
        for rows in cases(builder, left.rows, range(1, TILE_ROWS + 1)):
            with cgutils.for_range(builder, right.blocks) as loop:
                start = advance(builder, left.address, loop.index, I64(BLOCK_BYTES))
                inputs = [advance(builder, start, I64(row), left.row_bytes) for row in range(rows)]
                group = builder.load(scales)
                sums = _zero_point_sums(builder, coding, inputs, group)
                _emit_sums(builder, coding, sums, inputs, loop.index, right, ahead)
                _emit_scaling(builder, coding, sums, inputs, group, product)
                following = builder.add(builder.load(in_group), I64(1))
                is_last = builder.icmp_signed("==", following, right.group_blocks)
                builder.store(builder.select(is_last, I64(0), following), in_group)
                groups = builder.zext(is_last, I64)
                builder.store(advance(builder, group, groups, I64(TILE_COLUMNS * 4)), scales)


def _word(builder: Builder, address: Value, index: Value) -> Value:
    return broadcast(builder, builder.load(pointer(builder, I32, address, index)))


def _group(builder: Builder, coding: int, scales: Value) -> list[tuple[Value, Value]]:
    """Each vector's scales and zero points."""
    places = (pointer(builder, INTS, scales, I64(i)) for i in range(0, TILE_COLUMNS, LANES))
    return [split_scales(builder, coding, builder.load(place, align=4)) for place in places]


def _zero_point_sums(
    builder: Builder, coding: int, inputs: list[Value], scales: Value
) -> list[list[Value]]:
    """A variable for each row and vector, which starts with what the zero points take away."""
    group = _group(builder, coding, scales)
    negated_sums = [_word(builder, address, I64(_SCALE_AT // 4 + 1)) for address in inputs]
    return [
        [cgutils.alloca_once_value(builder, builder.mul(zeros, negated)) for _, zeros in group]
        for negated in negated_sums
    ]


def _emit_sums(
    builder: Builder,
    coding: int,
    sums: list[list[Value]],
    inputs: list[Value],
    block: Value,
    right: Value,
    ahead: Value,
) -> None:
    halves = 2 if coding == INT4 else 1
    words, turns = BLOCK // 4 // halves, _LEVEL_BYTES * halves
    pace = builder.sdiv(ahead.step_bytes, I64(words))
    with cgutils.for_range(builder, I64(words)) as loop:
        step = advance(builder, loop.index, block, I64(words))
        upcoming = advance(builder, ahead.address, step, pace)
        start = advance(builder, right.address, step, I64(LANES * 4))
        columns = []
        for column in map(I64, range(TILE_VECTORS)):
            prefetch(builder, advance(builder, upcoming, column, ahead.vector_bytes))
            columns.append(advance(builder, start, column, right.vector_bytes))
        for turn in range(turns):
            weights = [_load_weights(builder, coding, address, turn) for address in columns]
            at = advance(builder, I64(turn), loop.index, I64(turns))
            for address, row in zip(inputs, sums, strict=True):
                x = _word(builder, address, at)
                for weight, total in zip(weights, row, strict=True):
                    builder.store(_add_dot(builder, weight, x, builder.load(total)), total)


def _load_weights(builder: Builder, coding: int, address: Value, turn: int) -> Value:
    """Those that a word of the inputs multiplies, each as wide as an input."""
    kind = INTS if HAS_INT8_DOT else _SHORT_PAIRS
    if turn:
        bits = load_again(builder, kind, address)
    else:
        bits = builder.load(pointer(builder, kind, address), align=4)
    half, byte = divmod(turn, _LEVEL_BYTES)
    mask = 15 if coding == INT4 else 255
    if HAS_INT8_DOT:
        mask *= 0x01010101
    shifted = builder.lshr(bits, kind([8 * byte + 4 * half] * kind.count))
    return builder.and_(shifted, kind([mask] * kind.count))


def _add_dot(builder: Builder, weights: Value, x: Value, total: Value) -> Value:
    if HAS_INT8_DOT:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, total, weights, x)
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    total = builder.add(total, call(builder, name, INTS, weights, builder.bitcast(x, _SHORT_PAIRS)))
    # Opaque, or LLVM puts off the additions, and the products that wait spill the sums.
    return builder.asm(ir.FunctionType(INTS, [INTS]), "", "=v,0", [total], True)


def _emit_scaling(
    builder: Builder,
    coding: int,
    sums: list[list[Value]],
    inputs: list[Value],
    scales: Value,
    product: Value,
) -> None:
    """The integer sums fill the registers, so the float32 ones stay in memory."""
    columns = [I64(column * LANES) for column in range(TILE_VECTORS)]
    group = _group(builder, coding, scales)
    for row, (address, totals) in enumerate(zip(inputs, sums, strict=True)):
        scale = broadcast(
            builder, builder.load(pointer(builder, FLOAT, address, I64(_SCALE_AT // 4)))
        )
        target = advance(builder, product.address, I64(row), product.row_bytes)
        for column, total, (weight_scale, _) in zip(columns, totals, group, strict=True):
            part = builder.fmul(builder.sitofp(builder.load(total), FLOATS), weight_scale)
            store(builder, target, column, fma(builder, part, scale, load(builder, target, column)))
