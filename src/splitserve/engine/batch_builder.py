"""Flattens the scheduler's plan into a batch."""

import numpy as np

from splitserve.engine.batch import Batch, Sampling
from splitserve.engine.scheduler import Plan

_PACKED_PARAMS = np.dtype(
    [("seed", "i8"), ("choice", "i8"), ("top_k", "i8"), ("temperature", "f4"), ("top_p", "f4")]
)


def build_batch(plan: Plan, block_size: int) -> Batch:
    """Call it once a plan, before the step in flight is handed to `Scheduler.update`."""
    token_ids: list[int] = []
    draws: list[bytes] = []
    banned: list[tuple[int, int]] = []
    for sequence, start, end, sampled in plan.chunks:
        tokens = sequence.tokens
        token_ids += tokens[start:end]
        if end > len(tokens):
            token_ids.append(-1 - sequence.sample_index)
        if sampled and (params := sequence.params) is not None:
            sequence.sample_index = len(draws)
            draws.append(params.packed)
            if end - sequence.prompt_tokens < params.min_tokens:
                banned += [(sequence.sample_index, stop) for stop in params.stop_token_ids]

    sequences, *columns = zip(*plan.chunks, strict=True)
    starts, ends, is_sampled = (np.fromiter(column, np.int32) for column in columns)
    sampled_chunks = np.flatnonzero(is_sampled)
    tables = [sequence.blocks for sequence in sequences]
    query_starts = _offsets(ends - starts)
    table_starts = _offsets(np.fromiter(map(len, tables), np.int32))
    block_tables = np.frombuffer(bytearray().join(tables), np.int32)
    owners = np.repeat(np.arange(len(tables)), ends - starts)
    positions = np.arange(len(token_ids), dtype=np.int32) + (starts - query_starts[:-1])[owners]
    blocks = block_tables[table_starts[owners] + positions // block_size].astype(np.int64)

    draw = np.frombuffer(b"".join(draws), _PACKED_PARAMS)
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=positions,
        slots=blocks * block_size + positions % block_size,
        query_starts=query_starts,
        context_lens=ends,
        table_starts=table_starts,
        block_tables=block_tables,
        sample_rows=query_starts[sampled_chunks + 1] - 1,
        sampling=Sampling(
            temperatures=draw["temperature"].copy(),
            top_ks=draw["top_k"].astype(np.int32),
            top_ps=draw["top_p"].copy(),
            noise_keys=_mix(_mix(draw["seed"]) ^ (draw["choice"] << 32 | ends[sampled_chunks])),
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
