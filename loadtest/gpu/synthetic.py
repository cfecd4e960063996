"""Made-up models and batches, so that nothing has to be downloaded."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from splitserve.engine.batch import Batch, Edits, Sampling
from splitserve.engine.runner import RunnerOptions
from splitserve.model_spec import ModelSpec

LLAMA_8B = ModelSpec(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    norm_eps=1e-5,
    max_positions=131_072,
    rope={
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)


def small_spec(**changes: Any) -> ModelSpec:
    changes = {"vocab_size": 259, "hidden_size": 72, "intermediate_size": 1100} | changes
    return dataclasses.replace(LLAMA_8B, layers=2, **changes)


def server_options(dtype: torch.dtype, block_size: int = 16) -> RunnerOptions:
    return RunnerOptions(
        dtype=dtype,
        block_size=block_size,
        max_model_len=131_072,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
    )


@dataclasses.dataclass(frozen=True)
class RandomWeights:
    """The same values for the same name, scaled so that activations stay near 1."""

    device: torch.device
    dtype: torch.dtype

    def __call__(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        mean, deviation = (1.0, 0.2) if len(shape) == 1 else (0.0, shape[1] ** -0.5)
        weight = torch.empty(shape, dtype=self.dtype, device=self.device)
        return weight.normal_(mean, deviation, generator=generator)


def edited_sampling(sampling: Sampling, logits: torch.Tensor) -> Sampling:
    """Rows with each mix of penalties, shifts, a mask and a score, all among the best logits."""
    (samples, vocab_size), random = logits.shape, np.random.default_rng(0)
    rows, best = np.arange(samples, dtype=np.int32), logits.topk(4).indices.int().numpy()
    best[:, 3] = logits.argmin(1).numpy()

    def edits(chosen: np.ndarray, values: list[float]) -> Edits:
        starts = np.cumsum([0, *chosen * len(values)], dtype=np.int32)
        return Edits(starts, best[chosen].ravel(), np.tile(np.array(values, "f"), chosen.sum()))

    masked, scored = rows[rows % 3 == 0], rows[rows % 5 < 3]
    masks = random.integers(-(2**31), 2**31, (len(masked), -(-vocab_size // 32)), np.int32)
    return sampling._replace(
        penalties=edits(rows % 2 == 0, [1.5, 0.8, 1.1, 3]),
        shifts=edits(rows % 4 < 2, [-np.inf, 0.5, -2, 20]),
        masked=masked,
        masks=masks,
        scored=np.stack([scored, scored % 3 - 1, scored % 7], axis=1),
    )


def scattered_batch(
    sequences: Sequence[tuple[int, int]], block_size: int, first_block: int = 0
) -> Batch:
    """A batch of (new tokens, context length) pairs, in shuffled blocks."""
    random = np.random.default_rng(0)
    counts, lengths = np.array(sequences, np.int32).T
    query_starts = np.cumsum([0, *counts], dtype=np.int32)
    table_starts = np.cumsum([0, *-(-lengths // block_size)], dtype=np.int32)
    tables = random.permutation(int(table_starts[-1])) + first_block
    positions = np.concatenate([np.arange(end - count, end) for count, end in sequences])
    blocks = tables[np.repeat(table_starts[:-1], counts) + positions // block_size]
    return Batch(
        token_ids=random.integers(0, 256, len(positions), np.int32),
        positions=positions.astype(np.int32),
        slots=blocks * block_size + positions % block_size,
        query_starts=query_starts,
        context_lens=lengths,
        table_starts=table_starts,
        block_tables=tables.astype(np.int32),
        sample_rows=query_starts[1:] - 1,
    )
