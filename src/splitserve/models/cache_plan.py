"""Packs what each layer keeps into cache groups, and says where in a block each layer lies."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.cache_layout import MAX_GROUPS, CacheGroup, CacheLayout, Kind
from splitserve.core.errors import StartupError

KV_SCALE_BYTES = 4  # in 8 bits, each token's key or value in each head has a float32 scale
_STATE_ALIGNMENT = 256  # so that a layer's state can be gathered in long runs


@dataclass(frozen=True, kw_only=True)
class AttentionCache:
    """A part is a KV head: K[token][key_dim], and then V[token][value_dim]."""

    heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    is_chunked: bool = False  # a query sees back to a multiple of `window`, as in Llama 4


@dataclass(frozen=True, kw_only=True)
class LatentCache:
    """One part: [token][latent_dim + rope_dim], and then an indexer's keys [token][index_dim]."""

    latent_dim: int
    rope_dim: int
    index_dim: int = 0


@dataclass(frozen=True, kw_only=True)
class CompressedCache:
    """One part: [row][width], with a row for each run of `ratio` tokens that ends in the block."""

    width: int
    ratio: int

    def block_rows(self, block_size: int) -> int:
        return -(-block_size // self.ratio)


@dataclass(frozen=True, kw_only=True)
class StateCache:
    """A part, in float32: a convolution's last inputs, and then the state of its heads."""

    parts: int
    conv_values: int  # this and the next are of one part
    state_values: int


LayerCache = AttentionCache | LatentCache | CompressedCache | StateCache


class LayerPlace(NamedTuple):
    cache: LayerCache
    group: int
    offset_bytes: int  # inside each of the group's parts


class CachePlan(NamedTuple):
    layout: CacheLayout
    places: dict[str, LayerPlace]


def plan_cache(
    layers: Mapping[str, LayerCache], block_size: int, value_bytes: int, ranks: int = 1
) -> CachePlan:
    """The groups do not depend on `ranks`, so workers of any sizes can exchange blocks.

    The layers that keep every token make one group, and set the size of a block. Windowed layers
    fill as many groups of that size as they need.
    """
    sizes = {name: _part_bytes(cache, block_size, value_bytes) for name, cache in layers.items()}
    alike = defaultdict[CacheGroup, list[str]](list)
    for name, cache in layers.items():
        alike[_empty_group(cache)].append(name)
    _refuse_mixtures(list(alike))
    ordered = sorted(alike, key=lambda group: (group.kind == "state", not group.keeps_all))
    first = ordered[0]
    block_bytes = first.parts * sum(sizes[name] for name in alike[first])

    groups: list[CacheGroup] = []
    places = {}
    for like in ordered:
        limit = block_bytes // like.parts if like.window else None
        for names in _cut(alike[like], sizes, limit):
            offset = 0
            for name in names:
                places[name] = LayerPlace(layers[name], len(groups), offset)
                offset += sizes[name]
            groups.append(CacheGroup(like.kind, len(names), like.parts, offset, like.window))
    if len(groups) > MAX_GROUPS:
        raise StartupError(f"its layers need {len(groups)} cache groups; the limit is {MAX_GROUPS}")
    return CachePlan(CacheLayout(block_size, tuple(groups), ranks), places)


def row_bytes(values: int, value_bytes: int) -> int:
    """Of one token's vector. In 8 bits, a block's rows are followed by their scales."""
    return values * value_bytes + (KV_SCALE_BYTES if values and value_bytes == 1 else 0)


def _part_bytes(cache: LayerCache, block_size: int, value_bytes: int) -> int:
    if isinstance(cache, StateCache):
        size = 4 * (cache.conv_values + cache.state_values)
        return size + -size % _STATE_ALIGNMENT
    if isinstance(cache, CompressedCache):
        return cache.block_rows(block_size) * row_bytes(cache.width, value_bytes)
    if isinstance(cache, LatentCache):
        rows = cache.latent_dim + cache.rope_dim, cache.index_dim
    else:
        rows = cache.key_dim, cache.value_dim
    return block_size * sum(row_bytes(values, value_bytes) for values in rows)


def _empty_group(cache: LayerCache) -> CacheGroup:
    if isinstance(cache, StateCache):
        return CacheGroup("state", parts=cache.parts)
    if isinstance(cache, LatentCache | CompressedCache):
        return CacheGroup("latent")
    kind: Kind = "window" if cache.window else "full"
    return CacheGroup(kind, parts=cache.heads, window=cache.window)


def _refuse_mixtures(groups: list[CacheGroup]) -> None:
    if all(group.kind == "state" for group in groups):
        raise StartupError("it has no attention layer, and at least one is needed")
    if sum(group.keeps_all for group in groups) > 1:
        raise StartupError("its layers with full attention differ in their KV heads")
    if sum(group.kind == "state" for group in groups) > 1:
        raise StartupError("its recurrent layers differ in their heads")


def _cut(names: list[str], sizes: Mapping[str, int], limit: int | None) -> list[list[str]]:
    """Into runs of at most `limit` bytes, and at least one layer."""
    runs: list[list[str]] = [[]]
    for name in names:
        if (
            limit is not None
            and runs[-1]
            and sum(map(sizes.__getitem__, [*runs[-1], name])) > limit
        ):
            runs.append([])
        runs[-1].append(name)
    return runs
