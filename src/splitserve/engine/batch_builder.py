"""Flattens the scheduler's plan into a batch."""

import numpy as np

from splitserve.engine.batch import Batch, Sampling
from splitserve.engine.scheduler import Plan


def build_batch(plan: Plan, block_size: int) -> Batch:
    """Call it once a plan, before the step in flight is handed to `Scheduler.update`."""
    token_ids: list[int] = []
    sample_rows: list[int] = []
    draws: list[tuple[int, int, int, int]] = []
    shaping: list[tuple[float, float]] = []
    banned: list[tuple[int, int]] = []
    for sequence, start, end, sampled in plan.chunks:
        token_ids += sequence.tokens[start:end]
        if end > len(sequence.tokens):
            token_ids.append(-1 - sequence.sample_index)
        if sampled and (params := sequence.params):
            sequence.sample_index = len(sample_rows)
            sample_rows.append(len(token_ids) - 1)
            draws.append((params.seed, params.choice, end, params.top_k))
            shaping.append((params.temperature, params.top_p))
            if end - sequence.prompt_tokens < params.min_tokens:
                banned += [(sequence.sample_index, stop) for stop in params.stop_token_ids]

    starts = np.array([chunk.start for chunk in plan.chunks], np.int32)
    ends = np.array([chunk.end for chunk in plan.chunks], np.int32)
    tables = [chunk.sequence.blocks for chunk in plan.chunks]
    query_starts = _offsets(ends - starts)
    table_starts = _offsets(np.array([len(table) for table in tables]))
    block_tables = np.frombuffer(bytearray().join(tables), np.int32)
    owners = np.repeat(np.arange(len(tables)), ends - starts)
    positions = np.arange(len(token_ids), dtype=np.int32) + (starts - query_starts[:-1])[owners]
    blocks = block_tables[table_starts[owners] + positions // block_size].astype(np.int64)

    seeds, choices, draw_positions, top_ks = np.array(draws, np.int64).reshape(-1, 4).T
    temperatures, top_ps = np.array(shaping, np.float32).reshape(-1, 2).T.copy()
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=positions,
        slots=blocks * block_size + positions % block_size,
        query_starts=query_starts,
        context_lens=ends,
        table_starts=table_starts,
        block_tables=block_tables,
        sample_rows=np.array(sample_rows, np.int32),
        sampling=Sampling(
            temperatures=temperatures,
            top_ks=top_ks.astype(np.int32),
            top_ps=top_ps,
            noise_keys=_mix(_mix(seeds) ^ (choices << 32 | draw_positions)),
            banned=np.array(banned, np.int32).reshape(-1, 2),
        ),
    )


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on int64."""
    bits = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return (bits ^ bits >> 31).astype(np.int64)
