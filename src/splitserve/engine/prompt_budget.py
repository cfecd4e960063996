"""Chunked prefill: how prompts share the tokens that a step has left after its streams."""

import math

from splitserve.core.overtaking import LONG_SHARE, SHARED_STEP
from splitserve.engine.admission import SlotAdmission
from splitserve.engine.batch import SPARE_SAMPLES
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.sequence import Sequence, State
from splitserve.engine.step import SchedulerOutput


class PromptBudget:
    """For one step. Output that has to be computed again counts as part of a prompt."""

    def __init__(
        self,
        admission: SlotAdmission,
        cache: KVCache,
        scheduled: SchedulerOutput,
        prompts: list[Sequence],
        now_ms: float,
    ) -> None:
        """`scheduled` has the streams so far, and `prompts` are the other running sequences."""
        self._admission = admission
        self._queue = admission.queue
        self._cache = cache
        self._scheduled = scheduled
        self._prompts = prompts
        self._now_ms = now_ms
        self._tokens = max(self._queue.limits.max_num_batched_tokens - len(scheduled.chunks), 0)
        self.prefill_tokens = self._prefill_limit()  # of those, for chunks of several tokens
        self._long_tokens: int | None = None  # of those, for long prompts; set by the first
        self._spare_samples = SPARE_SAMPLES

    def spend(self, may_admit: bool) -> None:
        """Give a chunk to each running prompt in turn, and then admit from the queue."""
        prompts, turn = self._prompts, 0
        while len(self._scheduled.chunks) < self._queue.limits.max_num_seqs:
            if turn == len(prompts) and not (may_admit and self._admit()):
                return
            sequence = prompts[turn]
            turn += 1
            if sequence.state is State.FILLING or not self._tokens:
                continue
            if count := self._take_tokens(sequence, turn):
                self._add_chunk(sequence, count)

    def _prefill_limit(self) -> int:
        """The longer the step, the longer everyone waits for it to end."""
        queue, limits, streams = self._queue, self._queue.limits, len(self._scheduled.chunks)
        tokens = limits.max_prefill_beside_decode if streams else self._tokens
        first = queue.first()
        if first and first.usable_parent():  # a stream is waiting there too
            tokens = min(limits.max_prefill_beside_decode, math.ceil(self._tokens / 2))
        if queue.is_shared(self._now_ms):  # no tenant can overtake a step that is under way
            tokens = min(tokens, math.ceil(limits.max_num_batched_tokens * SHARED_STEP))
        return queue.express_tokens(self._prompts, streams, tokens) or tokens

    def _admit(self) -> bool:
        may_fork = self._tokens > 0
        may_prefill = may_fork and self.prefill_tokens > 0
        if not self._admission.admit(self._scheduled, self._now_ms, may_fork, may_prefill):
            return False
        self._prompts.append(self._admission.running[-1])
        return True

    def _take_tokens(self, sequence: Sequence, next_turn: int) -> int:
        pending = len(sequence.tokens) - sequence.computed
        if pending <= 1:  # it costs no more than a stream
            return min(pending, sequence.capacity - sequence.computed)
        if not self.prefill_tokens:
            return 0
        self._cache.catch_up(sequence)
        if self._cache.is_being_computed(sequence, sequence.computed, self._scheduled):
            return 0
        room = min(self._tokens, self.prefill_tokens)
        count = min(min(len(sequence.tokens), sequence.capacity) - sequence.computed, room)
        if count and not sequence.is_short_prompt:
            if self._long_tokens is None:
                self._long_tokens = self._long_limit(sequence, next_turn, room)
            count = min(count, self._long_tokens)
            self._long_tokens -= count
        self.prefill_tokens -= count
        return count

    def _long_limit(self, first_long: Sequence, next_turn: int, room: int) -> int:
        """Long prompts leave room for a short one of the same tenant that could run now."""
        tenancy, later = first_long.tenancy, self._prompts[next_turn:]
        is_wanted = any(s.is_short_prompt and s.tenancy == tenancy for s in later)
        if is_wanted or self._admission.has_short_prompt_to_admit(tenancy):
            return math.ceil(room * LONG_SHARE)
        return room

    def _add_chunk(self, sequence: Sequence, count: int) -> None:
        start, known = sequence.computed, len(sequence.tokens)
        end = start + count
        generates = sequence.params is not None
        samples = 1 if generates and end == known else 0
        if sequence.scoring and sequence.scoring.pending:  # each token to score takes a sample
            unscored = max(start, len(sequence.scoring.scores))
            end = min(end, unscored + 1 + self._spare_samples)
            samples = max(end - unscored, 0)
            self._spare_samples -= max(samples - 1, 0)
        sequence.is_decoding = generates and end == known
        self._cache.note_chunk(self._scheduled, sequence, start, end)
        self._queue.note_chunk(sequence.tenancy)
        self._tokens -= end - start
        self._scheduled.chunks.append((sequence, start, end, samples))
