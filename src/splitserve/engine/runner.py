"""What the engine needs from a device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from splitserve.engine.batch import SPARE_SAMPLES, Batch, Sampling
from splitserve.engine.models.weights import Weights
from splitserve.engine.sequence import Score
from splitserve.model_spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    dtype: torch.dtype  # of the KV pool; float32 also makes all arithmetic float32
    block_size: int  # a power of two from 1 to 256
    max_model_len: int
    max_num_seqs: int  # no batch exceeds this or max_num_batched_tokens
    max_num_batched_tokens: int
    threads: int = 1  # CPU only
    # On a GPU, the part of its total memory that this process may take, weights included.
    # On the CPU, the part of the free memory that the pool may take.
    memory_fraction: float = 0.9

    @property
    def max_samples(self) -> int:
        return min(self.max_num_seqs + SPARE_SAMPLES, self.max_num_batched_tokens)


@dataclass(frozen=True, slots=True)
class StepResult:
    samples: list[int]
    forward_ms: float  # on the device's clock
    sample_ms: float
    scores: dict[int, Score] = field(default_factory=dict)  # by sample


def scores_by_sample(
    sampling: Sampling, logprobs: list[list[float]], rival_ids: list[list[int]]
) -> dict[int, Score]:
    """Each row of `logprobs` has the scored token's, and then those of `rival_ids`."""
    rows = zip(sampling.scored.tolist(), logprobs, rival_ids, strict=True)
    return {
        sample: Score(values[0], ids[:rivals], values[1 : 1 + rivals])
        for (sample, _, rivals), values, ids in rows
    }


class Runner(Protocol):
    """Holds the weights and the pool. Every call comes from one thread at a time."""

    layout: str  # names the order of values inside a block; peers must agree on it
    overlaps: bool  # whether a step may be launched before the one before it has been awaited

    def __init__(self, spec: ModelSpec, weights: Weights, options: RunnerOptions) -> None: ...

    def spare_bytes(self) -> int:
        """The memory left for the pool once the largest step has what it needs."""

    def allocate_pool(self, blocks: int) -> torch.Tensor:
        """Make the pool, one contiguous [block][kv_head][layer][K, V][token][dim], and warm up.

        Other threads read and write blocks that no launched step uses. Slots that a sequence
        has not written may hold anything, NaN included.
        """

    def launch(self, batch: Batch) -> None:
        """Begin a step. `sample` follows before the next one is launched."""

    def sample(self, sampling: Sampling) -> Callable[[], StepResult]:
        """End that step with a draw. The result waits for it, and for its KV to be in the pool."""

    def close(self) -> None:
        """End the threads that the runner started."""
