"""A vector of `LANES` float32s as a Numba type.

Memory is given as an address and an index in elements. Nothing here reorders a sum, so a
result never depends on how the compiler unrolled the loop around it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int64, types, void
from numba.core import cgutils
from numba.extending import models, register_model

from splitserve.backends.cpu.host import LANES, PREFETCHES_INTO_L1
from splitserve.backends.cpu.jit import Builder, Value, kernel, primitive

Vector = Any
BYTE, I16, I32, I64, FLOAT = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
LOG2_E = float(np.log2(np.e))

_VectorType = type("VectorType", (types.Type,), {"__module__": __name__})
vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def pointer(builder: Builder, kind: Any, address: Value, index: Value = None) -> Value:
    """To a value of type `kind`, which starts `index` scalars after `address`."""
    start = builder.inttoptr(address, getattr(kind, "element", kind).as_pointer())
    return builder.bitcast(builder.gep(start, [index or I64(0)]), kind.as_pointer())


def advance(builder: Builder, address: Value, count: Value, stride: Value) -> Value:
    return builder.add(address, builder.mul(count, stride))


def broadcast(builder: Builder, scalar: Value) -> Value:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, INTS(None))


def _larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: Builder, values: Value, combine: Callable[..., Value]) -> Value:
    for level in range(1, LANES.bit_length()):
        partners = INTS([lane ^ (LANES >> level) for lane in range(LANES)])
        values = combine(builder, values, builder.shuffle_vector(values, values, partners))
    return builder.extract_element(values, I32(0))


_binary = vector(vector, vector)
primitive(_binary, operator.add)(lambda builder, a, b: builder.fadd(a, b))
primitive(_binary, operator.sub)(lambda builder, a, b: builder.fsub(a, b))
primitive(_binary, operator.mul)(lambda builder, a, b: builder.fmul(a, b))
primitive(_binary, operator.truediv)(lambda builder, a, b: builder.fdiv(a, b))
maximum = primitive(_binary)(_larger)
splat = primitive(vector(float32))(broadcast)


@primitive(vector(vector))
def magnitude(builder: Builder, values: Value) -> Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, values)


@primitive(vector(vector))
def rounded(builder: Builder, values: Value) -> Value:
    return call(builder, f"llvm.rint.v{LANES}f32", FLOATS, values)


@primitive(float32(vector))
def first_lane(builder: Builder, values: Value) -> Value:
    return builder.extract_element(values, I32(0))


@primitive(float32(vector))
def lane_sum(builder: Builder, values: Value) -> Value:
    return _fold(builder, values, ir.IRBuilder.fadd)


@primitive(float32(vector))
def lane_max(builder: Builder, values: Value) -> Value:
    return _fold(builder, values, _larger)


@primitive(vector(vector, vector, vector))
def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


@primitive(vector(vector, vector, vector))
def where_at_least(builder: Builder, values: Value, floor: Value, kept: Value) -> Value:
    """`kept` in the lanes where `values >= floor`, and 0 in the others."""
    return builder.select(builder.fcmp_ordered(">=", values, floor), kept, FLOATS(None))


def leading_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed(
        "<", INTS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32))
    )


@primitive(vector(vector, int64))
def keep_first(builder: Builder, values: Value, count: Value) -> Value:
    return builder.select(leading_lanes(builder, count), values, FLOATS(None))


@primitive(vector(int64, int64))
def load(builder: Builder, address: Value, index: Value) -> Value:
    return builder.load(pointer(builder, FLOATS, address, index), align=4)


@primitive(void(int64, int64, vector))
def store(builder: Builder, address: Value, index: Value, values: Value) -> None:
    builder.store(values, pointer(builder, FLOATS, address, index), align=4)


@primitive(void(int64))
def prefetch(builder: Builder, address: Value) -> None:
    """Start reading a line into the second-level cache, if the CPU can. Any address will do.

    The first level can await fewer lines at once, which caps the rate at which a core reads. A CPU
    that fetches into it anyway is told not to keep the line. Weights and KV then pass by the
    last level, where the activations and Python stay from one step to the next.
    """
    line, locality = pointer(builder, BYTE, address), 0 if PREFETCHES_INTO_L1 else 2
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(locality), I32(1))


def _array_of(scalar: Any, kind: Any) -> Callable[..., Any]:
    return primitive(types.CPointer(scalar)(int64))(lambda b, address: pointer(b, kind, address))


float32s = _array_of(float32, FLOAT)
int8s = _array_of(types.int8, BYTE)
int16s = _array_of(types.int16, I16)
int32s = _array_of(types.int32, I32)
int64s = _array_of(int64, I64)

# 2**x on [-0.5, 0.5] to within float32's rounding, highest power first.
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 5, domain=[-0.5, 0.5])
_EXP2_TERMS = _EXP2.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(np.float32).tolist()


@primitive(vector(vector))
def exp2(builder: Builder, x: Value) -> Value:
    """2**x for x <= 127. It is exactly 0 from -127 down, -inf included, and NaN for NaN."""
    x = _larger(builder, FLOATS([-127.0] * LANES), x)
    # Adding this leaves round(x) + 127, the exponent field of 2**round(x), in the low bits.
    shifter = FLOATS([1.5 * 2**23 + 127] * LANES)
    shifted = builder.fadd(x, shifter)
    fraction = builder.fsub(x, builder.fsub(shifted, shifter))
    result = FLOATS(_EXP2_TERMS[:1] * LANES)
    for term in _EXP2_TERMS[1:]:
        result = fma(builder, result, fraction, FLOATS([term] * LANES))
    power = builder.shl(builder.bitcast(shifted, INTS), INTS([23] * LANES))
    return builder.fmul(result, builder.bitcast(power, FLOATS))


@kernel
def ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit
