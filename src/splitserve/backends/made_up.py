"""Batches that no scheduler made, for timing, checking and rehearsing a model at start."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.core.cache_layout import CacheLayout
from splitserve.engine.batch import NO_BLOCK, Batch, BlockTables, StateMoves


class Chunk(NamedTuple):
    """One sequence's share of a step. Give the same `blocks` to the chunk that goes on from it."""

    token_ids: Sequence[int]
    start: int  # the position of the first token
    blocks: Sequence[int]  # those of its state, and then for each depth one of each other group
    samples: int = 1  # of its last tokens

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def blocks_needed(layout: CacheLayout, tokens: int) -> int:
    """The length of `Chunk.blocks` for a sequence of this many tokens."""
    return layout.state_blocks + layout.blocks_for(tokens) * _paged_groups(layout)


def blank_chunk(layout: CacheLayout, tokens: int, context: int, samples: int = 1) -> Chunk:
    """Costs what a real one does, but keeps to the pool's first `blocks_needed(layout, 1)`."""
    state, blocks = layout.state_blocks, list(range(blocks_needed(layout, 1)))
    repeated = blocks[:state] + blocks[state:] * layout.blocks_for(context)
    return Chunk([0] * tokens, context - tokens, repeated, samples)


def made_up_batch(layout: CacheLayout, chunks: Sequence[Chunk]) -> Batch:
    query_starts = _offsets([len(chunk.token_ids) for chunk in chunks])
    first, *windows = (_tables(layout, group, chunks) for group in range(_paged_groups(layout)))
    ends = zip(chunks, query_starts[1:].tolist(), strict=True)
    states = None
    if layout.state_blocks:
        targets = np.array([chunk.blocks[: layout.state_blocks] for chunk in chunks], np.int32)
        is_new = np.array([[chunk.start == 0] for chunk in chunks])
        states = StateMoves(np.where(is_new, NO_BLOCK, targets), query_starts[1:] - 1, targets)
    return Batch(
        token_ids=_joined([chunk.token_ids for chunk in chunks]),
        positions=_joined([range(chunk.start, chunk.end) for chunk in chunks]),
        slots=first.slots,
        query_starts=query_starts,
        context_lens=np.array([chunk.end for chunk in chunks], np.int32),
        table_starts=first.table_starts,
        block_tables=first.block_tables,
        sample_rows=_joined([range(end - chunk.samples, end) for chunk, end in ends]),
        windows=tuple(windows),
        states=states,
    )


def _paged_groups(layout: CacheLayout) -> int:
    return sum(group.kind != "state" for group in layout.groups)


def _tables(layout: CacheLayout, group: int, chunks: Sequence[Chunk]) -> BlockTables:
    size, window = layout.block_size, layout.groups[group].window
    tables, slots = [], []
    for chunk in chunks:
        table = np.array(chunk.blocks[layout.state_blocks + group :: _paged_groups(layout)])
        if window:
            table[: max(chunk.start - window + 1, 0) // size] = NO_BLOCK
        positions = np.arange(chunk.start, chunk.end)
        slots.append(table[positions // size] * size + positions % size)
        tables.append(table.tolist())
    return BlockTables(np.concatenate(slots), _offsets(list(map(len, tables))), _joined(tables))


def _joined(runs: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    return np.concatenate([np.array(run, np.int32) for run in runs])


def _offsets(lengths: list[int]) -> NDArray[np.int32]:
    return np.cumsum([0, *lengths], dtype=np.int32)
