"""One step's work as flat arrays: all that a runner is told."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = Any  # torch's; the planner builds batches, and runs without it

# Beyond one for each sequence, a step may draw this many samples: for drafts and scored prompts.
SPARE_SAMPLES = 128
NO_BLOCK = -1  # in a window's table, before the blocks that the step's tokens can see


class BlockTables(NamedTuple):
    """Where one cache group keeps the batch's tokens. See the fields of `Batch`."""

    slots: NDArray[np.int64]
    table_starts: NDArray[np.int32]
    block_tables: NDArray[np.int32]


class StateMoves(NamedTuple):
    """Where each sequence's recurrent state is read and written. A state spans several blocks.

    Every sequence has a write after its last token. Snapshots and drafts add more, and several may
    follow one token. A target may be its own sequence's source, but only after its last token.
    """

    sources: NDArray[np.int32]  # [sequences, state blocks]; NO_BLOCK at position 0, for zeros
    rows: NDArray[np.int32]  # [writes], ascending: the token of the batch that each follows
    targets: NDArray[np.int32]  # [writes, state blocks]


class HeadInputs(NamedTuple):
    """What a draft head reads beside each token: the hidden states that led to that token."""

    hidden_states: Tensor  # [tokens, width], on the runner's device
    are_own: bool  # from the head's last step, and not the target's

    def put(self, own: Tensor, targets: Tensor) -> None:
        """Into the first rows of one of a head's two buffers. Those of the other become zeros."""
        tokens, width = self.hidden_states.shape
        used, unused = (own, targets) if self.are_own else (targets, own)
        used[:tokens, :width] = self.hidden_states
        unused[:tokens] = 0


@dataclass(frozen=True, slots=True)
class Batch:
    """Sequence `s` brings tokens `query_starts[s]:query_starts[s + 1]`, the end of its context.

    Prefill, decode and draft checking differ only in that query length. A runner that overlaps
    steps may be given a token id `-1 - i`, which stands for sample `i` of the step before.
    """

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    slots: NDArray[np.int64]  # [tokens]: block id * block size + offset, where the KV goes
    query_starts: NDArray[np.int32]  # [sequences + 1]
    context_lens: NDArray[np.int32]  # [sequences], this step's tokens included
    table_starts: NDArray[np.int32]  # [sequences + 1], into block_tables
    block_tables: NDArray[np.int32]  # all tables end to end; one may run past its context
    sample_rows: NDArray[np.int32]  # [samples]: the tokens whose logits are drawn from; may be none
    copies: tuple[tuple[int, int], ...] = ()  # blocks to copy first: (source, target)
    # The fields above are for the first cache group, and these for the others.
    windows: tuple[BlockTables, ...] = ()
    states: StateMoves | None = None
    head_inputs: HeadInputs | None = None  # for a draft head

    def tables(self, group: int) -> BlockTables:
        if group:
            return self.windows[group - 1]
        return BlockTables(self.slots, self.table_starts, self.block_tables)


class Edits(NamedTuple):
    """Changes to single logits. Those of sample `s` are at `starts[s]:starts[s + 1]`."""

    starts: NDArray[np.int32] = np.empty(0, np.int32)  # [samples + 1], or empty if there are none
    token_ids: NDArray[np.int32] = np.empty(0, np.int32)
    values: NDArray[np.float32] = np.empty(0, np.float32)


class SamplingBatch(NamedTuple):
    """How to draw each of a step's samples. `kernels.reference` defines the draw and the scores."""

    temperatures: NDArray[np.float32]  # [samples]; 0 is greedy
    top_ks: NDArray[np.int32]  # [samples]; 0 keeps every token
    top_ps: NDArray[np.float32]  # [samples]; 1 keeps every token
    min_ps: NDArray[np.float32]  # [samples]; 0 keeps every token
    noise_keys: NDArray[np.int64]  # [samples]; a hash of (seed, choice, position)
    penalties: Edits = Edits()  # divide a positive logit and multiply a negative one; no repeats
    shifts: Edits = Edits()  # then these are added
    masked: NDArray[np.int32] = np.empty(0, np.int32)  # [masks]: the sample of each mask
    masks: NDArray[np.int32] = np.empty((0, 0), np.int32)  # a set bit for each token allowed
    # [scores, 3]: a sample, the token to score or -1 for the one drawn, num_top_logprobs
    scored: NDArray[np.int32] = np.empty((0, 3), np.int32)


def greedy_sampling(samples: int) -> SamplingBatch:
    zeros = np.zeros(samples, np.float32)
    return SamplingBatch(zeros, zeros.astype(np.int32), zeros + 1, zeros, zeros.astype(np.int64))
