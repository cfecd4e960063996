"""Attention for the general path's pool, whose layers lie where a `CachePlan` puts them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.backends.cuda.attention import PagedAttention, Scoring
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.indexer import write_index_scores
from splitserve.backends.cuda.tiling import HeadShape, Tiling
from splitserve.backends.cuda.upload import stage
from splitserve.core.errors import StartupError
from splitserve.engine.batch import Batch
from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import (
    KV_SCALE_BYTES,
    AttentionCache,
    CachePlan,
    LatentCache,
    row_bytes,
)


class _Work(NamedTuple):
    """All that decides a layer's items."""

    group: int
    shape: HeadShape
    selected_count: int | None = None
    most_tokens: float = math.inf


class StepAttention:
    """One batch. It only reads the pool, so a layer's new rows must be stored first."""

    def __init__(
        self, batch: Batch, plan: CachePlan, pool: Tensor, options: RunnerOptions, card: Card
    ) -> None:
        self._batch, self._plan, self._options, self._card = batch, plan, options, card
        self._pool = pool if options.has_8_bit_kv else pool.view(options.dtype)
        self._launches: dict[_Work, list[tuple[PagedAttention, Tensor]]] = {}
        # Each holds megabytes of scratch space, so the groups of one shape share it.
        self._attention = functools.cache(functools.partial(PagedAttention, card=card))

    def attend(
        self,
        layer: str,
        query: Tensor,  # [tokens, heads, key_dim]
        scale: float,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """As `CacheStep.attend`: [tokens, heads, value_dim]."""
        (cache, group, _), layout = self._plan.places[layer], self._plan.layout
        assert isinstance(cache, AttentionCache)
        kv_heads = max(cache.heads // layout.ranks, 1)
        shape = HeadShape(query.shape[1], kv_heads, cache.key_dim, cache.value_dim)
        sinks = None if sinks is None else sinks.contiguous()
        scoring = Scoring(scale, cache.window, cache.is_chunked, sinks, softcap)
        return self._attend(layer, query, _Work(group, shape), scoring)

    def attend_latent(
        self,
        layer: str,
        query: Tensor,  # [tokens, heads, latent_dim + rope_dim], with the key weights absorbed
        scale: float,
        selected: Tensor | None = None,  # int32 [tokens, count], padded with -1
        most_tokens: float = math.inf,
    ) -> Tensor:
        """The weighted sums of latents: [tokens, heads, latent_dim].

        Without `selected`, the rows of a sequence that brings over `most_tokens` are not written.
        """
        cache, group, _ = self._plan.places[layer]
        assert isinstance(cache, LatentCache)
        shape = HeadShape(query.shape[1], 1, query.shape[2], cache.latent_dim, is_latent=True)
        selected = None if selected is None else selected.contiguous()
        work = _Work(group, shape, None if selected is None else selected.shape[1], most_tokens)
        return self._attend(layer, query, work, Scoring(scale, selected=selected))

    def index_scores(
        self, layer: str, query: Tensor, head_weights: Tensor, tokens: slice
    ) -> Tensor:
        """What `CacheStep.select` ranks, for some tokens: [tokens, their last position + 1]."""
        place, block_size = self._plan.places[layer], self._plan.layout.block_size
        assert isinstance(place.cache, LatentCache)
        latent_bytes = row_bytes(
            place.cache.latent_dim + place.cache.rope_dim, self._options.kv_value_bytes
        )
        positions = self._batch.positions[tokens]
        scores = query.new_empty(len(positions), positions.max() + 1, dtype=torch.float32)
        write_index_scores(
            scores,
            query[tokens].to(self._options.dtype).contiguous(),
            head_weights[tokens].contiguous(),
            self._planes(layer, 1, block_size * latent_bytes),
            self._token_arrays["positions"][tokens],
            self._token_arrays["table_starts"][tokens],
            self._tables[place.group],
            block_size,
            self._card,
        )
        return scores

    def _attend(self, layer: str, query: Tensor, work: _Work, scoring: Scoring) -> Tensor:
        group, shape = work.group, work.shape
        if work not in self._launches:
            self._launches[work] = self._plan_launches(work)
        query = query.to(self._options.dtype).contiguous()
        planes = self._planes(layer, shape.kv_heads)
        out = query.new_empty(len(query), shape.heads, shape.value_dim)
        for attention, items in self._launches[work]:
            attention(out, query, planes, items, self._tables[group], scoring)
        return out

    def _plan_launches(self, work: _Work) -> list[tuple[PagedAttention, Tensor]]:
        batch, layout, card = self._batch, self._plan.layout, self._card
        _refuse_unaligned_scales(work.shape, self._options)
        tiling = Tiling.choose(work.shape, self._options.dtype.itemsize, card)
        if work.selected_count is None:
            window = layout.groups[work.group].window
            narrow, wide = tiling.plan(batch, work.group, window, work.most_tokens)
        else:
            narrow, wide = tiling.plan_selected(batch, work.selected_count)
        staged = stage({"narrow": narrow, "wide": wide}, card.device)
        return [
            (self._attention(work.shape, layout.block_size, tile), items)
            for tile, items in ((tiling.narrow, staged["narrow"]), (tiling.wide, staged["wide"]))
            if len(items)
        ]

    def _planes(self, layer: str, parts: int, skipped_bytes: int = 0) -> Tensor:
        """[blocks, parts, values], where each part's values start at the layer's."""
        place, value_bytes = self._plan.places[layer], self._pool.itemsize
        part_values = self._plan.layout.groups[place.group].part_bytes // value_bytes
        by_part = self._pool[:, : parts * part_values].view(-1, parts, part_values)
        return by_part[:, :, (place.offset_bytes + skipped_bytes) // value_bytes :]

    @functools.cached_property
    def _tables(self) -> list[Tensor]:
        """Of each group that has them."""
        groups = range(1 + len(self._batch.windows))
        arrays = {str(group): self._batch.tables(group).block_tables for group in groups}
        return list(stage(arrays, self._card.device).values())

    @functools.cached_property
    def _token_arrays(self) -> dict[str, Tensor]:
        batch = self._batch
        table_starts = np.repeat(batch.table_starts[:-1], np.diff(batch.query_starts))
        return stage(
            {"positions": batch.positions, "table_starts": table_starts}, self._card.device
        )


def _refuse_unaligned_scales(shape: HeadShape, options: RunnerOptions) -> None:
    """The steps that a runner rehearses at start come here first."""
    for dim in shape.key_dim, shape.value_dim:
        if options.has_8_bit_kv and options.block_size * dim % KV_SCALE_BYTES:
            raise StartupError(
                f"8-bit KV on a GPU needs a --block-size of at least {KV_SCALE_BYTES} for heads "
                f"of {dim}; raise it, or leave --kv-cache-dtype at auto"
            )
