"""Flattens the scheduler's output into a batch."""

import struct
from array import array
from collections.abc import Sequence

import numpy as np

from splitserve.engine.batch import NO_BLOCK, Batch, BlockTables, StateMoves
from splitserve.engine.step import SchedulerOutput


def build_batch(scheduled: SchedulerOutput, block_size: int) -> Batch:
    """Call it once a step, before the step in flight is handed to `Scheduler.update`."""
    token_ids: list[int] = []
    tables = []
    numbers: list[int] = []  # three for each chunk: NumPy converts one long list fastest
    for sequence, start, end, samples in scheduled.chunks:
        tokens = sequence.tokens
        tables.append(sequence.blocks)
        numbers += end - start, end, samples
        if end > len(tokens):
            token_ids += tokens[start:]
            token_ids += scheduled.drafts.get(sequence) or [-1 - sequence.sample_index]
        elif end - start == 1:
            token_ids.append(tokens[start])
        else:
            token_ids += tokens[start:end]

    counts, ends, sample_counts = _int32s(numbers).reshape(-1, 3).T.copy()
    query_starts = _offsets(counts)
    positions = _runs_up_to(ends, counts)
    sequences = (chunk[0] for chunk in scheduled.chunks)
    has_windows = scheduled.chunks and scheduled.chunks[0][0].windows
    windows = zip(*(sequence.windows for sequence in sequences), strict=True) if has_windows else ()
    first, *others = (_tables(each, counts, positions, block_size) for each in (tables, *windows))
    return Batch(
        token_ids=_int32s(token_ids),
        positions=positions,
        query_starts=query_starts,
        context_lens=ends,
        **first._asdict(),
        sample_rows=_runs_up_to(query_starts[1:], sample_counts),
        copies=tuple(scheduled.copies),
        windows=tuple(others),
        states=_state_moves(scheduled) if scheduled.states else None,
    )


def _tables(
    tables: "Sequence[array[int]]", counts: np.ndarray, positions: np.ndarray, block_size: int
) -> BlockTables:
    table_starts = _offsets(_int32s(list(map(len, tables))))
    block_tables = np.frombuffer(bytearray().join(tables), np.int32)
    blocks = block_tables[table_starts[:-1].repeat(counts) + positions // block_size]
    slots = blocks.astype(np.int64) * block_size + positions % block_size
    return BlockTables(slots, table_starts, block_tables)


def _state_moves(scheduled: SchedulerOutput) -> StateMoves:
    sources, rows, targets, first_row = array("i"), [], array("i"), 0
    for sequence, start, end, _ in scheduled.chunks:
        step = scheduled.states[sequence]
        sources.extend(step.source or [NO_BLOCK] * len(step.writes[0].blocks))
        for position, blocks in step.writes:
            rows.append(first_row + position - start - 1)
            targets.extend(blocks)
        first_row += end - start
    return StateMoves(
        np.frombuffer(sources, np.int32).reshape(len(scheduled.chunks), -1),
        _int32s(rows),
        np.frombuffer(targets, np.int32).reshape(len(rows), -1),
    )


def _int32s(values: list[int]) -> np.ndarray:
    return np.frombuffer(bytearray(struct.pack(f"{len(values)}i", *values)), np.int32)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def _runs_up_to(ends: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(end - length, end)` for each pair, end to end."""
    shifts = (ends - np.add.accumulate(lengths, dtype=np.int32)).repeat(lengths)
    runs: np.ndarray = np.arange(len(shifts), dtype=np.int32) + shifts
    return runs
