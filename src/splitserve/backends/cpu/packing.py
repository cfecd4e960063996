"""Lays a matrix out as the linear layers read it.

It becomes [TILE_VECTORS][panel][step][LANES outputs][a step's values], so a task reads a few
stretches of memory from front to back, which a core does faster than one. Quantised values are
packed in 32-bit words, and their scales lie apart, as [panel][group][TILE_COLUMNS].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.backends.cpu.byte_tile import BLOCK_BYTES
from splitserve.backends.cpu.formats import (
    BLOCK,
    BYTE_BLOCKS,
    FORMATS,
    PLAIN_FORMATS,
    input_format,
    native_format,
    pairing,
    value_bytes,
)
from splitserve.backends.cpu.host import (
    HAS_AVX512_BF16,
    HAS_INT16_DOT,
    LANES,
    TILE_COLUMNS,
    TILE_VECTORS,
)
from splitserve.backends.cpu.memory import Arena
from splitserve.backends.cpu.simd import ceil_div
from splitserve.backends.cpu.widening import FP8, INT4, INT8, WIDENED_STEPS
from splitserve.models.quantised import Quantised, Weight

# A slice of a panel is multiplied with every row while the next is prefetched. CPUs with
# AVX-512's bfloat16 have larger caches, and measure faster with more.
_SLICE_BYTES = (96 if HAS_AVX512_BF16 else 24) << 10
_CODINGS = {torch.int8: INT8, torch.uint8: INT4, torch.float8_e4m3fn: FP8}


class Packed(NamedTuple):
    """The fields of an `Op` that describe its matrix."""

    form: int
    steps: int
    step_bytes: int
    input_step_bytes: int
    slice_steps: int
    coding: int = 0
    group: int = 0
    weights: int = 0
    panels: int = 0
    scales: int = 0
    order: int = 0
    bias: int = 0


def pack(parts: Sequence[Weight], dtype: torch.dtype, arena: Arena) -> Packed:
    """Each panel takes an equal run of rows from every part."""
    if quantised := [part for part in parts if isinstance(part, Quantised)]:
        return _pack_quantised(quantised, dtype, arena)
    plain, form = [part for part in parts if isinstance(part, Tensor)], native_format(dtype)
    stored = plain[0].dtype
    if dtype == torch.float32 and PLAIN_FORMATS[stored] in FORMATS:
        dtype, form = stored, PLAIN_FORMATS[stored]  # 16 bits widen exactly
    pair = pairing(form)
    rows = _panels(plain, pair).to(dtype).contiguous()
    steps, step_bytes = rows.shape[1] // pair, pair * value_bytes(form) * LANES
    input_step_bytes = pair * value_bytes(input_format(form))
    packed = Packed(form, steps, step_bytes, input_step_bytes, _slice_steps(steps, step_bytes))
    return _with_weights(packed, rows.view(torch.int32) if pair == 2 else rows, arena)


def _pack_quantised(parts: list[Quantised], dtype: torch.dtype, arena: Arena) -> Packed:
    first, coding = parts[0], _CODINGS[parts[0].values.dtype]
    scales = _panels([_scale_words(part) for part in parts], 1)
    group = first.group if scales.shape[1] > 1 else ceil_div(first.shape[1], BLOCK) * BLOCK
    has_dot = coding != FP8 and HAS_INT16_DOT and dtype != torch.float32 and group % BLOCK == 0
    rows = _panels([part.values.view(torch.uint8) for part in parts], BLOCK if has_dot else 8)
    depth = rows.shape[1]
    if coding == INT8:
        rows = rows ^ 128  # the dot product takes one side unsigned
    elif coding == INT4:
        first_four, last_four = rows.unflatten(1, (-1, 2, 4)).unbind(2)  # of each word's eight
        rows = (first_four | last_four << 4).flatten(1)
    if has_dot:
        steps = depth // BLOCK
        step_bytes = rows.shape[1] * LANES // steps
        packed = Packed(
            BYTE_BLOCKS, steps, step_bytes, BLOCK_BYTES, _slice_steps(steps, step_bytes)
        )
    else:
        form = input_format(native_format(dtype))
        steps = depth // pairing(form)
        packed = Packed(form, steps, rows.shape[1] * LANES // steps, 4, WIDENED_STEPS)
    packed = packed._replace(
        coding=coding,
        group=group,
        scales=arena.keep(scales.unflatten(0, (-1, TILE_COLUMNS)).transpose(1, 2)),
        order=0 if first.order is None else arena.keep(first.order.int()),
    )
    return _with_weights(packed, rows.contiguous().view(torch.int32), arena)


def _scale_words(weight: Quantised) -> Tensor:
    """A zero point takes the last four bits of its scale, which a 16-bit scale does not use."""
    bits = weight.scales.contiguous().view(torch.int32)
    return bits if weight.zeros is None else bits & ~15 | weight.zeros


def _panels(parts: list[Tensor], column_unit: int) -> Tensor:
    run = TILE_COLUMNS // len(parts)
    rows, columns = -parts[0].shape[0] % run, -parts[0].shape[1] % column_unit
    if rows or columns:
        parts = [F.pad(part, (0, columns, 0, rows)) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.unflatten(0, (-1, run)) for part in parts], dim=1).flatten(0, 1)


def _slice_steps(steps: int, step_bytes: int) -> int:
    return ceil_div(steps, ceil_div(TILE_VECTORS * steps * step_bytes, _SLICE_BYTES))


def _with_weights(packed: Packed, rows: Tensor, arena: Arena) -> Packed:
    strips = rows.unflatten(0, (-1, TILE_VECTORS, LANES)).permute(1, 0, 3, 2)
    return packed._replace(weights=arena.keep(strips), panels=strips.shape[1])
