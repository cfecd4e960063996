"""Draws and scores tokens on the CPU as `reference.sample` and `reference.score` define it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.torch.ranking import top_indices
from splitserve.engine.batch import SamplingBatch

_SLAB_LOGITS = 1 << 18  # drawn from at once: their float64 copies should stay in the cache


def sample(out: Tensor, logits: Tensor, sampling: SamplingBatch) -> None:
    """Write a token for each sample to `out`: one in the vocabulary, even from NaN logits."""
    rows, tokens = logits.float().numpy(), out.numpy()
    tokens[:] = rows.argmax(axis=1)
    peaks = rows[np.arange(len(rows)), tokens]
    drawn = np.flatnonzero((sampling.temperatures > 0) & np.isfinite(peaks))
    size = max(_SLAB_LOGITS // rows.shape[1], 1)
    for some in (drawn[at : at + size] for at in range(0, len(drawn), size)):
        scores = rows[some].astype(np.float64)
        scores -= peaks[some, None]
        scores /= sampling.temperatures[some, None]
        samples, ids = np.nonzero(scores >= _cutoffs(scores, sampling, some)[:, None])
        noisy = np.full_like(scores, -np.inf)
        noisy[samples, ids] = scores[samples, ids] + _noise(sampling.noise_keys[some][samples], ids)
        tokens[some] = noisy.argmax(axis=1)


def score(logits: Tensor, sampling: SamplingBatch, samples: Tensor) -> tuple[Tensor, Tensor]:
    """The arguments of `scores_by_sample`."""
    rows, targets, num_top_logprobs = torch.tensor(sampling.scored).long().T
    scored = logits[rows].float()
    ids = top_indices(scored, int(num_top_logprobs.max()))
    tokens = torch.where(targets < 0, samples[rows], targets)
    return scored.log_softmax(1).gather(1, torch.cat([tokens[:, None], ids], dim=1)), ids


def _cutoffs(
    scores: NDArray[np.float64], sampling: SamplingBatch, samples: NDArray[np.intp]
) -> NDArray[np.float64]:
    """The least score that each row keeps. Its best score is 0."""
    vocab_size = scores.shape[1]
    top_ks, top_ps = sampling.top_ks[samples], sampling.top_ps[samples]
    top_ks = np.where(top_ks > 0, np.minimum(top_ks, vocab_size), vocab_size)
    with np.errstate(divide="ignore"):
        cutoffs: NDArray[np.float64] = np.log(sampling.min_ps[samples].astype(np.float64))
    cut = np.flatnonzero((top_ks < vocab_size) | (top_ps < 1))
    if len(cut):
        ranked, rows = np.sort(scores[cut])[:, ::-1], np.arange(len(cut))
        kth = ranked[rows, top_ks[cut] - 1]
        is_kept = ranked >= kth[:, None]
        width = is_kept.sum(axis=1).max()
        mass = (np.exp(ranked[:, :width]) * is_kept[:, :width]).cumsum(axis=1)
        last = (mass < top_ps[cut, None] * mass[:, -1:]).sum(axis=1)
        least = np.where(top_ps[cut] < 1, ranked[rows, last], kth)
        cutoffs[cut] = np.maximum(cutoffs[cut], least)
    return cutoffs


def _noise(keys: NDArray[np.int64], ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """`reference.gumbel_noise`, of these tokens only."""
    bits = (ids + 1).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys.view(np.uint64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    uniform = ((bits >> np.uint64(41)).astype(np.float64) + 0.5) / 2**23
    return np.asarray(-np.log(-np.log(uniform)))
