"""The draw that `reference.sample` defines, without a sort."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cpu.host import LANES
from splitserve.backends.cpu.jit import kernel
from splitserve.backends.cpu.logits import edit, peak_logit, score
from splitserve.backends.cpu.simd import (
    LOG2_E,
    exp2,
    float32s,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)
from splitserve.engine.batch import SamplingBatch

_CHUNK = 8 * LANES
_MAX_NOISE = 16.7  # of the largest 23-bit uniform
_USUAL_UNIFORM, _USUAL_NOISE = 0.99, 4.61  # a uniform under the first gives noise under the second


class Drawn(NamedTuple):
    """Room for a step's results; see `scores_by_sample` and `faults_by_sample`."""

    samples: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int32]
    peaks: NDArray[np.float32]

    @classmethod
    def room_for(cls, sampling: SamplingBatch) -> "Drawn":
        scores = len(sampling.scored)
        num_top_logprobs = int(sampling.scored[:, 2].max()) if scores else 0
        return cls(
            np.empty(len(sampling.temperatures), np.int32),
            np.empty((scores, 1 + num_top_logprobs), np.float32),
            np.zeros((scores, num_top_logprobs), np.int32),
            np.empty((2, len(sampling.temperatures)), np.float32),
        )


def scratch_bytes(vocab_size: int) -> int:
    return 2 * 4 * (vocab_size + LANES)  # the tokens' weights, and the logits before their edits


@kernel
def sample(
    logits: int, vocab_size: int, sampling: SamplingBatch, drawn: Drawn, index: int, scratch: int
) -> None:
    """Overwrites the row of logits, which is padded to whole vectors."""
    padded = vocab_size + -vocab_size % LANES
    for padding in range(vocab_size, padded):
        float32s(logits)[padding] = -np.inf
    scored, unedited = -1, scratch + 4 * padded
    for entry in range(len(sampling.scored)):
        if sampling.scored[entry, 0] == index:
            scored = entry
            for i in range(0, vocab_size, LANES):
                store(unedited, i, load(logits, i))
    peak = drawn.peaks[0, index] = drawn.peaks[1, index] = peak_logit(logits, vocab_size)
    if len(sampling.penalties.starts) or len(sampling.shifts.starts) or len(sampling.masked):
        edit(logits, vocab_size, sampling, index)
        drawn.peaks[1, index] = peak_logit(logits, vocab_size)
    token = drawn.samples[index] = _draw(logits, vocab_size, sampling, index, scratch)
    if scored >= 0:
        target = token if sampling.scored[scored, 1] < 0 else sampling.scored[scored, 1]
        score(unedited, vocab_size, peak, target, drawn.logprobs[scored], drawn.top_ids[scored])


@kernel
def _draw(logits: int, vocab_size: int, sampling: SamplingBatch, index: int, scratch: int) -> int:
    row, best = float32s(logits), _argmax(logits, vocab_size)
    temperature, peak = sampling.temperatures[index], row[best]
    if temperature <= 0:
        return best

    floor = np.float32(-np.inf)
    if 0 < sampling.top_ks[index] < vocab_size:
        for i in range(0, vocab_size, LANES):
            store(scratch, i, splat(1.0))
        floor = _cutoff(logits, scratch, vocab_size, peak, sampling.top_ks[index])
    if sampling.top_ps[index] < 1:
        for i in range(0, vocab_size, LANES):
            x = load(logits, i)
            weights = exp2((x - splat(peak)) / splat(temperature) * splat(LOG2_E))
            store(scratch, i, where_at_least(x, splat(floor), weights))
        mass = sampling.top_ps[index] * _mass(logits, scratch, vocab_size, floor)
        floor = _cutoff(logits, scratch, vocab_size, peak, mass)

    # Gumbel-max. Few tokens are near enough to the leader to be worth two logarithms.
    key, coldness = sampling.noise_keys[index], 1 / np.float64(temperature)
    least = np.log(np.float64(sampling.min_ps[index]))
    lead = -np.log(-np.log(_uniform(key, best)))
    for token in range(vocab_size):
        merit = (np.float64(row[token]) - peak) * coldness
        if row[token] >= floor and merit >= least and merit + _MAX_NOISE > lead:
            uniform = _uniform(key, token)
            if uniform > _USUAL_UNIFORM or merit + _USUAL_NOISE > lead:
                merit -= np.log(-np.log(uniform))
                if merit > lead:
                    best, lead = token, merit
    return best


@kernel
def _argmax(logits: int, vocab_size: int) -> int:
    peak, first = np.float32(-np.inf), 0
    for start in range(0, vocab_size, _CHUNK):
        peaks = splat(-np.inf)
        for i in range(start, min(start + _CHUNK, vocab_size), LANES):
            peaks = maximum(load(logits, i), peaks)
        if lane_max(peaks) > peak:
            peak, first = lane_max(peaks), start
    for token in range(first, vocab_size):
        if float32s(logits)[token] == peak:
            return token
    return 0  # every logit is NaN, and the row's peak says so


@kernel
def _mass(logits: int, weights: int, vocab_size: int, floor: np.float32) -> float:
    total = splat(0.0)
    for i in range(0, vocab_size, LANES):
        total = total + where_at_least(load(logits, i), splat(floor), load(weights, i))
    return float(lane_sum(total))


@kernel
def _cutoff(logits: int, weights: int, vocab_size: int, peak: float, mass: float) -> np.float32:
    """The highest floor, up to `peak`, that keeps `mass`: a bisection of all float32s in order."""
    low, high = -0x7F800000, 0x7F800000  # the infinities
    while low < high:
        middle = (low + high + 1) >> 1
        floor = _float_of_rank(middle)
        if floor <= peak and _mass(logits, weights, vocab_size, floor) >= mass:
            low = middle
        else:
            high = middle - 1
    return _float_of_rank(low)


@kernel
def _float_of_rank(rank: int) -> np.float32:
    magnitude = np.int32(abs(rank)).view(np.float32)
    return np.float32(-magnitude if rank < 0 else magnitude)


@kernel
def _uniform(key: int, token: int) -> float:
    bits = np.uint64(key) + np.uint64(token + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (float(bits >> np.uint64(41)) + 0.5) / 2**23
