"""Flattens the scheduler's plan into a batch."""

from array import array

import numpy as np

from splitserve.engine.batch import Batch, Sampling
from splitserve.engine.scheduler import Plan

_PACKED_PARAMS = np.dtype(
    [("seed", "i8"), ("choice", "i8"), ("top_k", "i8"), ("temperature", "f4"), ("top_p", "f4")]
)
_GAMMA, _FIRST_FACTOR, _SECOND_FACTOR = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def build_batch(plan: Plan, block_size: int) -> Batch:
    """Call it once a plan, before the step in flight is handed to `Scheduler.update`."""
    token_ids: list[int] = []
    draws: list[bytes] = []
    banned: list[tuple[int, int]] = []
    tables = []
    numbers: list[int] = []  # four for each chunk: NumPy converts one long list fastest
    for sequence, start, end, sampled in plan.chunks:
        tokens, table = sequence.tokens, sequence.blocks
        tables.append(table)
        numbers += end - start, len(table), end, sampled
        if end > len(tokens):
            token_ids += *tokens[start:], -1 - sequence.sample_index
        elif end - start == 1:
            token_ids.append(tokens[start])
        else:
            token_ids += tokens[start:end]
        if sampled and (params := sequence.params) is not None:
            sequence.sample_index = len(draws)
            draws.append(params.packed)
            if params.min_tokens and end - sequence.prompt_tokens < params.min_tokens:
                banned += [(sequence.sample_index, stop) for stop in params.stop_token_ids]

    counts, table_lens, ends, is_sampled = _int32s(numbers).reshape(-1, 4).T.copy()
    (sampled_chunks,) = is_sampled.nonzero()
    query_starts, table_starts = _offsets(counts), _offsets(table_lens)
    block_tables = np.frombuffer(bytearray().join(tables), np.int32)
    positions = np.arange(len(token_ids), dtype=np.int32) + (ends - query_starts[1:]).repeat(counts)
    blocks = block_tables[table_starts[:-1].repeat(counts) + positions // block_size]

    draw = np.frombuffer(b"".join(draws), _PACKED_PARAMS)
    return Batch(
        token_ids=_int32s(token_ids),
        positions=positions,
        slots=blocks.astype(np.int64) * block_size + positions % block_size,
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


def _int32s(values: list[int]) -> np.ndarray:
    return np.frombuffer(array("i", values), np.int32)


def _offsets(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on int64."""
    bits = values.view(np.uint64) + _GAMMA
    bits = (bits ^ bits >> 30) * _FIRST_FACTOR
    bits = (bits ^ bits >> 27) * _SECOND_FACTOR
    return (bits ^ bits >> 31).view(np.int64)
