"""What the engine needs from a device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from splitserve.engine.batch import SPARE_SAMPLES, Batch, SamplingBatch
from splitserve.engine.ranks import ALONE, Ranks
from splitserve.engine.sequence import SampleFault, Score

FINAL = -1  # in `kept_layers`: the hidden states that the vocabulary's head reads


@dataclass(frozen=True, kw_only=True)
class RunnerOptions:
    dtype: torch.dtype  # of KV and unquantised weights; float32 also makes all arithmetic float32
    has_8_bit_kv: bool = False  # int8 on the CPU, FP8 on a GPU
    # On a GPU, whether a large step may round the inputs of FP8 weights to FP8. The checks that
    # compare whole steps leave it off; `fp8_product` has a check of its own.
    may_round_inputs: bool = False
    ranks: Ranks = ALONE
    block_size: int  # a power of two from 1 to 256
    max_model_len: int
    max_num_seqs: int  # no batch exceeds this or max_num_batched_tokens
    max_num_batched_tokens: int
    threads: int = 1  # CPU only
    # On a GPU, the part of its total memory that this process may take, weights included.
    # On the CPU, the part of the free memory that the pool may take.
    memory_fraction: float = 0.9
    # For a draft head: each step keeps the hidden states after so many layers, for each of these.
    kept_layers: tuple[int, ...] = ()

    @property
    def kv_value_bytes(self) -> int:
        return 1 if self.has_8_bit_kv else self.dtype.itemsize

    @property
    def max_samples(self) -> int:
        return min(self.max_num_seqs + SPARE_SAMPLES, self.max_num_batched_tokens)


@dataclass(frozen=True, slots=True)
class StepResult:
    samples: list[int]
    forward_ms: float  # on the device's clock
    sample_ms: float
    scores: dict[int, Score] = field(default_factory=dict)  # by sample
    # By sample. Their tokens are still in the vocabulary, since a step launched ahead reads them.
    faults: dict[int, SampleFault] = field(default_factory=dict)


def scores_by_sample(
    sampling: SamplingBatch, logprobs: list[list[float]], top_ids: list[list[int]]
) -> dict[int, Score]:
    """Each row of `logprobs` has the scored token's, and then those of `top_ids`."""
    rows = zip(sampling.scored.tolist(), logprobs, top_ids, strict=True)
    return {
        sample: Score(values[0], ids[:num_top_logprobs], values[1 : 1 + num_top_logprobs])
        for (sample, _, num_top_logprobs), values, ids in rows
    }


def faults_by_sample(peaks: NDArray[np.float32]) -> dict[int, SampleFault]:
    """`peaks` is [2, samples]: each row's largest logit before its edits, and after them.

    The peak of a row that holds a NaN is NaN, so a row can be drawn from if its peaks are finite.
    """
    is_finite = np.isfinite(peaks)
    if is_finite.all():
        return {}
    return {
        sample: SampleFault.ALL_BANNED if is_finite[0, sample] else SampleFault.BAD_LOGITS
        for sample in np.flatnonzero(~is_finite.all(axis=0)).tolist()
    }


class Runner(Protocol):
    """Holds the weights and the pool. Every call comes from one thread at a time.

    Several ranks each have a runner, and all get the same calls. But for the first they sample
    nothing, so they are given `greedy_sampling(0)`.
    """

    layout: str  # names the order of values inside a block; peers must agree on it
    overlaps: bool  # whether a step may be launched before the one before it has been awaited

    def spare_bytes(self) -> int:
        """The memory left for the pool once the largest step has what it needs."""

    def allocate_pool(self, blocks: int) -> torch.Tensor:
        """Make the pool, one contiguous [blocks, *block_shape], and warm up.

        Other threads read and write blocks that no launched step uses. Slots that a sequence
        has not written may hold anything, NaN included.
        """

    def launch(self, batch: Batch) -> None:
        """Begin a step. `sample` follows before the next one is launched."""

    def sample(self, sampling: SamplingBatch) -> Callable[[], StepResult]:
        """End that step with a draw. The result waits for it, and for its KV to be in the pool."""

    def logits(self, samples: int) -> torch.Tensor:
        """A float32 copy in host memory, of the last step. Its draw must have edited none."""

    def hidden_states(self) -> torch.Tensor:
        """The last step's `kept_layers`, side by side, with a row for each token and maybe more.

        They are on the device until the next launch. On the tuned path, `FINAL` need be right only
        for the tokens that are sampled.
        """

    def close(self) -> None:
        """End the threads that the runner started."""
