"""The one matrix product, which the linear layers and both halves of attention run on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils

from splitserve.backends.cpu.formats import (
    BF16_PAIRS,
    BFLOAT,
    F32,
    FORMATS,
    cases,
    load_half_of_pairs,
    load_widened,
    pairing,
    upper_half_mask,
)
from splitserve.backends.cpu.host import HAS_BF16_DOT, LANES, TILE_ROWS, TILE_VECTORS
from splitserve.backends.cpu.jit import Builder, Value, kernel, primitive
from splitserve.backends.cpu.simd import (
    FLOAT,
    FLOATS,
    I64,
    advance,
    broadcast,
    call,
    fma,
    load,
    pointer,
    prefetch,
    store,
)


class Left(NamedTuple):
    """[rows, depth], in the `input_format` of the right side."""

    address: int
    row_bytes: int
    rows: int  # 1 to TILE_ROWS


class Right(NamedTuple):
    """[depth, TILE_VECTORS vectors], in pieces, so that it can lie in the blocks of a pool."""

    form: int
    address: int
    offsets: int  # int64 [pieces, TILE_VECTORS]: the bytes from `address` to each first vector
    step_bytes: int
    piece_steps: int
    steps: int


class Product(NamedTuple):
    """float32 [rows, TILE_VECTORS vectors]. Where vectors overlap, the later one is kept."""

    address: int
    row_bytes: int
    vector_bytes: int
    adds: int  # whether to add to what is there


class Ahead(NamedTuple):
    """Memory to prefetch while multiplying: a stream for each vector."""

    address: int
    vector_bytes: int
    step_bytes: int


@kernel
def multiply(product: Product, left: Left, right: Right, ahead: Ahead) -> None:
    """Each sum runs through the depth in order, so a row's result depends on no other row."""
    _multiply(product, left, right, ahead)


_PARTS = (Product, Left, Right, Ahead)


@primitive(void(*(types.NamedUniTuple(int64, len(part._fields), part) for part in _PARTS)))
def _multiply(builder: Builder, *arguments: Value) -> None:
    product, left, right, ahead = (
        part(*cgutils.unpack_tuple(builder, argument))
        for part, argument in zip(_PARTS, arguments, strict=True)
    )
    for form in cases(builder, right.form, FORMATS):
        for rows in cases(builder, left.rows, range(1, TILE_ROWS + 1)):
            sums = _emit_sums(builder, form, rows, left, right, ahead)
            _emit_stores(builder, sums, product)


def _emit_sums(
    builder: Builder, form: int, rows: int, left: Value, right: Value, ahead: Value
) -> list[list[Value]]:
    """The loop nest for one format and row count. LLVM keeps the sums in registers."""
    sums = [
        [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(TILE_VECTORS)]
        for _ in range(rows)
    ]
    inputs = [advance(builder, left.address, I64(row), left.row_bytes) for row in range(rows)]
    dots = form == BF16_PAIRS and HAS_BF16_DOT
    add, turns = (dot_pairs, 1) if dots else (fma, pairing(form))
    mask = upper_half_mask(builder) if turns == 2 else None
    with _steps(builder, right) as (step, columns):
        upcoming = advance(builder, ahead.address, step, ahead.step_bytes)
        for column in range(TILE_VECTORS):
            prefetch(builder, advance(builder, upcoming, I64(column), ahead.vector_bytes))
        for turn in range(turns):
            if turns == 1:
                weights = [load_widened(builder, F32 if dots else form, c) for c in columns]
            else:
                weights = [load_half_of_pairs(builder, c, turn, mask) for c in columns]
            at = advance(builder, I64(turn), step, I64(turns))
            for address, row in zip(inputs, sums, strict=True):
                x = broadcast(builder, builder.load(pointer(builder, FLOAT, address, at)))
                for weight, total in zip(weights, row, strict=True):
                    builder.store(add(builder, x, weight, builder.load(total)), total)
    return [[builder.load(total) for total in row] for row in sums]


@contextmanager
def _steps(builder: Builder, right: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Loop over the depth, giving the step and the addresses of its vectors."""
    with cgutils.for_range_slice(builder, I64(0), right.steps, right.piece_steps) as (first, piece):
        offsets = advance(builder, right.offsets, piece, I64(8 * TILE_VECTORS))
        starts = [
            builder.add(right.address, builder.load(pointer(builder, I64, offsets, I64(column))))
            for column in range(TILE_VECTORS)
        ]
        count = call(
            builder, "llvm.smin.i64", I64, right.piece_steps, builder.sub(right.steps, first)
        )
        with cgutils.for_range(builder, count) as loop:
            columns = [advance(builder, start, loop.index, right.step_bytes) for start in starts]
            yield builder.add(first, loop.index), columns


def _emit_stores(builder: Builder, sums: list[list[Value]], product: Value) -> None:
    for adds in cases(builder, product.adds, (0, 1)):
        for row, totals in enumerate(sums):
            start = advance(builder, product.address, I64(row), product.row_bytes)
            for column, total in enumerate(totals):
                address = advance(builder, start, I64(column), product.vector_bytes)
                result = builder.fadd(load(builder, address, None), total) if adds else total
                store(builder, address, None, result)


def dot_pairs(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    a, b = (builder.bitcast(x, ir.VectorType(BFLOAT, 2 * LANES)) for x in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
