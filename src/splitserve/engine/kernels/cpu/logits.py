"""Edits a row of logits before the draw, and scores a token in it. Rows end in -inf padding."""

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.batch import Sampling
from splitserve.engine.kernels.cpu.host import LANES
from splitserve.engine.kernels.cpu.jit import kernel
from splitserve.engine.kernels.cpu.simd import (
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
def edit(logits: int, vocab_size: int, sampling: Sampling, index: int) -> None:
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
    rival_ids: NDArray[np.int32],
) -> None:
    """`logprobs` gets the target's, and then those of the likeliest tokens."""
    total = splat(0.0)
    for i in range(0, vocab_size, LANES):
        total = total + exp2((load(logits, i) - splat(peak)) * splat(LOG2_E))

    row, rivals = float32s(logits), len(rival_ids)
    logprobs[0] = row[target]
    for place in range(1, rivals + 1):
        logprobs[place] = -np.inf
    for token in range(vocab_size if rivals else 0):
        if row[token] > logprobs[rivals]:  # an insertion sort, which few tokens get into
            place = rivals
            while place > 1 and row[token] > logprobs[place - 1]:
                logprobs[place], rival_ids[place - 1] = logprobs[place - 1], rival_ids[place - 2]
                place -= 1
            logprobs[place], rival_ids[place - 1] = row[token], token
    for place in range(rivals + 1):
        logprobs[place] = logprobs[place] - peak - np.log(lane_sum(total))
