"""The `CacheStep` of the torch back end: finds what each layer keeps, and computes on it."""

import dataclasses
import functools

import torch
from torch import Tensor

from splitserve.backends.torch import attention, compressed, recurrences
from splitserve.backends.torch.latent import attend_latent, select
from splitserve.backends.torch.planes import Plane, Slots, Strides, indices
from splitserve.backends.torch.states import Segments, StatePiece, advance, cut_into_rounds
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


class TorchStep:
    """Making one carries out the batch's copies. `pool` is uint8 [blocks, block_bytes]."""

    def __init__(self, batch: Batch, plan: CachePlan, pool: Tensor, options: RunnerOptions) -> None:
        self._batch, self._plan, self._pool, self._options = batch, plan, pool, options
        self.token_ids = indices(batch.token_ids, pool.device)
        self.positions = indices(batch.positions, pool.device)
        self.sample_rows = indices(batch.sample_rows, pool.device)
        self._new_slots: dict[int, Slots] = {}
        self._buckets: dict[tuple[int, bool], list[Bucket]] = {}
        for source, target in batch.copies:
            pool[target] = pool[source]

    def attend(
        self,
        layer: str,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        scale: float,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        cache, group, offset = self._plan.places[layer]
        assert isinstance(cache, AttentionCache)
        keys = self._plane(offset, cache.key_dim)
        values = self._plane(offset + self._plane_bytes(cache.key_dim), cache.value_dim)
        if key is not None and value is not None:
            keys.write(self._slots(group), key)
            values.write(self._slots(group), value)
        output = query.new_empty(*query.shape[:2], cache.value_dim)
        for bucket in self._bucketed(group, cache.is_chunked):
            gathered = query[bucket.rows], keys.read(bucket.keys), values.read(bucket.keys)
            output[bucket.rows] = attention.attend(bucket, *gathered, scale, sinks, softcap)
        return output

    def select(
        self, layer: str, query: Tensor, key: Tensor, head_weights: Tensor, count: int
    ) -> Tensor:
        cache, group, offset = self._plan.places[layer]
        assert isinstance(cache, LatentCache)
        offset += self._plane_bytes(cache.latent_dim + cache.rope_dim)
        keys = self._plane(offset, cache.index_dim)
        keys.write(self._slots(group), key[:, None])
        count = min(count, int(self._batch.context_lens.max()))
        selected = query.new_empty(len(query), count, dtype=torch.int32)
        for bucket in self._bucketed(group):
            rows = bucket.rows
            selected[rows] = select(bucket, keys, query[rows], head_weights[rows], count)
        return selected

    def attend_latent(
        self,
        layer: str,
        query: Tensor,
        latent: Tensor,
        key_up: Tensor,
        value_up: Tensor,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        cache, group, offset = self._plan.places[layer]
        assert isinstance(cache, LatentCache)
        latents = self._plane(offset, cache.latent_dim + cache.rope_dim)
        latents.write(self._slots(group), latent[:, None])
        output = query.new_empty(*query.shape[:2], value_up.shape[1])
        for bucket in self._bucketed(group):
            rows = bucket.rows
            own = None if selected is None else selected[rows]
            output[rows] = attend_latent(bucket, latents, query[rows], key_up, value_up, scale, own)
        return output

    def recall(
        self, layer: str, key: Tensor, value: Tensor, ratio: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        cache, group, offset = self._plan.places[layer]
        assert isinstance(cache, AttentionCache)
        keys = self._plane(offset, cache.key_dim)
        values = self._plane(offset + self._plane_bytes(cache.key_dim), cache.value_dim)
        keys.write(self._slots(group), key[:, None])
        values.write(self._slots(group), value[:, None])
        ends = compressed.run_ends(self._batch, ratio)
        slots = compressed.window_slots(self._batch, self._plan.layout, group, ends)
        windows = Slots(indices(slots, self._pool.device), self._strides(group))
        positions = indices(self._batch.positions[ends], self._pool.device)
        return positions, keys.read(windows)[:, 0], values.read(windows)[:, 0]

    def select_compressed(
        self, layer: str, query: Tensor, rows: Tensor, head_weights: Tensor, count: int
    ) -> Tensor:
        kept, buckets = self._keep_compressed(layer, rows), self._bucketed(0)
        return compressed.select_rows(buckets, self.positions, kept, query, head_weights, count)

    def attend_compressed(
        self,
        layer: str,
        query: Tensor,
        key: Tensor,
        scale: float,
        sinks: Tensor,
        earlier: tuple[str, Tensor] | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        _, group, offset = self._plan.places[layer]
        keys, scaled = self._plane(offset, key.shape[1]), query.float() * scale
        keys.write(self._slots(group), key[:, None])
        partials = [compressed.attend_window(self._bucketed(group), keys, scaled)]
        if earlier is not None:
            kept, buckets = self._keep_compressed(*earlier), self._bucketed(0)
            if selected is None:
                partials.append(compressed.attend_all_rows(buckets, self.positions, kept, scaled))
            else:
                partials.append(compressed.attend_selected_rows(buckets, selected, kept, scaled))
        return compressed.merge(partials, sinks).to(query.dtype)

    def convolve(self, layer: str, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        taps = weight.permute(2, 0, 1).float().contiguous()
        recurrence = functools.partial(recurrences.convolve, taps=taps, bias=bias)
        piece = self._state_piece(layer, is_convolution=True)
        return advance(self._rounds, piece, recurrence, [inputs], inputs.new_empty(inputs.shape))

    def delta_rule(
        self, layer: str, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        inputs, output = [query, key, value, log_decay, beta], value.new_empty(value.shape)
        return advance(
            self._rounds, self._state_piece(layer), recurrences.delta_rule, inputs, output
        )

    def scan(
        self,
        layer: str,
        inputs: Tensor,
        time_step: Tensor,
        decay_rate: Tensor,
        b: Tensor,
        c: Tensor,
    ) -> Tensor:
        stepped = [inputs * time_step[..., None], time_step * decay_rate, b, c]
        output = time_step.new_empty(inputs.shape)
        return advance(self._rounds, self._state_piece(layer), recurrences.scan, stepped, output)

    def _keep_compressed(self, layer: str, rows: Tensor) -> compressed.CompressedRows:
        cache, group, offset = self._plan.places[layer]
        assert isinstance(cache, CompressedCache)
        size = self._plan.layout.block_size
        options = dataclasses.replace(self._options, block_size=cache.block_rows(size))
        strides = dataclasses.replace(self._strides(group), block_size=options.block_size)
        plane = Plane(self._pool, offset, cache.width, options)
        kept = compressed.CompressedRows(plane, strides, size, cache.ratio)
        slots = self._batch.slots[compressed.run_ends(self._batch, cache.ratio)]
        kept.write(indices(slots, self._pool.device), rows)
        return kept

    def _plane(self, offset_bytes: int, width: int) -> Plane:
        return Plane(self._pool, offset_bytes, width, self._options)

    def _plane_bytes(self, width: int) -> int:
        return self._plan.layout.block_size * row_bytes(width, self._options.kv_value_bytes)

    def _own_parts(self, group: int) -> int:
        layout = self._plan.layout
        return len(layout.groups[group].own_parts(0, layout.ranks))

    def _strides(self, group: int) -> Strides:
        layout, value_bytes = self._plan.layout, self._options.kv_value_bytes
        block, part = self._pool.shape[1], layout.groups[group].part_bytes
        return Strides(
            layout.block_size, block // value_bytes, part // value_bytes, self._own_parts(group)
        )

    def _slots(self, group: int) -> Slots:
        if group not in self._new_slots:
            slots = indices(self._batch.tables(group).slots[None], self._pool.device)
            self._new_slots[group] = Slots(slots, self._strides(group))
        return self._new_slots[group]

    def _bucketed(self, group: int, is_chunked: bool = False) -> list[Bucket]:
        if (group, is_chunked) not in self._buckets:
            batch, window = self._batch, self._plan.layout.groups[group].window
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
    def _rounds(self) -> list[list[Segments]]:
        return cut_into_rounds(self._batch, self._pool.device)

    def _state_piece(self, layer: str, is_convolution: bool = False) -> StatePiece:
        cache, group, offset = self._plan.places[layer]
        assert isinstance(cache, StateCache)
        parts = self._own_parts(group), self._plan.layout.groups[group].part_bytes
        if is_convolution:
            return StatePiece(self._pool, *parts, offset, cache.conv_values)
        return StatePiece(self._pool, *parts, offset + 4 * cache.conv_values, cache.state_values)
