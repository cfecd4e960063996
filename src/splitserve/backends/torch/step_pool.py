"""The pool as one batch sees it: where each layer's bytes lie, and which of them the batch uses."""

import dataclasses
import functools

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.torch.compressed import CompressedRows, window_slots
from splitserve.backends.torch.planes import Plane, Slots, Strides, indices
from splitserve.backends.torch.states import Segments, StatePiece, cut_into_rounds
from splitserve.backends.torch.tiles import Bucket, first_seen, make_buckets
from splitserve.engine.batch import Batch
from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import (
    AttentionCache,
    CachePlan,
    CompressedCache,
    LatentCache,
    StateCache,
    row_bytes,
)


class StepPool:
    """Works out a group's indices when its first layer asks, and keeps them for the others."""

    def __init__(
        self, batch: Batch, plan: CachePlan, pool: Tensor, options: RunnerOptions, is_fp8: bool
    ) -> None:
        self._batch, self._pool, self._options, self._is_fp8 = batch, pool, options, is_fp8
        self._layout, self._places = plan
        self._new_slots: dict[int, Slots] = {}
        self._buckets: dict[tuple[int, bool], list[Bucket]] = {}

    def plane(self, layer: str, number: int) -> Plane:
        """A layer has two: its keys and values, or its latents and its indexer's keys."""
        cache, _, offset = self._places[layer]
        if isinstance(cache, LatentCache):
            widths = cache.latent_dim + cache.rope_dim, cache.index_dim
        else:
            assert isinstance(cache, AttentionCache)
            widths = cache.key_dim, cache.value_dim
        if number:
            offset += self._layout.block_size * row_bytes(widths[0], self._options.kv_value_bytes)
        return Plane(self._pool, offset, widths[number], self._options, self._is_fp8)

    def compressed_rows(self, layer: str) -> CompressedRows:
        cache, group, offset = self._places[layer]
        assert isinstance(cache, CompressedCache)
        size = self._layout.block_size
        options = dataclasses.replace(self._options, block_size=cache.block_rows(size))
        strides = dataclasses.replace(self._strides(group), block_size=options.block_size)
        plane = Plane(self._pool, offset, cache.width, options, self._is_fp8)
        return CompressedRows(plane, strides, size, cache.ratio)

    def new_slots(self, layer: str) -> Slots:
        """Those of the batch's own tokens."""
        group = self._places[layer].group
        if group not in self._new_slots:
            slots = indices(self._batch.tables(group).slots[None], self._pool.device)
            self._new_slots[group] = Slots(slots, self._strides(group))
        return self._new_slots[group]

    def window_slots(self, layer: str, tokens: NDArray[np.intp]) -> Slots:
        """Those of the windows that end at these tokens of the batch."""
        group = self._places[layer].group
        slots = window_slots(self._batch, self._layout, group, tokens)
        return Slots(indices(slots, self._pool.device), self._strides(group))

    def buckets(self, layer: str) -> list[Bucket]:
        cache, group, _ = self._places[layer]
        is_chunked = isinstance(cache, AttentionCache) and cache.is_chunked
        if (group, is_chunked) not in self._buckets:
            batch, window = self._batch, self._layout.groups[group].window
            self._buckets[group, is_chunked] = make_buckets(
                batch,
                batch.tables(group),
                first_seen(batch.positions, window, is_chunked),
                self._strides(group),
                self._options.dtype,
                self._pool.device,
            )
        return self._buckets[group, is_chunked]

    @functools.cached_property
    def rounds(self) -> list[list[Segments]]:
        return cut_into_rounds(self._batch, self._pool.device)

    def state_piece(self, layer: str, is_convolution: bool = False) -> StatePiece:
        cache, group, offset = self._places[layer]
        assert isinstance(cache, StateCache)
        parts = self._own_parts(group), self._layout.groups[group].part_bytes
        if is_convolution:
            return StatePiece(self._pool, *parts, offset, cache.conv_values)
        return StatePiece(self._pool, *parts, offset + 4 * cache.conv_values, cache.state_values)

    def _own_parts(self, group: int) -> int:
        return len(self._layout.groups[group].own_parts(0, self._layout.ranks))

    def _strides(self, group: int) -> Strides:
        layout, value_bytes = self._layout, self._options.kv_value_bytes
        block, part = self._pool.shape[1], layout.groups[group].part_bytes
        return Strides(
            layout.block_size, block // value_bytes, part // value_bytes, self._own_parts(group)
        )
