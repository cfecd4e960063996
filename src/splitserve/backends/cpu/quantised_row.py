"""Multiplies one row by quantised weights, which it widens in registers.

A single stream would spend longer on writing them out and reading them back than on the product.
The sums have the bits that `tile` gives for the same row, so they do not depend on the batch.
"""

from numba import int64, void
from numba.core import cgutils

from splitserve.backends.cpu.formats import BF16_PAIRS, cases, pairing
from splitserve.backends.cpu.host import LANES, TILE_COLUMNS, TILE_VECTORS
from splitserve.backends.cpu.jit import Builder, Value, kernel, primitive
from splitserve.backends.cpu.program import Op
from splitserve.backends.cpu.simd import (
    FLOAT,
    FLOATS,
    I64,
    INTS,
    advance,
    broadcast,
    fma,
    load,
    pointer,
    splat,
    store,
)
from splitserve.backends.cpu.tile import Product, dot_pairs
from splitserve.backends.cpu.widening import (
    CODINGS,
    WIDE_FORMS,
    panel_scales,
    widen_word,
    word_values,
)

_VECTOR_BYTES = LANES * 4


@kernel
def multiply_row(
    op: Op, weights: int, panel: int, start: int, steps: int, row: int, product: Product, sums: int
) -> None:
    """A slice of a panel times the row at that address. `sums` is room for one row of a panel."""
    for i in range(0, TILE_COLUMNS, LANES):
        store(sums, i, splat(0.0))
    pair, per_word = pairing(op.form), word_values(op)
    strip_bytes = op.panels * op.steps * op.step_bytes
    first, end = start * pair, (start + steps) * pair
    while first < end:
        group = first // op.group
        count = min(end, (group + 1) * op.group) - first
        source = weights + first // per_word * _VECTOR_BYTES
        scales = panel_scales(op, panel) + group * TILE_COLUMNS * 4
        inputs = row + first // pair * 4
        _add_group(op.coding, op.form, source, strip_bytes, scales, count // per_word, inputs, sums)
        first += count
    for i in range(0, TILE_COLUMNS, LANES):
        total = load(sums, i)
        store(product.address, i, load(product.address, i) + total if product.adds else total)


@primitive(void(*[int64] * 8))
def _add_group(builder: Builder, *arguments: Value) -> None:
    any_coding, any_form, source, strip_bytes, scales, words, inputs, sums = arguments
    lanes = [I64(column * LANES) for column in range(TILE_VECTORS)]
    strips = [advance(builder, source, I64(column), strip_bytes) for column in range(TILE_VECTORS)]
    factors = [builder.load(pointer(builder, INTS, scales, at), align=4) for at in lanes]
    totals = [cgutils.alloca_once_value(builder, load(builder, sums, at)) for at in lanes]
    for coding in cases(builder, any_coding, CODINGS):
        for form in cases(builder, any_form, WIDE_FORMS):
            add = dot_pairs if form == BF16_PAIRS else fma
            with cgutils.for_range(builder, words) as loop:
                columns = [
                    widen_word(builder, coding, form, strip, loop.index, factor)
                    for strip, factor in zip(strips, factors, strict=True)
                ]
                for i, weights in enumerate(zip(*columns, strict=True)):
                    step = advance(builder, I64(i), loop.index, I64(len(columns[0])))
                    x = broadcast(builder, builder.load(pointer(builder, FLOAT, inputs, step)))
                    for bits, total in zip(weights, totals, strict=True):
                        weight = builder.bitcast(bits, FLOATS)
                        builder.store(add(builder, x, weight, builder.load(total)), total)
    for at, total in zip(lanes, totals, strict=True):
        store(builder, sums, at, builder.load(total))
