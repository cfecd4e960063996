"""Turns a step's samples into each sequence's output, scores or failure."""

from collections.abc import Mapping

from splitserve.engine.admission import SlotAdmission
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.sequence import (
    Failed,
    FinishReason,
    SampleFault,
    Score,
    Sequence,
    State,
    Token,
)
from splitserve.engine.step import SchedulerOutput


class StepResults:
    def __init__(self, admission: SlotAdmission, cache: KVCache) -> None:
        self.nan_failures = 0
        self._admission = admission
        self._cache = cache
        self._events = cache.events

    def apply(
        self,
        scheduled: SchedulerOutput,
        samples: list[int],
        scores: Mapping[int, Score],
        faults: Mapping[int, SampleFault],
    ) -> None:
        """A sequence's samples are in this order: its prompt's, its drafts', and the next token."""
        running, all_drafts, end_row = State.RUNNING, scheduled.drafts, 0
        for sequence, _, end, count in scheduled.chunks:
            row = end_row
            end_row += count
            if sequence.state is not running:
                continue
            if faults and (own := {faults[i] for i in range(row, end_row) if i in faults}):
                self._reject(sequence, own, had_drafts=bool(all_drafts.get(sequence)))
                continue
            if scoring := sequence.scoring:
                while scoring.pending and row < end_row:
                    scoring.scores.append(scores[row])
                    row += 1
            if all_drafts and (drafts := all_drafts.get(sequence)):
                kept = _count_kept(sequence, drafts, samples[row:end_row])
                scheduled.kept[sequence] = kept
                for sample in range(row, row + kept):
                    self._append(sequence, samples[sample], scores.get(sample))
                row += kept
                sequence.computed += kept
                end = sequence.computed
            if end >= sequence.next_commit:
                self._cache.commit(sequence, end)
            if row < end_row:
                sequence.awaited -= 1
                self._append(sequence, samples[row], scores.get(row))

    def fail(self, failure: Failed) -> None:
        self._events.append(failure)
        self._admission.finish(failure.sequence)

    def _append(self, sequence: Sequence, token_id: int, score: Score | None) -> None:
        """The one place where a token becomes output."""
        params, tokens = sequence.params, sequence.tokens
        assert params is not None
        tokens.append(token_id)
        reason: FinishReason | None = None
        if token_id in params.stop_token_ids:
            reason = "stop"
        elif len(tokens) - sequence.prompt_tokens >= params.max_tokens:
            reason = "length"
        self._events.append(Token(sequence, token_id, reason, score))
        if reason and sequence.parks:
            self._admission.park(sequence)
        elif reason:
            self._admission.finish(sequence)

    def _reject(self, sequence: Sequence, faults: set[SampleFault], had_drafts: bool) -> None:
        """Nothing that the step gave it is output, and nothing that it wrote is cached."""
        if had_drafts:  # a wrong draft's NaN spreads to the rows before it, so try again without
            sequence.takes_drafts = False
            sequence.computed -= 1
            sequence.awaited -= 1
        elif SampleFault.BAD_LOGITS in faults:
            self.nan_failures += 1
            self._cache.distrust(sequence)
            cause = "the model's logits were NaN or infinite"
            self.fail(Failed(sequence, cause, is_server_fault=True))
        else:
            cause = "the request's bans, min_tokens and grammar leave no token that may be drawn"
            self.fail(Failed(sequence, cause))


def _count_kept(sequence: Sequence, drafts: list[int], samples: list[int]) -> int:
    """A draft is kept exactly when it is the token drawn. A stop token counts as the last draw."""
    assert sequence.params
    stops = sequence.params.stop_token_ids
    misses = (i for i, draft in enumerate(drafts) if draft != samples[i] or draft in stops)
    return next(misses, len(drafts))
