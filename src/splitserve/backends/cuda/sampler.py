"""Draws tokens on the GPU as `reference.sample` defines it, in one launch and with no sort."""

import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.upload import stage
from splitserve.engine.batch import SamplingBatch

INFINITY = tl.constexpr(float("inf"))


def sample(out: Tensor, logits: Tensor, sampling: SamplingBatch) -> None:
    """Write a token for each sample to `out`: one in the vocabulary, even from NaN logits."""
    names = ("temperatures", "top_ks", "top_ps", "min_ps", "noise_keys")
    staged = stage({name: getattr(sampling, name) for name in names}, logits.device)
    vocab = logits.shape[1]
    span = min(8192, triton.next_power_of_2(vocab))
    _sample[(len(sampling.temperatures),)](
        out, logits, **staged, VOCAB=vocab, SPAN=span, num_warps=max(1, span // 512)
    )


@triton.jit
def _sample(
    out: tl.tensor,
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    temperature, key = tl.load(temperatures + index), tl.load(noise_keys + index)
    top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
    if temperature > 0:
        scale = 1 / tl.maximum(temperature, 1e-30)  # finite, so that the best logit scores 0
        cutoff, top = _finite_range(row, VOCAB, SPAN)
        if (top_k > 0) & (top_k < VOCAB):
            cutoff = _bisect(row, cutoff, top, top_k.to(tl.float32), None, VOCAB, SPAN)
        if top_p < 1:
            mass, _, _ = _weigh(row, cutoff, top, scale, VOCAB, SPAN)
            cutoff = _bisect(row, cutoff, top, top_p * mass, scale, VOCAB, SPAN)
        min_p = tl.load(min_ps + index)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, top + temperature * tl.log(min_p))
        token = _argmax(row, cutoff, top, scale, key, VOCAB, SPAN)
    else:
        token = _argmax(row, -INFINITY, 0.0, 1.0, None, VOCAB, SPAN)
    tl.store(out + index, token)


@triton.jit
def _read(row: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    values = tl.load(row + ids, ids < VOCAB, -INFINITY).to(tl.float32)
    return tl.maximum(values, -INFINITY)  # NaN becomes -inf


@triton.jit
def _finite_range(
    row: tl.tensor, VOCAB: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    low, high = tl.full([SPAN], INFINITY, tl.float32), tl.full([SPAN], -INFINITY, tl.float32)
    for start in range(0, VOCAB, SPAN):
        values = _read(row, start + tl.arange(0, SPAN), VOCAB)
        low = tl.minimum(low, tl.where(values > -INFINITY, values, INFINITY))
        high = tl.maximum(high, values)
    return tl.min(low), tl.max(high)


@triton.jit
def _bisect(
    row: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    needed: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The highest logit from `low` up such that the tokens at or above it weigh `needed`.

    Both bounds move to logits of the row, so every pass rules out at least one.
    """
    high = top
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        weight, least_above, most_below = _weigh(row, middle, top, scale, VOCAB, SPAN)
        low = tl.where(weight >= needed, least_above, low)
        high = tl.where(weight >= needed, high, most_below)
    return low


@triton.jit
def _weigh(
    row: tl.tensor,
    pivot: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight at or above `pivot`, and the nearest logit on each side of it.

    A token weighs its unnormalised probability, or 1 where there is no `scale`.
    """
    weight = tl.zeros([SPAN], tl.float32)
    above, below = tl.full([SPAN], INFINITY, tl.float32), tl.full([SPAN], -INFINITY, tl.float32)
    for start in range(0, VOCAB, SPAN):
        values = _read(row, start + tl.arange(0, SPAN), VOCAB)
        kept = values >= pivot
        weight += tl.where(kept, 1.0 if scale is None else tl.exp((values - top) * scale), 0.0)
        above = tl.where(kept, tl.minimum(above, values), above)
        below = tl.where(kept, below, tl.maximum(below, values))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _argmax(
    row: tl.tensor,
    cutoff: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The lowest id with the best score; noise is added where there is a `key`."""
    best, best_ids = tl.full([SPAN], -INFINITY, tl.float32), tl.zeros([SPAN], tl.int32)
    for start in range(0, VOCAB, SPAN):
        ids = start + tl.arange(0, SPAN)
        values = _read(row, ids, VOCAB)
        scores = (values - top) * scale
        if key is not None:
            scores += _gumbel_noise(key, ids)
        better = (values >= cutoff) & (scores > best)
        best, best_ids = tl.where(better, scores, best), tl.where(better, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCAB - 1))


@triton.jit
def _gumbel_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    uniform = ((bits >> 41).to(tl.int32).to(tl.float32) + 0.5) * (1 / 8388608)
    return -tl.log(-tl.log(uniform))
