"""Decides each step: every stream gets a token, and prompts share the rest of the budget.

A stream is a sequence that is decoding. `admission` decides who runs, `prompt_budget` cuts prompts
into chunks, `flood_guard` makes a flood give way to chats, and `step_results` applies what a step
has sampled.
"""

import math
from collections.abc import Iterable, Mapping

from splitserve.core.cache_layout import BlockSlot
from splitserve.core.costs import StepCost
from splitserve.engine.admission import SlotAdmission
from splitserve.engine.flood_guard import FloodGuard
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.prompt_budget import PromptBudget
from splitserve.engine.sequence import Event, SampleFault, Score, Sequence, State
from splitserve.engine.step import SchedulerLimits, SchedulerOutput
from splitserve.engine.step_results import StepResults

_NO_FAULTS: Mapping[int, SampleFault] = {}


class Scheduler:
    def __init__(
        self, cache: KVCache, limits: SchedulerLimits, cost: StepCost | None = None
    ) -> None:
        """Without a `cost` it cannot size steps by their time, and no flood gives way."""
        self.cache = cache
        self._guard = FloodGuard(cost) if cost else None
        self._admission = SlotAdmission(cache, limits)
        if self._guard:
            self._admission.on_finish = self._guard.forget
        self._queue = self._admission.queue
        self.running = self._admission.running
        self.preemptions = self._admission.preemptions
        self.results = StepResults(self._admission, cache)

    @property
    def limits(self) -> SchedulerLimits:
        return self._queue.limits

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that the sequence, at its longest, fits in the cache."""
        self._admission.add(sequence)
        if self._guard:
            self._guard.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """The one way out, whatever the cause. Calling it again does nothing."""
        self._admission.finish(sequence)

    def change_limits(self, limits: SchedulerLimits) -> None:
        """Until the streams that are here have ended, they keep their slots and short steps."""
        self._admission.change_limits(limits)

    def schedule(self, now_ms: float) -> SchedulerOutput | None:
        """The next step, or None if nothing can run. Each is handed to `update` in turn.

        Streams get their tokens with no look at the limits: a sequence becomes a stream only in
        a step that has room for it beside all the others, even those that rest, so they always fit.
        """
        admission = self._admission
        self.cache.pool.set_clock(now_ms)
        may_preempt = not self.cache.in_flight  # a victim's blocks are not free until its step ends
        if not admission.put_in_order(now_ms, may_preempt):
            return None
        scheduled = SchedulerOutput([])
        prompts = []
        is_full = False
        for sequence in self.running:  # a preemption removes only later ones
            known = len(sequence.tokens) + sequence.awaited
            params = sequence.params
            if params and known - sequence.prompt_tokens >= params.max_tokens:
                continue  # its last token is in flight
            if known > sequence.capacity and not admission.grow(sequence, known):
                is_full = True
                if not may_preempt:
                    return None
                if not admission.grow_by_preempting(sequence, known):
                    # It waits for an earlier one to end, and then goes on as a short prompt.
                    sequence.is_decoding = False
                    sequence.is_short_prompt = True
                    continue
            if sequence.is_decoding:
                scheduled.chunks.append((sequence, known - 1, known, 1))
            elif sequence.state is State.RUNNING and known > sequence.computed:
                prompts.append(sequence)
        guard = self._guard
        if guard and guard.watch(prompts, self.limits.max_num_batched_tokens, now_ms):
            self._share_with_flood(guard, scheduled, prompts, not is_full, now_ms)
        else:
            PromptBudget(admission, self.cache, scheduled, prompts, now_ms).spend(not is_full)
        if not scheduled.chunks:
            return self.schedule(now_ms) if is_full and admission.grow_stalled_lease() else None
        self._launch(scheduled)
        return scheduled

    def update(
        self,
        samples: list[int],
        scores: Mapping[int, Score],
        faults: Mapping[int, SampleFault] = _NO_FAULTS,
    ) -> None:
        """The oldest step in flight has run."""
        ended = self.cache.in_flight.popleft()
        self.cache.end_step(ended)
        self.results.apply(ended, samples, scores, faults)
        self.cache.settle_drafts(ended)

    def take_events(self) -> list[Event]:
        events = self.cache.events.copy()
        self.cache.events.clear()
        return events

    def complete_fill(
        self,
        sequence: Sequence,
        filled: list[BlockSlot],
        cached_tokens: int,
        scores: Iterable[Score] = (),
    ) -> None:
        """These blocks are written and verified: go on as after any cache hit."""
        if sequence.state is not State.FILLING:
            return
        sequence.state = State.RUNNING
        sequence.cached_tokens = min(sequence.cached_tokens, cached_tokens)
        if sequence.scoring:
            sequence.scoring.scores += scores
        self.cache.complete_fill(sequence, filled)
        sequence.is_short_prompt = self._admission.is_short(sequence, sequence.computed)

    def abandon_fill(self, sequence: Sequence) -> None:
        """Compute locally instead, in other blocks: a read may still land in the reserved ones."""
        if sequence.state is State.FILLING:
            self._admission.requeue(sequence)

    def _share_with_flood(
        self,
        guard: FloodGuard,
        scheduled: SchedulerOutput,
        prompts: list[Sequence],
        may_admit: bool,
        now_ms: float,
    ) -> None:
        """The flood's streams are taken out last, so that the budget has left room for them."""
        streams = len(scheduled.chunks)
        if chats := guard.chats_to_run_alone(prompts, self.running):
            budget = PromptBudget(self._admission, self.cache, scheduled, chats, now_ms)
            budget.prefill_tokens = math.ceil(self.limits.max_num_batched_tokens / 2)
            budget.spend(may_admit=False)
            if len(scheduled.chunks) > streams:
                guard.thin(scheduled, streams, 0)
                return
        budget = PromptBudget(self._admission, self.cache, scheduled, prompts, now_ms)
        tokens = budget.prefill_tokens if prompts or self._queue.first() else 0
        share = guard.share(scheduled, tokens, prompts[0].computed if prompts else 0)
        budget.prefill_tokens = math.ceil(share * budget.prefill_tokens)
        budget.spend(may_admit)
        guard.thin(scheduled, streams, share)

    def _launch(self, scheduled: SchedulerOutput) -> None:
        served_tokens = dict.fromkeys(self._queue.slots, 0)
        for sequence, start, end, samples in scheduled.chunks:
            sequence.computed = end
            served_tokens[sequence.tenancy] += end - start
            if start < sequence.cached_tokens:
                sequence.cached_tokens = start
            if samples and sequence.params and end >= sequence.prompt_tokens:
                sequence.awaited += 1
        self._queue.count_served(served_tokens)
        self.cache.begin_step(scheduled)
