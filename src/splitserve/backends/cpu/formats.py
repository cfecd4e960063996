"""How weights, KV and matrix inputs are stored. Kernels pick among these at run time."""

from collections.abc import Iterator, Sequence

import torch
from llvmlite import ir
from numba import int64, void

from splitserve.backends.cpu.host import (
    HAS_AVX512_BF16,
    HAS_BF16_DOT,
    HAS_FLOAT16,
    LANES,
    TILE_COLUMNS,
)
from splitserve.backends.cpu.jit import Builder, Value, kernel, primitive
from splitserve.backends.cpu.simd import (
    BYTE,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    broadcast,
    call,
    leading_lanes,
    pointer,
    rounded,
    vector,
)
from splitserve.core.errors import StartupError

# BF16_PAIRS puts two values of a product's depth in each lane. A CPU with a bfloat16 dot product
# multiplies them with bfloat16 inputs. All else is widened, and multiplied in float32.
# I8 is 8-bit KV, without its scales. BYTE_BLOCKS is for `byte_tile` alone.
F32, F16, BF16, BF16_PAIRS, I8, BYTE_BLOCKS = range(6)
FORMATS = [F32, BF16, BF16_PAIRS, I8] + [F16] * HAS_FLOAT16
BLOCK = 32  # the values in a step of BYTE_BLOCKS
ROW_UNIT = max(TILE_COLUMNS, BLOCK)  # activations are zero-padded to whole panels and blocks
PLAIN_FORMATS = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}

BFLOAT = type("BFloatType", (ir.Type,), {"_to_string": lambda _: "bfloat"})()
_BYTES, _SHORTS, _HALVES = (ir.VectorType(kind, LANES) for kind in (BYTE, I16, ir.HalfType()))


def native_format(dtype: torch.dtype) -> int:
    """The fastest format for arithmetic that may round its inputs to `dtype`."""
    if PLAIN_FORMATS[dtype] not in FORMATS:
        raise StartupError("this CPU has no float16 instructions; use --dtype bfloat16 or float32")
    return BF16_PAIRS if dtype == torch.bfloat16 else PLAIN_FORMATS[dtype]


@kernel
def value_bytes(form: int) -> int:
    return 4 if form == F32 else 1 if form == I8 else 2


@kernel
def pairing(form: int) -> int:
    """The values along a product's depth that lie side by side, and make one step of it."""
    return 2 if form == BF16_PAIRS else BLOCK if form == BYTE_BLOCKS else 1


@kernel
def input_format(form: int) -> int:
    """The format of what a matrix in `form` is multiplied with."""
    return BF16_PAIRS if form == BF16_PAIRS and HAS_BF16_DOT else F32


def cases(builder: Builder, selector: Value, options: Sequence[int]) -> Iterator[int]:
    """Emit a switch, with the loop's body as the code of each case."""
    blocks = [builder.append_basic_block() for _ in options]
    after = builder.append_basic_block()
    switch = builder.switch(selector, blocks[0])
    for option, block in zip(options, blocks, strict=True):
        switch.add_case(I64(option), block)
        builder.position_at_end(block)
        yield option
        builder.branch(after)
    builder.position_at_end(after)


def load_widened(builder: Builder, form: int, address: Value, index: Value = None) -> Value:
    if form == F32:
        return builder.load(pointer(builder, FLOATS, address, index), align=4)
    if form == I8:
        return builder.sitofp(
            builder.load(pointer(builder, _BYTES, address, index), align=1), FLOATS
        )
    bits = builder.load(pointer(builder, _SHORTS, address, index), align=2)
    if form == F16:
        return builder.fpext(builder.bitcast(bits, _HALVES), FLOATS)
    return builder.bitcast(builder.shl(builder.zext(bits, INTS), INTS([16] * LANES)), FLOATS)


def _hidden(builder: Builder, scalar: Value) -> Value:
    """The same integer, of which LLVM knows nothing."""
    return builder.asm(ir.FunctionType(scalar.type, [scalar.type]), "", "=r,0", [scalar], False)


def load_again(builder: Builder, kind: Value, address: Value) -> Value:
    """Hides that the address was just read, or LLVM spills a sum to keep its bits."""
    return builder.load(pointer(builder, kind, _hidden(builder, address)), align=4)


def upper_half_mask(builder: Builder) -> Value:
    """Hidden, or LLVM turns it into a blend, which takes the multipliers' ports."""
    return broadcast(builder, _hidden(builder, I32(-1 << 16)))


def load_half_of_pairs(builder: Builder, address: Value, half: int, upper_mask: Value) -> Value:
    if half:
        return builder.bitcast(builder.and_(load_again(builder, INTS, address), upper_mask), FLOATS)
    bits = builder.load(pointer(builder, INTS, address), align=4)
    return builder.bitcast(builder.shl(bits, INTS([16] * LANES)), FLOATS)


def _narrow(builder: Builder, form: int, values: Value) -> Value:
    """Round to nearest, ties to even, and give the bits."""
    if form == F32:
        return builder.bitcast(values, INTS)
    if form == I8:
        return builder.trunc(builder.fptosi(rounded(builder, values), INTS), _BYTES)
    if form == F16 or HAS_AVX512_BF16:
        kind = _HALVES if form == F16 else ir.VectorType(BFLOAT, LANES)
        return builder.bitcast(builder.fptrunc(values, kind), _SHORTS)
    bits, sixteen = builder.bitcast(values, INTS), INTS([16] * LANES)
    odd = builder.and_(builder.lshr(bits, sixteen), INTS([1] * LANES))
    raised = builder.add(bits, builder.add(odd, INTS([0x7FFF] * LANES)))
    return builder.trunc(builder.lshr(raised, sixteen), _SHORTS)


@primitive(vector(int64, int64, int64))
def load_as(builder: Builder, form: Value, address: Value, index: Value) -> Value:
    with builder.goto_entry_block():
        result = builder.alloca(FLOATS)
    for case in cases(builder, form, FORMATS):
        builder.store(load_widened(builder, case, address, index), result)
    return builder.load(result)


@primitive(void(int64, int64, int64, vector, int64))
def store_as(
    builder: Builder, form: Value, address: Value, index: Value, values: Value, count: Value
) -> None:
    """Store the first `count` lanes, or all if there are fewer."""
    for case in cases(builder, form, FORMATS):
        bits = _narrow(builder, case, values)
        target = pointer(builder, bits.type, address, index)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES))) as (whole, part):
            with whole:
                builder.store(bits, target, align=1)
            with part:
                name = f"llvm.masked.store.v{LANES}{bits.type.element}.p0"
                mask = leading_lanes(builder, count)
                call(builder, name, ir.VoidType(), bits, target, I32(1), mask)
