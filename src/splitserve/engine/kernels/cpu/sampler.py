"""The draw that `reference.sample` defines, without a sort."""

import numpy as np

from splitserve.engine.kernels.cpu.host import LANES
from splitserve.engine.kernels.cpu.jit import kernel
from splitserve.engine.kernels.cpu.program import Step
from splitserve.engine.kernels.cpu.simd import (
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

_CHUNK = 8 * LANES
_MAX_NOISE = 16.7  # of the largest 23-bit uniform
_USUAL_UNIFORM, _USUAL_NOISE = 0.99, 4.61  # a uniform under the first gives noise under the second


@kernel
def sample(logits: int, vocab_size: int, step: Step, index: int, scratch: int) -> int:
    """Overwrites the row of logits, which is padded to whole vectors."""
    row = float32s(logits)
    for padding in range(vocab_size, vocab_size + -vocab_size % LANES):
        row[padding] = -np.inf
    for ban in range(len(step.banned)):
        if step.banned[ban, 0] == index and 0 <= step.banned[ban, 1] < vocab_size:
            row[step.banned[ban, 1]] = -np.inf
    best = _argmax(logits, vocab_size)
    temperature, peak = step.temperatures[index], row[best]
    if temperature <= 0:
        return best

    floor = np.float32(-np.inf)
    if 0 < step.top_ks[index] < vocab_size:
        for i in range(0, vocab_size, LANES):
            store(scratch, i, splat(1.0))
        floor = _cutoff(logits, scratch, vocab_size, peak, step.top_ks[index])
    if step.top_ps[index] < 1:
        for i in range(0, vocab_size, LANES):
            x = load(logits, i)
            weights = exp2((x - splat(peak)) / splat(temperature) * splat(LOG2_E))
            store(scratch, i, where_at_least(x, splat(floor), weights))
        mass = step.top_ps[index] * _mass(logits, scratch, vocab_size, floor)
        floor = _cutoff(logits, scratch, vocab_size, peak, mass)

    # Gumbel-max. Few tokens are near enough to the leader to be worth two logarithms.
    key, coldness = step.noise_keys[index], 1 / np.float64(temperature)
    lead = -np.log(-np.log(_uniform(key, best)))
    for token in range(vocab_size):
        score = (np.float64(row[token]) - peak) * coldness
        if row[token] >= floor and score + _MAX_NOISE > lead:
            uniform = _uniform(key, token)
            if uniform > _USUAL_UNIFORM or score + _USUAL_NOISE > lead:
                score -= np.log(-np.log(uniform))
                if score > lead:
                    best, lead = token, score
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
    return 0  # every logit is NaN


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
