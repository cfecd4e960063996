"""What the scheduler may put in a step, and what it has put there."""

from collections.abc import Sequence as Blocks
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.engine.sequence import Sequence


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    """All that a role changes in the engine."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_prefill_beside_decode: int  # prompt tokens in a step that streams are waiting on

    def on_the_way_to(self, other: "SchedulerLimits") -> "SchedulerLimits":
        """What holds while streams that came under these limits are still running."""
        beside_decode = min(self.max_prefill_beside_decode, other.max_prefill_beside_decode)
        return SchedulerLimits(
            max_num_seqs=max(self.max_num_seqs, other.max_num_seqs),
            max_num_batched_tokens=other.max_num_batched_tokens,
            max_prefill_beside_decode=beside_decode,
        )


# A sequence, the start and end of its tokens in the step, and how many of the last give a sample.
Chunk = tuple[Sequence, int, int, int]


class StepWork(NamedTuple):
    """In the terms of `StepCost`, and in the order of its `predict_ms`."""

    tokens: int
    attended_tokens: float
    prompt_tokens: int
    prompt_pairs: float


class StateWrite(NamedTuple):
    position: int  # the number of tokens that the state has seen
    blocks: Blocks[int]


@dataclass(slots=True)
class StateStep:
    """Where a step reads one sequence's recurrent state, and where it writes it."""

    source: Blocks[int] | None  # None at its first token
    writes: list[StateWrite]  # by position
    outcomes: dict[int, Blocks[int]] = field(default_factory=dict)  # with drafts, by position


@dataclass(slots=True)
class SchedulerOutput:
    """One step."""

    chunks: list[Chunk]
    copies: list[tuple[int, int]] = field(default_factory=list)  # see `Batch`
    drafts: dict[Sequence, list[int]] = field(default_factory=dict)  # the ends of their chunks
    kept: dict[Sequence, int] = field(default_factory=dict)  # of those drafts, once it has run
    states: dict[Sequence, StateStep] = field(default_factory=dict)  # in the order of `chunks`
    # Blocks that this step, or one before it, could still use after their owner has left.
    to_release: list[Blocks[int]] = field(default_factory=list)
    completes: set[bytes] = field(default_factory=set)  # hashes of the prompt blocks it finishes

    def work(self) -> StepWork:
        sampled = attended = prompt_tokens = prompt_pairs = 0
        for _, start, end, samples in self.chunks:
            sampled += samples
            if end - start == samples:
                attended += end * (1 + samples)
            else:
                prompt_tokens += end - start - samples
                prompt_pairs += end * end - start * start
        return StepWork(sampled, attended / 2, prompt_tokens, prompt_pairs / 2)
