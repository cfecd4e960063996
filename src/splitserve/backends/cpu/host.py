"""What the kernels take from the CPU that Numba compiles for."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_ENABLED = {flag[1:] for flag in FEATURES.split(",") if flag.startswith("+")}

IS_X86 = platform.machine() == "x86_64"
HAS_FLOAT16 = "f16c" in _ENABLED or not IS_X86  # conversions, not arithmetic
HAS_AVX512_BF16 = "avx512bf16" in _ENABLED
# Intel's cores with AMX have the instruction too, at under half the rate of widening and FMA.
HAS_BF16_DOT = HAS_AVX512_BF16 and "amx-tile" not in _ENABLED
LANES = 16 if "avx512f" in _ENABLED else 8 if "avx" in _ENABLED else 4  # float32s in a vector
HAS_INT8_DOT = "avx512vnni" in _ENABLED
HAS_INT16_DOT = ("avx512bw" if LANES == 16 else "avx2") in _ENABLED
PREFETCHES_INTO_L1 = "sse4a" in _ENABLED and LANES < 16  # AMD's before Zen 4, whatever the hint
LINE_BYTES = 64

# A tile's sums, one row of weights and a broadcast input fill the 32 or 16 vector registers.
TILE_ROWS = 6
TILE_VECTORS = 2 if IS_X86 and LANES < 16 else 4
TILE_COLUMNS = TILE_VECTORS * LANES
