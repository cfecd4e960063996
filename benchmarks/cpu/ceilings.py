"""What this machine's cores can read and multiply, and so how fast any server could be."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numba
import torch
from numba import void

from benchmarks.cpu.race import BATCH, BATCH_REQUESTS, LONG_TOKENS, SINGLE
from splitserve.backends.cpu import simd, tile
from splitserve.backends.cpu.host import HAS_BF16_DOT, LANES
from splitserve.backends.cpu.jit import Builder, Value, primitive
from splitserve.backends.cpu.memory import map_zeros
from splitserve.models.spec import ModelSpec

_READ_BYTES = 512 * 2**20
_STREAMS = 4  # a core reads fastest from a few places at once
_CHAINS, _REPEATS = 12, 20_000_000  # enough independent sums to hide the multiplier's latency


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    flops_per_s: float  # in bfloat16 where the CPU has a dot product for it

    def step_s(self, spec: ModelSpec, sequences: int, start: int, end: int) -> float:
        """The least time for tokens `start:end` of each sequence, with 16-bit weights and KV."""
        head = spec.vocab_size * spec.hidden_size
        q_width, body = spec.heads * spec.head_dim, spec.body_weights
        attended = (end - start) * (start + end + 1) // 2
        flops = 2 * (body * (end - start) + head + 2 * attended * q_width * spec.layers)
        read = 2 * (body + head + sequences * start * spec.kv_values_per_token)
        return max(sequences * flops / self.flops_per_s, read / self.bytes_per_s)

    def limits(self, spec: ModelSpec) -> tuple[float, float, float]:
        """The best possible figures for the single, batch and long workloads."""

        def decode_s(sequences: int, tokens_in: int, tokens_out: int) -> float:
            positions = range(tokens_in, tokens_in + tokens_out - 1)
            return sum(self.step_s(spec, sequences, at, at + 1) for at in positions)

        batch_s = self.step_s(spec, BATCH_REQUESTS, 0, BATCH[0]) + decode_s(BATCH_REQUESTS, *BATCH)
        return (
            (SINGLE[1] - 1) / decode_s(1, *SINGLE),
            BATCH_REQUESTS * BATCH[1] / batch_s,
            self.step_s(spec, 1, 0, LONG_TOKENS),
        )


def measure_ceilings(cores: list[int]) -> Ceilings:
    buffers = {core: map_zeros(_READ_BYTES).view(torch.float32).fill_(1) for core in cores}

    def best_s(kernel: Callable[[int], object]) -> float:
        def on_core(core: int) -> None:
            os.sched_setaffinity(0, [core])
            kernel(buffers[core].data_ptr())

        times_s = []
        with ThreadPoolExecutor(len(cores)) as threads:
            for _ in range(12):
                began_s = time.perf_counter()
                list(threads.map(on_core, cores))
                times_s.append(time.perf_counter() - began_s)
        return min(times_s)

    flops = _REPEATS * _CHAINS * LANES * (4 if HAS_BF16_DOT else 2)
    return Ceilings(
        len(cores) * _READ_BYTES / best_s(_read), len(cores) * flops / best_s(_multiply)
    )


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _read(address: int) -> float:
    total, stream_floats = simd.load(address, 0), _READ_BYTES // 4 // _STREAMS
    for at in range(0, stream_floats, LANES):
        for stream in range(_STREAMS):
            simd.prefetch(address + 4 * (stream * stream_floats + at) + 1024)
            total = simd.maximum(total, simd.load(address, stream * stream_floats + at))
    return float(simd.lane_sum(total))


@primitive(void(numba.int64))
def _multiply_add_chains(builder: Builder, address: Value) -> None:
    add = tile.dot_pairs if HAS_BF16_DOT else simd.fma
    factor = simd.load(builder, address, simd.I64(_CHAINS * LANES))
    places = [simd.I64(chain * LANES) for chain in range(_CHAINS)]
    sums = [
        numba.core.cgutils.alloca_once_value(builder, simd.load(builder, address, at))
        for at in places
    ]
    with numba.core.cgutils.for_range(builder, simd.I64(_REPEATS)):
        for total in sums:
            builder.store(add(builder, factor, factor, builder.load(total)), total)
    for at, total in zip(places, sums, strict=True):
        simd.store(builder, address, at, builder.load(total))


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def _multiply(address: int) -> None:
    _multiply_add_chains(address)
