"""Widens quantised weights, a slice at a time, for the product that plain weights run on."""

from numba import int64, void
from numba.core import cgutils

from splitserve.backends.cpu.formats import BF16_PAIRS, F32, cases, pairing
from splitserve.backends.cpu.host import HAS_BF16_DOT, LANES, TILE_COLUMNS, TILE_VECTORS
from splitserve.backends.cpu.jit import Builder, Value, kernel, primitive
from splitserve.backends.cpu.program import Op
from splitserve.backends.cpu.simd import FLOATS, I64, INTS, advance, ceil_div, pointer, prefetch

CODINGS = INT8, INT4, FP8 = 1, 2, 3  # an op's `coding`
WIDE_FORMS = [F32] + [BF16_PAIRS] * HAS_BF16_DOT
WIDENED_BYTES = 24 << 10  # stay in the first-level cache
WIDENED_STEPS = WIDENED_BYTES // (TILE_COLUMNS * 4)
_AHEAD_BYTES = 2048


@kernel
def panel_scales(op: Op, panel: int) -> int:
    groups = ceil_div(op.steps * pairing(op.form), op.group)
    return op.scales + panel * groups * TILE_COLUMNS * 4


@kernel
def word_values(op: Op) -> int:
    return 8 if op.coding == INT4 else 4


@kernel
def widen(
    op: Op, form: int, strip: int, scales: int, start: int, end: int, target: int, step_bytes: int
) -> None:
    """One vector's values from depth `start` to `end`, both whole words, as steps of `form`."""
    per_word = word_values(op)
    while start < end:
        group = start // op.group
        count = min(end, (group + 1) * op.group) - start
        source, scale = strip + start // per_word * LANES * 4, scales + group * TILE_COLUMNS * 4
        _widen(op.coding, form, source, scale, count // per_word, target, step_bytes)
        start, target = start + count, target + count // pairing(form) * step_bytes


@kernel
def widen_slice(op: Op, weights: int, panel: int, start: int, steps: int, target: int) -> None:
    """The target gets [step][TILE_VECTORS] vectors."""
    pair, scales = pairing(op.form), panel_scales(op, panel)
    for column in range(TILE_VECTORS):
        strip, at = weights + column * op.panels * op.steps * op.step_bytes, column * LANES * 4
        first, end = start * pair, (start + steps) * pair
        widen(op, op.form, strip, scales + at, first, end, target + at, TILE_COLUMNS * 4)


@primitive(void(*[int64] * 7))
def _widen(builder: Builder, *arguments: Value) -> None:
    any_coding, any_form, source, scales, words, target, step_bytes = arguments
    scale = builder.load(pointer(builder, INTS, scales), align=4)
    for coding in cases(builder, any_coding, CODINGS):
        for form in cases(builder, any_form, WIDE_FORMS):
            with cgutils.for_range(builder, words) as loop:
                steps = widen_word(builder, coding, form, source, loop.index, scale)
                for i, bits in enumerate(steps):
                    step = builder.add(builder.mul(loop.index, I64(len(steps))), I64(i))
                    place = builder.add(target, builder.mul(step, step_bytes))
                    builder.store(bits, pointer(builder, INTS, place), align=4)


def widen_word(
    builder: Builder, coding: int, form: int, strip: Value, index: Value, scale: Value
) -> list[Value]:
    """The bits of the steps of `form` that one vector of words holds."""
    address = advance(builder, strip, index, I64(LANES * 4))
    prefetch(builder, builder.add(address, I64(_AHEAD_BYTES)))
    word = builder.load(pointer(builder, INTS, address), align=4)
    steps = [builder.bitcast(value, INTS) for value in _values(builder, coding, word, scale)]
    if form == BF16_PAIRS:
        return [_pair(builder, *steps[i : i + 2]) for i in range(0, len(steps), 2)]
    return steps


def split_scales(builder: Builder, coding: int, words: Value) -> tuple[Value, Value]:
    """The scales, and the zero points of a coding of integers."""
    zeros = _all(128)
    if coding == INT4:
        words, zeros = builder.and_(words, _all(~15)), builder.and_(words, _all(15))
    return builder.bitcast(words, FLOATS), zeros


def _values(builder: Builder, coding: int, word: Value, scale_words: Value) -> list[Value]:
    scale, zero = split_scales(builder, coding, scale_words)
    if coding == FP8:
        # Under float32's sign, its other seven bits read as the value over 2**120.
        tops = [builder.ashr(builder.shl(word, _all(24 - 8 * i)), _all(4)) for i in range(4)]
        tiny = [builder.bitcast(builder.and_(top, _all(-0x78100000)), FLOATS) for top in tops]
        values = [builder.fmul(value, FLOATS([2.0**120] * LANES)) for value in tiny]
    else:
        bits = 4 if coding == INT4 else 8
        shifts = [byte + half for half in range(0, 8, bits) for byte in range(0, 32, 8)]
        shifted = [builder.lshr(word, _all(shift)) for shift in shifts]
        levels = [builder.sub(builder.and_(s, _all(2**bits - 1)), zero) for s in shifted]
        values = [builder.sitofp(level, FLOATS) for level in levels]
    return [builder.fmul(value, scale) for value in values]


def _pair(builder: Builder, first: Value, second: Value) -> Value:
    """Rounds both to bfloat16, with ties away from zero."""
    first, second = (builder.add(bits, _all(0x8000)) for bits in (first, second))
    return builder.or_(builder.lshr(first, _all(16)), builder.and_(second, _all(-1 << 16)))


def _all(value: int) -> Value:
    return INTS([value] * LANES)
