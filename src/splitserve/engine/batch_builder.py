"""Flattens the scheduler's output into a batch."""

import struct

import numpy as np

from splitserve.engine.batch import Batch
from splitserve.engine.step import SchedulerOutput


def build_batch(scheduled: SchedulerOutput, block_size: int) -> Batch:
    """Call it once a step, before the step in flight is handed to `Scheduler.update`."""
    token_ids: list[int] = []
    tables = []
    numbers: list[int] = []  # four for each chunk: NumPy converts one long list fastest
    for sequence, start, end, samples in scheduled.chunks:
        tokens, table = sequence.tokens, sequence.blocks
        tables.append(table)
        numbers += end - start, len(table), end, samples
        if end > len(tokens):
            token_ids += tokens[start:]
            token_ids += scheduled.drafts.get(sequence) or [-1 - sequence.sample_index]
        elif end - start == 1:
            token_ids.append(tokens[start])
        else:
            token_ids += tokens[start:end]

    counts, table_lens, ends, sample_counts = _int32s(numbers).reshape(-1, 4).T.copy()
    query_starts, table_starts = _offsets(counts), _offsets(table_lens)
    block_tables = np.frombuffer(bytearray().join(tables), np.int32)
    positions = _runs_up_to(ends, counts)
    blocks = block_tables[table_starts[:-1].repeat(counts) + positions // block_size]
    return Batch(
        token_ids=_int32s(token_ids),
        positions=positions,
        slots=blocks.astype(np.int64) * block_size + positions % block_size,
        query_starts=query_starts,
        context_lens=ends,
        table_starts=table_starts,
        block_tables=block_tables,
        sample_rows=_runs_up_to(query_starts[1:], sample_counts),
        copies=tuple(scheduled.copies),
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
