"""Cuts a batch's attention into dense tiles, once a step for all the layers that see alike."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.torch.planes import Slots, Strides, indices
from splitserve.engine.batch import Batch, BlockTables

TILE_VALUES = 1 << 25  # in the largest tensor that a tile makes, unless one query needs more
_TILE_QUERIES = 256  # more would spend too much on pairs that the causal mask hides
# Gathered at once, unless one sequence has more. On the CPU the copy should stay in the cache.
_BUCKET_KEYS = {"cpu": 1 << 12, "cuda": 1 << 16}
_FREE_PADDING_KEYS = 128  # padding to this many costs less than another bucket
_KEPT_MASK_VALUES = 1 << 20  # larger masks are made anew for each layer


class Tile(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor  # [sequences, queries, keys]: 0 where the query sees the key, and else -inf


class Bucket:
    """Sequences that bring equally many tokens, and see about equally many.

    Shorter ones are padded with their own last key: an unwritten slot may hold a NaN, and no mask
    would hide that.
    """

    def __init__(
        self, rows: Tensor, keys: Slots, seen: NDArray[np.int64], dtype: torch.dtype
    ) -> None:
        self.rows = rows  # [sequences, queries]: tokens of the batch
        self.keys = keys
        self.key_count = keys.slots.shape[1]
        self._seen = seen  # [2, sequences, queries]: the first key that each sees, and the last
        self._dtype = dtype
        self._kept: dict[int, list[Tile]] = {}

    def tiles(self, values_per_pair: int = 1) -> Iterator[Tile]:
        """The caller will make so many values for each pair of a query and a key."""
        size = TILE_VALUES // (len(self.rows) * self.key_count * values_per_pair)
        size = min(max(size, 1), _TILE_QUERIES)
        tiles = (self._tile(slice(at, at + size)) for at in range(0, self.rows.shape[1], size))
        if self.rows.numel() * self.key_count > _KEPT_MASK_VALUES:
            return tiles
        if size not in self._kept:
            self._kept[size] = list(tiles)
        return iter(self._kept[size])

    def _tile(self, queries: slice) -> Tile:
        seen, device = self._seen[:, :, queries], self.rows.device
        keys = slice(int(seen.min()), int(seen.max()) + 1)
        first, last = indices(seen, device)[..., None]
        numbers = torch.arange(keys.start, keys.stop, device=device)
        is_hidden = (numbers < first) | (numbers > last)
        mask = torch.zeros(is_hidden.shape, dtype=self._dtype, device=device)
        return Tile(queries, keys, mask.masked_fill_(is_hidden, -math.inf))


def first_seen(positions: NDArray[np.int32], window: int, is_chunked: bool) -> NDArray[np.int32]:
    if not window:
        return np.zeros_like(positions)
    return positions - positions % window if is_chunked else np.maximum(positions - window + 1, 0)


def make_buckets(
    batch: Batch,
    tables: BlockTables,
    firsts: NDArray[np.int32],  # [tokens]: from `first_seen`
    strides: Strides,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Bucket]:
    starts, size = batch.query_starts[:-1], strides.block_size
    key_counts = batch.context_lens - firsts[starts]
    buckets = []
    query_counts, most_keys = np.diff(batch.query_starts), _BUCKET_KEYS[device.type]
    for queries, members in _alike(query_counts.tolist(), key_counts.tolist(), most_keys):
        rows = starts[members, None] + np.arange(queries)
        origins = firsts[rows[:, :1]]
        positions = origins + np.arange(key_counts[members].max())
        positions = np.minimum(positions, batch.context_lens[members, None] - 1)
        blocks = tables.block_tables[tables.table_starts[members, None] + positions // size]
        keys = Slots(indices(blocks.astype(np.int64) * size + positions % size, device), strides)
        seen = np.stack([firsts[rows], batch.positions[rows]]) - origins
        buckets.append(Bucket(indices(rows, device), keys, seen, dtype))
    return buckets


def _alike(
    query_counts: list[int], key_counts: list[int], most_keys: int
) -> Iterator[tuple[int, list[int]]]:
    """Sequences whose key counts round up to the same power of two, so padding is under half."""
    alike = defaultdict[tuple[int, int], list[int]](list)
    for sequence, (queries, keys) in enumerate(zip(query_counts, key_counts, strict=True)):
        alike[queries, (max(keys, _FREE_PADDING_KEYS) - 1).bit_length()].append(sequence)
    for (queries, bits), members in alike.items():
        members.sort(key=key_counts.__getitem__)
        size = max(most_keys >> bits, 1)
        for at in range(0, len(members), size):
            yield queries, members[at : at + size]
