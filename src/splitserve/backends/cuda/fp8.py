"""FP8 (e4m3) numbers, held as bytes. Before sm_89 no instruction converts them."""

import triton
import triton.language as tl

LIMIT = tl.constexpr(448.0)


@triton.jit
def from_fp8(bits: tl.tensor, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Exact in each of the dtypes."""
    if HAS_FP8:
        values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In a float16's fields the same bits stand for a 256th of the value, subnormals included.
        wide = bits.to(tl.int8, bitcast=True).to(tl.int16)
        values = (wide << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256
    return values.to(DTYPE)


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """Of float32, to the nearest and ties to even. What exceeds the limit becomes the limit."""
    size = tl.minimum(tl.abs(values), LIMIT)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 2**14).to(tl.int32, bitcast=True) & 15  # the sum counts in steps of 2^-9
    sign = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 1 / 64, subnormal, normal) | sign).to(tl.uint8)
