"""Attention over a short window, and over rows that each stand for a run of earlier tokens.

A row lies in the block of its run's last token, so it depends only on tokens that the block's hash
covers. A key is its own value, and one softmax spans the window, the rows and a sink.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.torch.planes import Plane, Slots, Strides
from splitserve.backends.torch.ranking import top_indices
from splitserve.backends.torch.tiles import TILE_VALUES, Bucket
from splitserve.core.cache_layout import CacheLayout
from splitserve.engine.batch import Batch


class Partial(NamedTuple):
    """Attention over some of the keys, in float32."""

    output: Tensor  # [..., heads, dim]
    log_sum: Tensor  # [..., heads]: of the softmax's terms, or -inf if no key is seen

    @classmethod
    def empty(cls, query: Tensor) -> "Partial":
        output = torch.zeros_like(query, dtype=torch.float32)
        return cls(output, output.new_full(query.shape[:-1], -math.inf))

    def put(self, rows: Tensor, part: "Partial") -> None:
        self.output[rows], self.log_sum[rows] = part


class CompressedRows(NamedTuple):
    """One layer's. The `block_size` of `strides` counts rows, and the other counts tokens."""

    plane: Plane
    strides: Strides
    block_size: int
    ratio: int

    def write(self, token_slots: Tensor, rows: Tensor) -> None:
        """`token_slots` is [rows]: those of the tokens that end the runs."""
        self.plane.write(self._slots(token_slots[None]), rows[:, None])

    def read(self, token_slots: Tensor, is_written: Tensor) -> Tensor:
        """From [..., rows] to float32 [..., rows, width]. No mask would hide an unwritten NaN."""
        slots = self._slots(token_slots.flatten(0, -2))
        rows = self.plane.read(slots).view(*token_slots.shape, -1)
        return rows.float().masked_fill_(~is_written[..., None], 0)

    def end_slots(self, bucket: Bucket) -> Tensor:
        return bucket.keys.slots[:, self.ratio - 1 :: self.ratio]

    def read_all(self, bucket: Bucket, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The rows [sequences, rows, width], and how many each query sees [sequences, queries]."""
        ends, counts = self.end_slots(bucket), (positions[bucket.rows] + 1) // self.ratio
        return self.read(ends, _leading(counts[:, -1], ends.shape[1])), counts

    def _slots(self, token_slots: Tensor) -> Slots:
        blocks, tokens = token_slots // self.block_size, token_slots % self.block_size
        return Slots(blocks * self.strides.block_size + tokens // self.ratio, self.strides)


def run_ends(batch: Batch, ratio: int) -> NDArray[np.intp]:
    """The tokens of the batch that end a run."""
    return np.flatnonzero((batch.positions + 1) % ratio == 0)


def window_slots(
    batch: Batch, layout: CacheLayout, group: int, tokens: NDArray[np.intp]
) -> NDArray[np.int64]:
    """Of the windows that end at these tokens of the batch: [tokens, window]."""
    tables, size = batch.tables(group), layout.block_size
    sequences = np.searchsorted(batch.query_starts, tokens, side="right") - 1
    steps_back = np.arange(layout.groups[group].window)[::-1]
    positions = np.maximum(batch.positions[tokens, None] - steps_back, 0)
    blocks = tables.block_tables[tables.table_starts[sequences, None] + positions // size]
    return np.asarray(blocks.astype(np.int64) * size + positions % size)


def select_rows(
    buckets: list[Bucket],
    positions: Tensor,
    rows: CompressedRows,
    query: Tensor,
    head_weights: Tensor,
    count: int,
) -> Tensor:
    """int32 [tokens, count], padded with -1."""
    selected = query.new_full((len(query), count), -1, dtype=torch.int32)
    for bucket in _with_rows(buckets, rows):
        keys, counts = rows.read_all(bucket, positions)
        for queries in _tiles(bucket, keys.shape[1] * query.shape[1]):
            tokens = bucket.rows[:, queries]
            logits = torch.einsum("sqhd,skd->sqhk", query[tokens].float(), keys).relu_()
            scores = torch.einsum("sqh,sqhk->sqk", head_weights[tokens], logits)
            is_seen = _leading(counts[:, queries], keys.shape[1])
            best = top_indices(scores.masked_fill_(~is_seen, -math.inf), min(count, keys.shape[1]))
            selected[tokens, : best.shape[2]] = best.where(is_seen.gather(2, best), -1).int()
    return selected


def attend_window(buckets: list[Bucket], plane: Plane, query: Tensor) -> Partial:
    """In this and the next two, `query` is float32 and scaled: [tokens, heads, dim]."""
    partial = Partial.empty(query)
    for bucket in buckets:
        keys = plane.read(bucket.keys)[:, 0].float()
        for queries, seen, mask in bucket.tiles(query.shape[1]):
            tokens = bucket.rows[:, queries]
            partial.put(tokens, _attend(query[tokens], keys[:, seen], mask == 0))
    return partial


def attend_all_rows(
    buckets: list[Bucket], positions: Tensor, rows: CompressedRows, query: Tensor
) -> Partial:
    partial = Partial.empty(query)
    for bucket in _with_rows(buckets, rows):
        keys, counts = rows.read_all(bucket, positions)
        for queries in _tiles(bucket, keys.shape[1] * query.shape[1]):
            tokens, is_seen = bucket.rows[:, queries], _leading(counts[:, queries], keys.shape[1])
            partial.put(tokens, _attend(query[tokens], keys, is_seen))
    return partial


def attend_selected_rows(
    buckets: list[Bucket], selected: Tensor, rows: CompressedRows, query: Tensor
) -> Partial:
    """Each token has keys of its own, so it is attended like a sequence of one."""
    partial = Partial.empty(query)
    for bucket in _with_rows(buckets, rows):
        ends = rows.end_slots(bucket)
        count = min(selected.shape[1], ends.shape[1])
        for queries in _tiles(bucket, count * max(query.shape[1:])):
            tokens = bucket.rows[:, queries]
            picks = selected[tokens, :count].long()
            slots = ends.gather(1, picks.clamp_min(0).flatten(1)).view(-1, count)
            tokens, is_seen = tokens.reshape(-1, 1), picks.view(-1, count) >= 0
            partial.put(tokens, _attend(query[tokens], rows.read(slots, is_seen), is_seen[:, None]))
    return partial


def merge(partials: list[Partial], sinks: Tensor) -> Tensor:
    log_sums = [partial.log_sum for partial in partials]
    *shares, _ = torch.stack([*log_sums, sinks.float().expand_as(log_sums[0])]).softmax(0)
    output = torch.zeros_like(partials[0].output)
    for partial, share in zip(partials, shares, strict=True):
        output.addcmul_(partial.output, share[..., None])
    return output


def _attend(query: Tensor, keys: Tensor, is_seen: Tensor) -> Partial:
    """`keys` is [sequences, keys, dim], and `is_seen` is [sequences, queries, keys]."""
    scores = torch.einsum("sqhd,skd->sqhk", query, keys)
    log_sum = scores.masked_fill_(~is_seen[:, :, None], -math.inf).logsumexp(-1)
    weights = scores.sub_(log_sum.nan_to_num(neginf=0)[..., None]).exp_()
    return Partial(torch.einsum("sqhk,skd->sqhd", weights, keys), log_sum)


def _with_rows(buckets: list[Bucket], rows: CompressedRows) -> list[Bucket]:
    return [bucket for bucket in buckets if bucket.key_count >= rows.ratio]


def _leading(counts: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=counts.device) < counts[..., None]


def _tiles(bucket: Bucket, values_per_query: int) -> list[slice]:
    sequences, queries = bucket.rows.shape
    size = max(TILE_VALUES // (sequences * values_per_query), 1)
    return [slice(at, at + size) for at in range(0, queries, size)]
