"""Cuts a step's attention into items of work that fill the GPU.

A row is one query head of one token. The heads that share a KV head are adjacent rows, so a
tile of rows reads each key once for all of them. An item is a tile against a range of keys.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from splitserve.backends.cuda.card import Card
from splitserve.engine.batch import Batch
from splitserve.models.spec import ModelSpec

# An item's fields, as the attention kernel reads them. One of all zeros is padding.
FIRST_ROW, END_ROW, SHIFT, TABLE_START, FIRST_KEY, END_KEY, SPLIT, SPLITS = range(8)
ITEM_FIELDS = 8
MAX_SPLITS = 64  # one program merges them all
Items = NDArray[np.int32]  # [items, ITEM_FIELDS]


class HeadShape(NamedTuple):
    """One rank's share of an attention layer."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    is_latent: bool = False  # a value is the start of its key

    @classmethod
    def of(cls, spec: ModelSpec) -> "HeadShape":
        return cls(spec.heads, spec.kv_heads, spec.head_dim, spec.head_dim)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rope_dim(self) -> int:
        """The end of a latent key. It is multiplied apart, so that 512 + 64 is not padded."""
        return self.key_dim - self.value_dim if self.is_latent else 0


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
    def choose(cls, shape: HeadShape, value_bytes: int, card: Card) -> "Tiling":
        """The sizes that were fastest on an H100 for heads of 128, shrunk until they fit.

        Those for heads beyond 256 were never timed: they are the largest that spill no registers.
        """
        row_bytes = padded_dim(shape.key_dim - shape.rope_dim) * value_bytes
        row_bytes += shape.rope_dim and padded_dim(shape.rope_dim) * value_bytes
        kv_bytes = row_bytes + (0 if shape.is_latent else padded_dim(shape.value_dim) * value_bytes)
        # Beyond 256 dims, the registers of a whole processor hold the sums of only 32 rows.
        is_deep = shape.value_dim > 256

        def fit(rows: int, keys: int, min_split_keys: int) -> Tile:
            if value_bytes == 4:  # no matrix unit does true float32, so tiles live in registers
                rows, keys = (16, 16) if is_deep else (min(rows, 32), 32)
            # Shared memory holds the queries, and two turns' keys and values.
            room = 0.9 * card.shared_bytes
            while rows * row_bytes + 2 * keys * kv_bytes > room and max(rows, keys) > 16:
                rows, keys = (rows // 2, keys) if rows > keys or keys == 16 else (rows, keys // 2)
            warps = 8 if is_deep else max(4, rows // 16)
            # Two programs on a processor overlap one's softmax with the other's products.
            paired = warps == 8 and row_bytes <= 256 and card.capability == 90
            return Tile(
                rows=rows,
                keys=keys,
                warps=warps,
                stages=3,
                registers=128 if paired else None,
                full_items=max(1, (1 if is_deep else 2) * card.processors // shape.kv_heads),
                min_split_keys=min_split_keys,
            )

        if is_deep:
            narrow, wide = fit(32 if shape.group > 16 else 16, 64, 128), fit(32, 64, 256)
        else:
            narrow, wide = fit(16, 128, 128), fit(128, 64, 256)
        return cls(group=shape.group, narrow=narrow, wide=wide)

    @property
    def narrow_tokens(self) -> int:
        """The most tokens that a sequence may bring and still take narrow tiles."""
        return max(1, self.narrow.rows // self.group)

    def plan(
        self, batch: Batch, cache_group: int = 0, window: int = 0, most_tokens: ArrayLike = math.inf
    ) -> tuple[Items, Items]:
        """The narrow items and the wide ones. They suit any window, and `window` best.

        A sequence that brings more than `most_tokens`, or than its entry there, gets none.
        """
        starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
        table_starts = batch.tables(cache_group).table_starts[:-1]
        runs = np.stack([starts, ends, batch.context_lens, table_starts])
        runs = runs[:, np.less_equal(ends - starts, most_tokens)]
        is_wide = runs[1] - runs[0] > self.narrow_tokens
        return (
            self._items(runs[:, ~is_wide], self.narrow, window),
            self._items(runs[:, is_wide], self.wide, window),
        )

    def plan_selected(self, batch: Batch, count: int) -> tuple[Items, Items]:
        """For tokens that each have a list of `count` keys. No two can share a tile."""
        tokens = np.arange(len(batch.positions))
        table_starts = np.repeat(batch.table_starts[:-1], np.diff(batch.query_starts))
        runs = np.stack([tokens, tokens + 1, np.full_like(tokens, count), table_starts])
        return self._items(runs, self.narrow), np.zeros((0, ITEM_FIELDS), np.int32)

    def most_items(self, tokens: int, sequences: int) -> tuple[int, int]:
        """Bounds on what `plan` gives for any batch up to that size."""
        narrow = min(tokens, sequences) * -(-self.group // self.narrow.rows)
        wide_sequences = min(sequences, tokens // (self.narrow_tokens + 1))
        wide = tokens * self.group // self.wide.rows + wide_sequences
        return narrow + self.narrow.full_items, wide_sequences and wide + self.wide.full_items

    def _items(self, runs: NDArray[np.int32], tile: Tile, window: int = 0) -> Items:
        """A column of `runs` is a range of tokens, and the context that it ends."""
        starts, ends, context_lens, table_starts = runs
        if not len(starts):
            return np.zeros((0, ITEM_FIELDS), np.int32)
        owner, index = _enumerate(-((starts - ends) * self.group // tile.rows))
        tiles = np.zeros((len(owner), ITEM_FIELDS), np.int32)
        tiles[:, FIRST_ROW] = starts[owner] * self.group + index * tile.rows
        tiles[:, END_ROW] = np.minimum(tiles[:, FIRST_ROW] + tile.rows, ends[owner] * self.group)
        tiles[:, SHIFT] = (context_lens - ends)[owner]  # position - token index
        tiles[:, TABLE_START] = table_starts[owner]
        tiles[:, END_KEY] = (tiles[:, END_ROW] - 1) // self.group + tiles[:, SHIFT] + 1
        # Longest first, so that no long item starts last. It also puts every split item among
        # the first `full_items`, which are all that the kernel has scratch space for.
        return _split(tiles[np.argsort(-tiles[:, END_KEY], kind="stable")], tile, window)


def padded_dim(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


def _split(tiles: Items, tile: Tile, window: int) -> Items:
    """Give each tile a number of items in proportion to the keys that it sees."""
    keys = tiles[:, END_KEY].astype(np.int64)
    seen = np.minimum(keys, window) if window else keys
    share = np.minimum(seen * tile.full_items // seen.sum(), seen // tile.min_split_keys)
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
