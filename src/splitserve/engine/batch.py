"""One step's work as flat arrays: all that a runner is told."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to draw each of a step's samples. `kernels.reference.sample` defines the draw."""

    temperatures: NDArray[np.float32]  # [samples]; 0 is greedy
    top_ks: NDArray[np.int32]  # [samples]; 0 keeps every token
    top_ps: NDArray[np.float32]  # [samples]; 1 keeps every token
    noise_keys: NDArray[np.int64]  # [samples]; a hash of (seed, choice, position)
    banned: NDArray[np.int32]  # [bans, 2]: (sample, token id) pairs that cannot be drawn


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequence `s` brings tokens `query_starts[s]:query_starts[s + 1]`, the end of its context.

    Prefill and decode differ only in that query length. A runner that overlaps steps may be
    given a token id `-1 - i`, which stands for sample `i` of the step launched before.
    """

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    slots: NDArray[np.int64]  # [tokens]: block id * block size + offset, where the KV goes
    query_starts: NDArray[np.int32]  # [sequences + 1]
    context_lens: NDArray[np.int32]  # [sequences], this step's tokens included
    table_starts: NDArray[np.int32]  # [sequences + 1], into block_tables
    block_tables: NDArray[np.int32]  # all tables end to end; one may run past its context
    sample_rows: NDArray[np.int32]  # [samples]: the tokens whose logits are drawn from; may be none
    sampling: Sampling
