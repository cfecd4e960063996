"""Decides each step: computed tokens catch up with known ones, oldest first, under one budget."""

import heapq
import itertools
import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping

from splitserve.block_hash import extend_hashes
from splitserve.engine.batch import SPARE_SAMPLES
from splitserve.engine.block_pool import BlockPool
from splitserve.engine.plan import Plan, Profile
from splitserve.engine.sequence import (
    Computed,
    Event,
    Failed,
    FinishReason,
    Reserved,
    Score,
    Sequence,
    State,
    Token,
)
from splitserve.overtaking import LONG_SHARE, is_brief


class Scheduler:
    def __init__(self, pool: BlockPool, profile: Profile, block_size: int, root: bytes) -> None:
        self.pool = pool
        self.profile = profile
        self.block_size = block_size
        self.running: list[Sequence] = []  # all that hold blocks, in order of admission
        self.waiting = 0
        self.preemptions = 0
        self.root = root
        # How many blocks of a chain, from a depth on, are better reloaded than computed.
        self.reloadable: Callable[[list[bytes], int], int] = lambda hashes, depth: 0
        self._queue: list[tuple[int, int, Sequence]] = []  # a heap; the cancelled leave it lazily
        self._wanting_fill: set[Sequence] = set()  # of those
        self._briefs: set[Sequence] = set()  # of those, as the cache was when they came
        self._lacked_blocks = 0  # what the first of them asked for in vain
        self._parked: set[Sequence] = set()
        self._arrivals = itertools.count()
        self._in_flight: deque[Plan] = deque()
        self._events: list[Event] = []

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that the sequence, at its longest, fits in the pool."""
        sequence.arrival = sequence.parent.arrival if sequence.parent else next(self._arrivals)
        sequence.cached_tokens = sequence.prompt_tokens
        self._enqueue(sequence)
        if sequence.wants_fill:
            self._wanting_fill.add(sequence)
        elif not sequence.parent and self._is_brief(sequence, len(self._hits(sequence, None))):
            self._briefs.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """The one way out, whatever the cause. Calling it again does nothing."""
        if sequence.state is State.WAITING:
            self.waiting -= 1
            self._wanting_fill.discard(sequence)
            self._briefs.discard(sequence)
        elif sequence.state not in (State.NEW, State.FINISHED):
            self._take_blocks(sequence)
        sequence.state, sequence.parent = State.FINISHED, None

    def fail(self, sequence: Sequence, cause: str) -> None:
        self._events.append(Failed(sequence, cause))
        self.finish(sequence)

    def complete_fill(
        self, sequence: Sequence, blocks: int, cached_tokens: int, scores: Iterable[Score] = ()
    ) -> None:
        """Its leading `blocks` are written and verified: go on as after any cache hit."""
        if sequence.state is State.FILLING:
            first = sequence.committed
            sequence.state, sequence.computed = State.RUNNING, blocks * self.block_size
            sequence.cached_tokens = min(sequence.cached_tokens, cached_tokens)
            if sequence.scoring:
                sequence.scoring.scores += scores
            for depth in range(first, blocks):
                self.pool.commit(sequence.blocks[depth], sequence.hashes, depth)
            # Of twins that were filled side by side, all go on with the first.
            twins = self.pool.longest_prefix(sequence.hashes[first:blocks])
            self.pool.share(twins)
            self._adopt(sequence, twins)
            sequence.is_brief = self._is_brief(sequence, blocks)

    def abandon_fill(self, sequence: Sequence) -> None:
        """Compute locally instead, in other blocks: a read may still land in the reserved ones."""
        if sequence.state is State.FILLING:
            self._take_blocks(sequence)
            self._enqueue(sequence)

    def release_fill(self, reserved: Reserved) -> None:
        """Nothing more will be written to the reserved blocks from outside."""
        self.pool.release(reserved.blocks)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def schedule(self, now_ms: float) -> Plan | None:
        """The next step, or None if nothing can run. Each plan is handed to `update` in turn."""
        budget = prefill_budget = self.profile.max_num_batched_tokens
        if any(len(s.tokens) + s.awaited > s.prompt_tokens for s in self.running):
            prefill_budget = self.profile.max_prefill_beside_decode
        if self._queue and self._queue[0][-1].parent:  # a stream is waiting there too
            prefill_budget = min(self.profile.max_prefill_beside_decode, -(-budget // 2))
        plan, may_admit, spare_samples = Plan([]), True, SPARE_SAMPLES
        running, size, filling, index = self.running, self.block_size, State.FILLING, 0
        long_budget: int | None = None
        while index < len(running) or (
            may_admit and self._admit(plan, now_ms, budget, prefill_budget)
        ):
            sequence = running[index]
            index += 1
            params, start = sequence.params, sequence.computed
            known = len(sequence.tokens) + sequence.awaited
            if sequence.state is filling or (
                params and known - sequence.prompt_tokens >= params.max_tokens
            ):
                continue
            count = known - start
            if count > 1:
                if budget and prefill_budget and not self._catch_up(sequence, plan):
                    continue
                start = sequence.computed
                count = min(known - start, budget, prefill_budget)
                if count and not sequence.is_brief:
                    if long_budget is None:
                        long_budget = self._long_budget(min(budget, prefill_budget))
                    count = min(count, long_budget)
                    long_budget -= count
                prefill_budget -= count
            if not (count and budget):
                continue
            end = start + count
            samples = int(end == known and params is not None)
            if sequence.scoring and sequence.scoring.pending:
                unscored = max(start, len(sequence.scoring.scores))
                end = min(end, unscored + 1 + spare_samples)
                samples = max(end - unscored, 0)
                spare_samples -= max(samples - 1, 0)
            if end > len(sequence.blocks) * size:
                if not (self.pool.available or (self._unpark() and self.pool.available)):
                    may_admit = False
                    if self._in_flight:
                        return None  # no victim's blocks are free until its step has ended
                    if not self._preempt_after(index):
                        continue  # it waits, with its blocks, for an older one to end
                sequence.blocks.extend(self.pool.allocate(1))
            if start < sequence.prompt_tokens:
                plan.completes.update(sequence.hashes[start // size : end // size])
            budget -= end - start
            plan.chunks.append((sequence, start, end, samples))
        return self._launch(plan) if plan.chunks else None

    def make_room(self, sequence: Sequence, drafts: int) -> int:
        """How many drafts its blocks can take. Nobody is preempted for a guess."""
        missing = -(-(sequence.computed + drafts) // self.block_size) - len(sequence.blocks)
        if 0 < missing <= self.pool.available:
            sequence.blocks.extend(self.pool.allocate(missing))
        return min(drafts, len(sequence.blocks) * self.block_size - sequence.computed)

    def add_drafts(self, plan: Plan, drafts: dict[Sequence, list[int]]) -> None:
        """To the only plan in flight. No other may be scheduled until it has run."""
        plan.drafts = drafts
        for index, (sequence, start, end, samples) in enumerate(plan.chunks):
            count = len(drafts.get(sequence, ()))
            plan.chunks[index] = sequence, start, end + count, samples + count

    def update(self, samples: list[int], scores: Mapping[int, Score]) -> None:
        """The oldest plan in flight has run."""
        plan = self._in_flight.popleft()
        size, running, following = self.block_size, State.RUNNING, 0
        for sequence, _, end, count in plan.chunks:
            row, following = following, following + count
            if sequence.state is not running:
                continue
            if scoring := sequence.scoring:
                while scoring.pending and row < following:
                    scoring.scores.append(scores[row])
                    row += 1
            if drafts := plan.drafts and plan.drafts.get(sequence):
                kept = plan.kept[sequence] = _kept(sequence, drafts, samples[row:following])
                for sample in range(row, row + kept):
                    self._append(sequence, samples[sample], scores.get(sample))
                row += kept
                end = sequence.computed = sequence.computed + kept
            if end // size > sequence.committed:
                self._commit(sequence, end)
            if row < following:
                sequence.awaited -= 1
                self._append(sequence, samples[row], scores.get(row))
        for blocks in plan.to_release:
            self.pool.release(blocks)

    def _launch(self, plan: Plan) -> Plan:
        for sequence, start, end, samples in plan.chunks:
            sequence.computed = end
            if start < sequence.cached_tokens:
                sequence.cached_tokens = start
            if samples and end >= sequence.prompt_tokens:
                sequence.awaited += sequence.params is not None
        self._in_flight.append(plan)
        return plan

    def _admit(self, plan: Plan, now_ms: float, budget: int, prefill_budget: int) -> bool:
        """Give the oldest waiting sequence blocks for all its tokens, if it can start now."""
        while self._queue and self._queue[0][-1].state is State.FINISHED:
            heapq.heappop(self._queue)
        if not self._queue or len(self.running) >= self.profile.max_num_seqs:
            return False
        sequence = self._queue[0][-1]
        # With budget, an heir is certain to be in this plan, and so is the copy that it needs.
        parent = sequence.usable_parent() if budget else None
        # A fill needs no budget, so no sequence that lacks it may hold one up.
        if not (parent or min(budget, prefill_budget) or self._wanting_fill):
            return False
        size, tokens = self.block_size, len(sequence.tokens)
        reusable, hits = sequence.reusable_blocks(size), self._hits(sequence, parent)
        is_pressed = parent or self._wanting_fill or self._briefs
        if not is_pressed and self._is_under_way(sequence, len(hits), plan):
            return False
        missing = -(-tokens // size) - len(hits)
        if (needed := missing + self.pool.idle_among(hits)) > self.pool.available:
            self._lacked_blocks = needed
            return self._unpark() and self._admit(plan, now_ms, budget, prefill_budget)

        heapq.heappop(self._queue)
        self.waiting, self._lacked_blocks = self.waiting - 1, 0
        self._briefs.discard(sequence)
        self.running.append(sequence)
        self.pool.share(hits, hit=not parent)
        sequence.blocks = array("i", hits + self.pool.allocate(missing))
        sequence.state, sequence.parent = State.RUNNING, None
        sequence.computed, sequence.committed = len(hits) * size, len(hits)
        if parent and sequence.computed < tokens - 1:
            source = parent.blocks[reusable]  # part-filled, and each goes on to write its own rest
            self.pool.share([source])
            plan.to_release.append([source])
            plan.copies.append((source, sequence.blocks[reusable]))
            sequence.computed = tokens - 1
        sequence.is_brief = self._is_brief(sequence, len(hits))
        if sequence.admitted_ms is None:
            sequence.admitted_ms = now_ms
        if not (from_peer := sequence in self._wanting_fill):
            cacheable = sequence.hashes[: sequence.cacheable_blocks(size)]
            reusable = len(hits) + self.reloadable(cacheable, len(hits))
        if blocks := sequence.blocks[len(hits) : reusable].tolist():
            self.pool.share(blocks)
            sequence.state = State.FILLING
            self._events.append(Reserved(sequence, len(hits), blocks, from_peer))
        elif not sequence.params:
            self._events.append(Computed(sequence, hits))
        self._wanting_fill.discard(sequence)
        return True

    def _is_brief(self, sequence: Sequence, ready_blocks: int) -> bool:
        uncached_tokens = len(sequence.tokens) - ready_blocks * self.block_size
        return is_brief(uncached_tokens, self.profile.max_num_batched_tokens)

    def _long_budget(self, budget: int) -> int:
        """Long prompts leave nothing for a brief one that could not be admitted."""
        has_seat = len(self.running) < self.profile.max_num_seqs
        is_wanted = (
            self._briefs and has_seat and self._lacked_blocks <= self.pool.available
        ) or any(
            s.is_brief and s.state is State.RUNNING and len(s.tokens) - s.computed > 1
            for s in self.running
        )
        return math.ceil(budget * LONG_SHARE) if is_wanted else budget

    def _hits(self, sequence: Sequence, parent: Sequence | None) -> list[int]:
        reusable = sequence.cacheable_blocks(self.block_size)
        if parent:
            sequence.hashes = parent.hashes[:reusable]
            return parent.blocks[:reusable].tolist()
        extend_hashes(sequence.hashes, self.root, sequence.tokens, self.block_size)
        return self.pool.longest_prefix(sequence.hashes[:reusable])

    def _catch_up(self, sequence: Sequence, plan: Plan) -> bool:
        """Take what others have computed since its admission. False if they are about to."""
        size = self.block_size
        if sequence.computed // size == sequence.committed:
            rest = sequence.hashes[sequence.committed : sequence.cacheable_blocks(size)]
            if hits := self.pool.longest_prefix(rest):
                self.pool.share(hits, hit=True)
                self._adopt(sequence, hits)
        return not self._is_under_way(sequence, sequence.computed // size, plan)

    def _is_under_way(self, sequence: Sequence, depth: int, plan: Plan) -> bool:
        return depth < sequence.cacheable_blocks(self.block_size) and any(
            sequence.hashes[depth] in step.completes for step in (plan, *self._in_flight)
        )

    def _adopt(self, sequence: Sequence, shared: list[int]) -> None:
        """Put complete blocks in the place of its next ones."""
        first, end, own = sequence.committed, sequence.committed + len(shared), sequence.blocks
        sequence.blocks = own[:first] + array("i", shared) + own[end:]
        self._release(own[first:end])
        sequence.computed, sequence.committed = end * self.block_size, end
        self._commit(sequence, sequence.computed)

    def _unpark(self) -> bool:
        """Parked blocks are the first to go. Their heirs fall back on the prefix cache."""
        parked = list(self._parked)
        for sequence in parked:
            self.finish(sequence)
        return bool(parked)

    def _preempt_after(self, index: int) -> bool:
        """Free a block by sending the youngest sequences from `index` on back to the queue."""
        for victim in reversed(self.running[index:]):
            if victim.state is State.RUNNING and victim.params:
                self.preemptions += 1
                self._take_blocks(victim)
                self._enqueue(victim)
                if self.pool.available:
                    return True
        return False

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        self.waiting += 1
        heapq.heappush(self._queue, (sequence.arrival, next(self._arrivals), sequence))

    def _take_blocks(self, sequence: Sequence) -> None:
        (self._parked if sequence.state is State.PARKED else self.running).remove(sequence)
        blocks, sequence.blocks = sequence.blocks, array("i")
        self._release(blocks)

    def _release(self, blocks: "array[int]") -> None:
        if self._in_flight:
            self._in_flight[-1].to_release.append(blocks)
        else:
            self.pool.release(blocks)

    def _commit(self, sequence: Sequence, valid_tokens: int) -> None:
        complete = valid_tokens // self.block_size
        extend_hashes(sequence.hashes, self.root, sequence.tokens, self.block_size)
        for depth in range(sequence.committed, complete):
            self.pool.commit(sequence.blocks[depth], sequence.hashes, depth)
        sequence.committed = complete
        if not sequence.params:
            self._events.append(Computed(sequence, sequence.blocks[:complete].tolist()))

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
            self.running.remove(sequence)
            self._parked.add(sequence)
            sequence.state = State.PARKED
        elif reason:
            self.finish(sequence)


def _kept(sequence: Sequence, drafts: list[int], samples: list[int]) -> int:
    """A draft is kept exactly when it is the token drawn. A stop token counts as the last draw."""
    assert sequence.params
    stops = sequence.params.stop_token_ids
    misses = (i for i, draft in enumerate(drafts) if draft != samples[i] or draft in stops)
    return next(misses, len(drafts))
