"""Reads and writes the vectors that a layer keeps for each token."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import KV_SCALE_BYTES


def indices(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True)


@dataclass(frozen=True)
class Strides:
    """Of a cache group, counted in the values that the pool stores."""

    block_size: int
    block: int
    part: int
    parts: int  # this rank's


class Slots:
    """Some of a group's slots. All its layers share the indices that are worked out from them."""

    def __init__(self, slots: Tensor, strides: Strides) -> None:
        self.slots, self.strides = slots, strides  # int64 [sequences, tokens]
        self._starts: dict[int, Tensor] = {}

    def row_starts(self, width: int) -> Tensor:
        """In a plane at the start of each part, with rows this wide: [sequences, parts, tokens]."""
        if width not in self._starts:
            slots, strides = self.slots[:, None], self.strides
            parts = torch.arange(strides.parts, device=slots.device)[:, None] * strides.part
            blocks, tokens = slots // strides.block_size, slots % strides.block_size
            self._starts[width] = blocks * strides.block + tokens * width + parts
        return self._starts[width]


class Plane:
    """A layer's keys, values or latents: [token][width] in each part of each block."""

    def __init__(
        self, pool: Tensor, offset_bytes: int, width: int, options: RunnerOptions, is_fp8: bool
    ) -> None:
        self.width, self._dtype = width, options.dtype
        self._byte_dtype = torch.float8_e4m3fn if is_fp8 else torch.int8
        # A row begins at every value of these views, so one index names any token of any part.
        tail = pool.view(-1)[offset_bytes:]
        self._scales: Tensor | None = None
        if options.has_8_bit_kv:
            self._rows = tail.unfold(0, width, 1)
            self._scales = tail[options.block_size * width :].unfold(0, KV_SCALE_BYTES, 1)
        else:
            self._rows = tail.view(options.dtype).unfold(0, width, 1)

    def write(self, slots: Slots, vectors: Tensor) -> None:
        """`slots` is [1, tokens], and `vectors` is [tokens, parts, width]."""
        starts = slots.row_starts(self.width)[0].T
        if self._scales is None:
            self._rows[starts] = vectors.to(self._dtype)
        else:
            rounded, scales = to_8_bits(vectors.float(), self._byte_dtype)
            self._rows[starts] = rounded.view(torch.uint8)
            self._scales[slots.row_starts(KV_SCALE_BYTES)[0].T] = scales.view(torch.uint8)

    def read(self, slots: Slots) -> Tensor:
        """[sequences, parts, tokens, width]."""
        rows = _gathered(self._rows, slots)
        if self._scales is None:
            return rows
        scales = _gathered(self._scales, slots).view(torch.float32)
        return rows.view(self._byte_dtype).float().mul_(scales).to(self._dtype)


def to_8_bits(vectors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each vector in `dtype`, and its scale, as `reference.round_kv` defines them."""
    limit = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scales = vectors.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / limit
    scaled = (vectors / scales).clamp(-limit, limit)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def _gathered(rows: Tensor, slots: Slots) -> Tensor:
    starts = slots.row_starts(rows.shape[1])
    return rows.index_select(0, starts.view(-1)).view(*starts.shape, rows.shape[1])
