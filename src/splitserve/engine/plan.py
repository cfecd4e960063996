"""What the scheduler may put in a step, and what it has put there."""

from collections.abc import Sequence as Blocks
from dataclasses import dataclass, field

from splitserve.engine.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class Profile:
    """All that a role changes in the engine."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_prefill_beside_decode: int  # prompt tokens in a step that streams are waiting on


# A sequence, the start and end of its tokens in the step, and how many of the last give a sample.
Chunk = tuple[Sequence, int, int, int]


@dataclass(slots=True)
class Plan:
    chunks: list[Chunk]
    copies: list[tuple[int, int]] = field(default_factory=list)  # see `Batch`
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)  # the ends of their chunks
    kept: dict[Sequence, int] = field(default_factory=dict)  # of those drafts, once it has run
    # Blocks that this step, or one before it, could still use after their owner has left.
    to_release: list[Blocks[int]] = field(default_factory=list)
