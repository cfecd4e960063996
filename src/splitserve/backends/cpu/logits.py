"""Edits a row of logits before the draw, and scores a token in it. Rows end in -inf padding."""

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cpu.host import LANES
from splitserve.backends.cpu.jit import kernel
from splitserve.backends.cpu.simd import (
    LOG2_E,
    exp2,
    float32s,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    where_at_least,
)
from splitserve.engine.batch import SamplingBatch


@kernel
def peak_logit(logits: int, vocab_size: int) -> np.float32:
    """The largest, or NaN if any is NaN."""
    peaks, numbers = splat(-np.inf), splat(0.0)
    for i in range(0, vocab_size, LANES):
        values = load(logits, i)
        peaks = maximum(values, peaks)
        numbers = numbers + where_at_least(values, splat(-np.inf), splat(1.0))
    has_nan = lane_sum(numbers) < vocab_size + -vocab_size % LANES
    return np.float32(np.nan if has_nan else lane_max(peaks))


@kernel
def edit(logits: int, vocab_size: int, sampling: SamplingBatch, index: int) -> None:
    row, penalties, shifts = float32s(logits), sampling.penalties, sampling.shifts
    if len(penalties.starts):
        for entry in range(penalties.starts[index], penalties.starts[index + 1]):
            token, penalty = penalties.token_ids[entry], penalties.values[entry]
            row[token] = row[token] / penalty if row[token] > 0 else row[token] * penalty
    if len(shifts.starts):
        for entry in range(shifts.starts[index], shifts.starts[index + 1]):
            row[shifts.token_ids[entry]] += shifts.values[entry]
    for mask in range(len(sampling.masked)):
        if sampling.masked[mask] == index:
            for token in range(vocab_size):
                if not sampling.masks[mask, token >> 5] >> (token & 31) & 1:
                    row[token] = -np.inf


@kernel
def score(
    logits: int,
    vocab_size: int,
    peak: np.float32,
    target: int,
    logprobs: NDArray[np.float32],
    top_ids: NDArray[np.int32],
) -> None:
    """`logprobs` gets the target's, and then those of the likeliest tokens."""
    total = splat(0.0)
    for i in range(0, vocab_size, LANES):
        total = total + exp2((load(logits, i) - splat(peak)) * splat(LOG2_E))

    row, num_top_logprobs = float32s(logits), len(top_ids)
    logprobs[0] = row[target]
    for place in range(1, num_top_logprobs + 1):
        logprobs[place] = -np.inf
    for token in range(vocab_size if num_top_logprobs else 0):
        if row[token] > logprobs[num_top_logprobs]:  # an insertion sort, which few tokens get into
            place = num_top_logprobs
            while place > 1 and row[token] > logprobs[place - 1]:
                logprobs[place], top_ids[place - 1] = logprobs[place - 1], top_ids[place - 2]
                place -= 1
            logprobs[place], top_ids[place - 1] = row[token], token
    for place in range(num_top_logprobs + 1):
        logprobs[place] = logprobs[place] - peak - np.log(lane_sum(total))
