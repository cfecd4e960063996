"""Pads a batch to one of a few shapes, so that a captured CUDA graph can run it."""

import bisect
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cuda.tiling import ITEM_FIELDS, Tiling
from splitserve.backends.cuda.upload import Arrays
from splitserve.engine.batch import Batch
from splitserve.engine.runner import RunnerOptions

# A larger step keeps the GPU busy for longer than its launches take, and padding it costs more.
GRAPH_TOKENS = 512
LONG_CHUNK_TOKENS = 512  # a longer chunk is worth launches of its own
FLASH_CONTEXT_TOKENS = 32_768  # flash attention needs a copy of the KV, which takes from the pool


class Shape(NamedTuple):
    """All that decides which kernels a forward pass launches, and on which addresses."""

    tokens: int
    samples: int
    narrow_items: int
    wide_items: int


class Padding:
    def __init__(self, tiling: Tiling, options: RunnerOptions, has_flash: bool = False) -> None:
        """With flash attention, a step beyond the graphs lists its long chunks, and tiles none."""
        self._tiling, self._options, self._has_flash = tiling, options, has_flash
        self.buckets = token_buckets(graph_tokens(options))

    def graph_shapes(self) -> list[Shape]:
        """Largest first, so that the smaller graphs fit in the memory that it took."""
        shapes = {self._shape(tokens, wide) for tokens in self.buckets for wide in (False, True)}
        return sorted(shapes, reverse=True)

    def largest_shape(self) -> Shape:
        return self._shape(self._options.max_num_batched_tokens, wide=True)

    def large_shapes(self) -> list[Shape]:
        """Between them they launch every kernel of ours that a step beyond the graphs does."""
        shapes = [self.largest_shape()]
        while (tokens := shapes[-1].tokens // 2) > self.buckets[-1]:
            shapes.append(self._shape(tokens, wide=True))
        return shapes

    def pad(self, batch: Batch) -> tuple[Shape, Arrays]:
        """The forward pass's inputs. A batch beyond the last bucket keeps its own size."""
        uses_flash = self._has_flash and len(batch.token_ids) > self.buckets[-1]
        most_tokens = _most_tiled_tokens(batch) if uses_flash else math.inf
        narrow, wide = self._tiling.plan(batch, most_tokens=most_tokens)
        shape = Shape(len(batch.token_ids), len(batch.sample_rows), len(narrow), len(wide))
        if shape.tokens <= self.buckets[-1]:
            bucket = self.buckets[bisect.bisect_left(self.buckets, shape.tokens)]
            shape = self._shape(bucket, wide=len(wide) > 0)
        arrays = blank_inputs(shape)
        real: Arrays = {
            "token_ids": batch.token_ids,
            "positions": batch.positions,
            "blocks": batch.slots // self._options.block_size,
            "sample_rows": batch.sample_rows,
            "narrow_items": narrow,
            "wide_items": wide,
        }
        for name, values in real.items():
            arrays[name][: len(values)] = values
        if uses_flash:
            arrays["long_chunks"] = long_chunks(batch)
        return shape, arrays | {"block_tables": batch.block_tables}

    def _shape(self, tokens: int, wide: bool) -> Shape:
        sequences = min(tokens, self._options.max_num_seqs)
        narrow_items, wide_items = self._tiling.most_items(tokens, sequences)
        samples = min(tokens, self._options.max_samples)
        return Shape(tokens, samples, narrow_items, wide_items if wide else 0)


def graph_tokens(options: RunnerOptions) -> int:
    """The largest step that runs in a graph."""
    decodes_and_tail = options.max_num_seqs + options.block_size
    return min(max(GRAPH_TOKENS, decodes_and_tail), options.max_num_batched_tokens)


def long_chunks(batch: Batch) -> NDArray[np.int32]:
    """A row for each: its start and end in the batch, its context, and its table's start."""
    starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
    chunks = np.stack([starts, ends, batch.context_lens, batch.table_starts[:-1]], axis=1)
    return np.compress(ends - starts > _most_tiled_tokens(batch), chunks, axis=0)


def _most_tiled_tokens(batch: Batch) -> NDArray[np.float64]:
    return np.where(batch.context_lens <= FLASH_CONTEXT_TOKENS, LONG_CHUNK_TOKENS, math.inf)


def token_buckets(limit: int) -> list[int]:
    """1, 2, 4, 8, then steps of 8 that widen to at most a quarter of the size, up to `limit`."""
    buckets = [1]
    while (last := buckets[-1]) < limit:
        step = max(min(last, 8), 1 << last.bit_length() >> 3)
        buckets.append(min(last + step, limit))
    return buckets


def blank_inputs(shape: Shape) -> Arrays:
    """A step of padding alone, which neither reads nor writes the pool.

    The tables come last: their size is the only one that the shape does not fix.
    """
    return {
        "token_ids": np.zeros(shape.tokens, np.int32),
        "positions": np.zeros(shape.tokens, np.int32),
        "blocks": np.full(shape.tokens, -1, np.int32),
        "sample_rows": np.zeros(shape.samples, np.int32),
        "narrow_items": np.zeros((shape.narrow_items, ITEM_FIELDS), np.int32),
        "wide_items": np.zeros((shape.wide_items, ITEM_FIELDS), np.int32),
        "block_tables": np.zeros(1, np.int32),
    }
