"""Cuts a step's attention into items of work that fill the GPU.

A row is one query head of one token. The heads that share a KV head are adjacent rows, so a
tile of rows reads each key once for all of them. An item is a tile against a range of keys.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cuda.card import Card
from splitserve.engine.batch import Batch
from splitserve.models.spec import ModelSpec

# An item's fields, as the attention kernel reads them. One of all zeros is padding.
FIRST_ROW, END_ROW, SHIFT, TABLE_START, FIRST_KEY, END_KEY, SPLIT, SPLITS = range(8)
ITEM_FIELDS = 8
MAX_SPLITS = 64  # one program merges them all


@dataclass(frozen=True, kw_only=True)
class Tile:
    rows: int
    keys: int  # read in one turn of the loop
    warps: int
    stages: int
    registers: int | None  # a limit for each thread
    full_items: int  # as many as fill the GPU; with fewer, long contexts are split
    min_split_keys: int


@dataclass(frozen=True, kw_only=True)
class Tiling:
    group: int  # query heads to a KV head
    narrow: Tile  # for decode, which memory bandwidth bounds
    wide: Tile  # for prefill, which the matrix rate bounds

    @classmethod
    def choose(cls, spec: ModelSpec, value_bytes: int, card: Card) -> "Tiling":
        """The sizes that were fastest on an H100 for heads of 128, shrunk until they fit."""
        row_bytes = padded_dim(spec.head_dim) * value_bytes

        def fit(rows: int, keys: int, min_split_keys: int) -> Tile:
            if value_bytes == 4:  # no matrix unit does true float32, so tiles live in registers
                rows, keys = min(rows, 32), 32
            # Shared memory holds the queries, and two turns' keys and values.
            while (rows + 4 * keys) * row_bytes > 0.9 * card.shared_bytes:
                rows, keys = (rows // 2, keys) if rows > keys or keys == 16 else (rows, keys // 2)
            warps = max(4, rows // 16)
            # Two programs on a processor overlap one's softmax with the other's products.
            paired = warps == 8 and row_bytes <= 256 and card.capability == 90
            return Tile(
                rows=rows,
                keys=keys,
                warps=warps,
                stages=3,
                registers=128 if paired else None,
                full_items=max(1, 2 * card.processors // spec.kv_heads),
                min_split_keys=min_split_keys,
            )

        group = spec.heads // spec.kv_heads
        return cls(group=group, narrow=fit(16, 128, 128), wide=fit(128, 64, 256))

    @property
    def narrow_tokens(self) -> int:
        """The most tokens that a sequence may bring and still take narrow tiles."""
        return max(1, self.narrow.rows // self.group)

    def plan(self, batch: Batch) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The narrow items and the wide ones, each [items, ITEM_FIELDS]."""
        is_wide = np.diff(batch.query_starts) > self.narrow_tokens
        return (
            self._items(batch, np.flatnonzero(~is_wide), self.narrow),
            self._items(batch, np.flatnonzero(is_wide), self.wide),
        )

    def most_items(self, tokens: int, sequences: int) -> tuple[int, int]:
        """Bounds on what `plan` gives for any batch up to that size."""
        narrow = min(tokens, sequences) * -(-self.group // self.narrow.rows)
        wide_sequences = min(sequences, tokens // (self.narrow_tokens + 1))
        wide = tokens * self.group // self.wide.rows + wide_sequences
        return narrow + self.narrow.full_items, wide_sequences and wide + self.wide.full_items

    def _items(self, batch: Batch, sequences: NDArray[np.intp], tile: Tile) -> NDArray[np.int32]:
        if not len(sequences):
            return np.zeros((0, ITEM_FIELDS), np.int32)
        starts, ends = batch.query_starts[sequences], batch.query_starts[sequences + 1]
        owner, index = _enumerate(-((starts - ends) * self.group // tile.rows))
        tiles = np.zeros((len(owner), ITEM_FIELDS), np.int32)
        tiles[:, FIRST_ROW] = starts[owner] * self.group + index * tile.rows
        tiles[:, END_ROW] = np.minimum(tiles[:, FIRST_ROW] + tile.rows, ends[owner] * self.group)
        tiles[:, SHIFT] = (batch.context_lens[sequences] - ends)[owner]  # position - token index
        tiles[:, TABLE_START] = batch.table_starts[sequences][owner]
        tiles[:, END_KEY] = (tiles[:, END_ROW] - 1) // self.group + tiles[:, SHIFT] + 1
        # Longest first, so that no long item starts last. It also puts every split item among
        # the first `full_items`, which are all that the kernel has scratch space for.
        return _split(tiles[np.argsort(-tiles[:, END_KEY], kind="stable")], tile)


def padded_dim(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


def _split(tiles: NDArray[np.int32], tile: Tile) -> NDArray[np.int32]:
    """Give each tile a number of items in proportion to its keys."""
    keys = tiles[:, END_KEY].astype(np.int64)
    share = np.minimum(keys * tile.full_items // keys.sum(), keys // tile.min_split_keys)
    tiles[:, SPLITS] = np.maximum(np.minimum(share, MAX_SPLITS), 1)
    if share[0] < 2:
        return tiles
    owner, index = _enumerate(tiles[:, SPLITS])
    items, turns = tiles[owner], -(-keys[owner] // tile.keys)
    items[:, SPLIT] = index
    items[:, FIRST_KEY] = turns * index // items[:, SPLITS] * tile.keys
    items[:, END_KEY] = np.minimum(turns * (index + 1) // items[:, SPLITS] * tile.keys, keys[owner])
    return items


def _enumerate(counts: NDArray[np.int32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For counts [2, 1], owners [0, 0, 1] and indices [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
