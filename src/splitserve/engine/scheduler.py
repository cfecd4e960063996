"""Decides each step: every stream gets a token, and prompts share the rest of the budget."""

import itertools
import math
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping

from splitserve.core.block_hash import extend_hashes, salted
from splitserve.core.overtaking import LONG_SHARE, SHARED_STEP, is_short_prompt
from splitserve.engine.batch import SPARE_SAMPLES
from splitserve.engine.block_pool import BlockPool
from splitserve.engine.fair_queue import FairQueue
from splitserve.engine.plan import SchedulerLimits, SchedulerOutput
from splitserve.engine.preemption import beyond_share, cheapest_victim, reserve_blocks
from splitserve.engine.sequence import (
    Computed,
    Event,
    Failed,
    FinishReason,
    Reserved,
    SampleFault,
    Score,
    Sequence,
    State,
    Token,
)

_NO_FAULTS: Mapping[int, SampleFault] = {}


class Scheduler:
    def __init__(
        self, pool: BlockPool, profile: SchedulerLimits, block_size: int, root: bytes
    ) -> None:
        self.pool = pool
        self.profile = profile
        self.block_size = block_size
        self.running: list[Sequence] = []  # all that hold blocks, in the order of their turns
        self.preemptions = Counter[str]()  # by tenant
        self.nan_failures = 0
        self.root = root
        # How many blocks of a chain, from a depth on, are better reloaded than computed.
        self.reloadable: Callable[[list[bytes], int], int] = lambda hashes, depth: 0
        self._queue = FairQueue(profile)
        self._wanting_fill: set[Sequence] = set()  # of those
        self._briefs: set[Sequence] = set()  # of those, as the cache was when they came
        self._lacked_blocks = 0  # what the first of them asked for in vain
        self._parked: set[Sequence] = set()
        self._arrivals = itertools.count()
        self._in_flight: deque[SchedulerOutput] = deque()
        self._events: list[Event] = []
        self._settled_profile = profile
        self._carried: set[Sequence] = set()  # streams that came under an earlier profile

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that the sequence, at its longest, fits in the pool."""
        sequence.arrival = next(self._arrivals)
        if parent := sequence.parent:
            sequence.arrival, sequence.due_ms = parent.arrival, parent.due_ms
        sequence.cached_tokens = sequence.prompt_tokens
        if sequence.wants_fill:
            self._wanting_fill.add(sequence)
        self._enqueue(sequence)

    def finish(self, sequence: Sequence) -> None:
        """The one way out, whatever the cause. Calling it again does nothing."""
        if sequence.state is State.WAITING:
            self._queue.remove(sequence)
            self._wanting_fill.discard(sequence)
            self._briefs.discard(sequence)
        elif sequence.state not in (State.NEW, State.FINISHED):
            self._take_blocks(sequence)
        sequence.state, sequence.parent = State.FINISHED, None
        if sequence in self._carried:
            self._carried.remove(sequence)
            self._settle_profile()

    def change_profile(self, profile: SchedulerLimits) -> None:
        """Until the streams that are here have ended, they keep their seats and short steps."""
        self._carried = {s for s in (*self.running, *self._queue) if s.params}
        self._settled_profile, self.profile = profile, self.profile.on_the_way_to(profile)
        self._settle_profile()

    def fail(
        self,
        sequence: Sequence,
        cause: str,
        *,
        is_server_fault: bool = False,
        may_resume: bool = False,
    ) -> None:
        self._events.append(Failed(sequence, cause, is_server_fault, may_resume))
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
            sequence.is_short_prompt = self._is_short_prompt(sequence, blocks)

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

    def schedule(self, now_ms: float) -> SchedulerOutput | None:
        """The next step, or None if nothing can run. Each plan is handed to `update` in turn.

        Every stream gets its token, with no look at the limits: a sequence becomes a stream only
        in a step that has room for it beside all the others, so they always fit.
        """
        if not self._put_in_order(now_ms):
            return None
        plan, prompts, may_admit = SchedulerOutput([]), [], True
        chunks, size = plan.chunks, self.block_size
        for sequence in self.running:  # a preemption removes only later ones
            params, known = sequence.params, len(sequence.tokens) + sequence.awaited
            if params and known - sequence.prompt_tokens >= params.max_tokens:
                continue
            if known > len(sequence.blocks) * size:
                if not (self.pool.available or (self._unpark() and self.pool.available)):
                    may_admit = False
                    if self._in_flight:
                        return None  # no victim's blocks are free until its step has ended
                    if not self._preempt_after(sequence):
                        # It waits, with its blocks, for one before it to end.
                        sequence.is_decoding, sequence.is_short_prompt = False, True
                        continue
                sequence.blocks.extend(self.pool.allocate(1))
            if sequence.is_decoding:
                chunks.append((sequence, known - 1, known, 1))
            elif sequence.state is State.RUNNING and known > sequence.computed:
                prompts.append(sequence)
        self._add_prompts(plan, prompts, may_admit, now_ms)
        return self._launch(plan) if chunks else None

    def make_room(self, sequence: Sequence, drafts: int) -> int:
        """How many drafts its blocks can take. Nobody is preempted for a guess."""
        missing = -(-(sequence.computed + drafts) // self.block_size) - len(sequence.blocks)
        if 0 < missing <= self.pool.available:
            sequence.blocks.extend(self.pool.allocate(missing))
        return min(drafts, len(sequence.blocks) * self.block_size - sequence.computed)

    def add_drafts(self, plan: SchedulerOutput, drafts: dict[Sequence, list[int]]) -> None:
        """To the only plan in flight. No other may be scheduled until it has run."""
        plan.drafts = drafts
        for index, (sequence, start, end, samples) in enumerate(plan.chunks):
            count = len(drafts.get(sequence, ()))
            plan.chunks[index] = sequence, start, end + count, samples + count

    def update(
        self,
        samples: list[int],
        scores: Mapping[int, Score],
        faults: Mapping[int, SampleFault] = _NO_FAULTS,
    ) -> None:
        """The oldest plan in flight has run."""
        plan = self._in_flight.popleft()
        size, running, following = self.block_size, State.RUNNING, 0
        for sequence, _, end, count in plan.chunks:
            row, following = following, following + count
            if sequence.state is not running:
                continue
            if faults and (own := {faults[i] for i in range(row, following) if i in faults}):
                self._reject(sequence, own, had_drafts=bool(plan.drafts.get(sequence)))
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

    def _settle_profile(self) -> None:
        if not self._carried:
            self.profile = self._settled_profile
        self._queue.profile = self.profile

    def _add_prompts(
        self, plan: SchedulerOutput, prompts: list[Sequence], may_admit: bool, now_ms: float
    ) -> None:
        """Give what the plan's streams leave to `prompts` in turn, and then to the queue.

        Output that has to be computed again counts as part of a prompt.
        """
        chunks, size, spare_samples = plan.chunks, self.block_size, SPARE_SAMPLES
        budget = max(self.profile.max_num_batched_tokens - len(chunks), 0)
        prefill_budget = self._prefill_budget(prompts, len(chunks), budget, now_ms)
        long_budget: int | None = None
        index = 0
        while len(chunks) < self.profile.max_num_seqs:
            if index == len(prompts):
                if not (may_admit and self._admit(plan, now_ms, budget, prefill_budget)):
                    return
                prompts.append(self.running[-1])
            sequence = prompts[index]
            index += 1
            if sequence.state is State.FILLING or not budget:
                continue
            start, known = sequence.computed, len(sequence.tokens)
            count = known - start
            if count > 1:
                if not (prefill_budget and self._catch_up(sequence, plan)):
                    continue
                start = sequence.computed
                count = min(known - start, budget, prefill_budget)
                if count and not sequence.is_short_prompt:
                    if long_budget is None:
                        room = min(budget, prefill_budget)
                        long_budget = self._long_budget(sequence, prompts[index:], room)
                    count = min(count, long_budget)
                    long_budget -= count
                prefill_budget -= count
            if not count:
                continue
            end = start + count
            samples = int(end == known and sequence.params is not None)
            if sequence.scoring and sequence.scoring.pending:
                unscored = max(start, len(sequence.scoring.scores))
                end = min(end, unscored + 1 + spare_samples)
                samples = max(end - unscored, 0)
                spare_samples -= max(samples - 1, 0)
            sequence.is_decoding = end == known and sequence.params is not None
            plan.completes.update(sequence.hashes[start // size : end // size])
            self._queue.note_chunk(sequence.tenancy)
            budget -= end - start
            chunks.append((sequence, start, end, samples))

    def _prefill_budget(
        self, prompts: list[Sequence], streams: int, budget: int, now_ms: float
    ) -> int:
        """How much of `budget` prompts may take, given who waits for the step to end."""
        profile, queue = self.profile, self._queue
        tokens = profile.max_prefill_beside_decode if streams else budget
        if (first := queue.first()) and first.usable_parent():  # a stream is waiting there too
            tokens = min(profile.max_prefill_beside_decode, -(-budget // 2))
        if queue.is_shared(now_ms):  # nobody can overtake a step that is under way
            tokens = min(tokens, math.ceil(profile.max_num_batched_tokens * SHARED_STEP))
        return queue.express_tokens(prompts, streams, tokens) or tokens

    def _reject(self, sequence: Sequence, faults: set[SampleFault], had_drafts: bool) -> None:
        """Nothing that the step gave it is output, and nothing that it wrote is cached."""
        if had_drafts:  # a wrong draft's NaN spreads to the rows before it, so try again without
            sequence.takes_drafts = False
            sequence.computed -= 1
            sequence.awaited -= 1
        elif SampleFault.BAD_LOGITS in faults:
            self.nan_failures += 1
            self.pool.distrust(sequence.blocks, sequence.hashes)
            self.fail(sequence, "the model's logits were NaN or infinite", is_server_fault=True)
        else:
            self.fail(sequence, "min_tokens and the grammar leave no token that may be drawn")

    def _launch(self, plan: SchedulerOutput) -> SchedulerOutput:
        tokens = dict.fromkeys(self._queue.seats, 0)
        for sequence, start, end, samples in plan.chunks:
            sequence.computed = end
            tokens[sequence.tenancy] += end - start
            if start < sequence.cached_tokens:
                sequence.cached_tokens = start
            if samples and end >= sequence.prompt_tokens:
                sequence.awaited += sequence.params is not None
        self._queue.charge(tokens)
        self._in_flight.append(plan)
        return plan

    def _put_in_order(self, now_ms: float) -> bool:
        """One whose turn comes before a running one's is admitted before that uses the budget.

        False if it needs a victim's blocks, which are not free until its step has ended.
        """
        queue, running = self._queue, self.running
        self._queue.passed_over.clear()
        queue.sort(running)
        while running and (first := self._queue.first()):
            if first.parent or queue.rank(first) >= queue.rank(running[-1]):
                break
            self._lacked_blocks = 0
            if self._admit(None, now_ms, 1, 1):
                queue.sort(running)
                continue
            if first is not self._queue.first():  # it was passed over
                continue
            if not (victim := self._victim_for(first)):
                break
            if self._in_flight:
                return False
            self._preempt(victim)
        return True

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        """A tenant within its share of the pool takes blocks from one beyond its own.

        Only for a first admission and from a later turn, so that no two evict each other for good.
        """
        if not self._lacked_blocks or sequence.admitted_ms is not None:
            return None
        beyond = beyond_share(sequence, self._lacked_blocks, self.running, self.pool.total)
        rank = self._queue.rank
        later = (s for s in self.running if s.tenancy in beyond and rank(s) > rank(sequence))
        return None if sequence.tenancy in beyond else cheapest_victim(later, self.running)

    def _admit(
        self, plan: SchedulerOutput | None, now_ms: float, budget: int, prefill_budget: int
    ) -> bool:
        """Give the next waiting sequence blocks for all its tokens, if it can start now."""
        sequence = self._queue.first()
        if not sequence or (sequence.parent and not plan):  # an heir's copy needs a plan that runs
            return False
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
        needed = missing + self.pool.idle_among(hits)
        needed += reserve_blocks(len(self.running), self.pool.total)
        if needed > self.pool.available:
            self._lacked_blocks = needed
            may_retry = self._unpark() or self._pass_over(sequence, needed)
            return may_retry and self._admit(plan, now_ms, budget, prefill_budget)

        self._queue.remove(sequence)
        self._lacked_blocks = 0
        self._queue.seat(sequence.tenancy)
        self._briefs.discard(sequence)
        self.running.append(sequence)
        self.pool.share(hits, hit=not parent)
        sequence.blocks = array("i", hits + self.pool.allocate(missing))
        sequence.state, sequence.parent = State.RUNNING, None
        sequence.computed, sequence.committed = len(hits) * size, len(hits)
        if plan and parent and sequence.computed < tokens - 1:
            source = parent.blocks[reusable]  # part-filled, and each goes on to write its own rest
            self.pool.share([source])
            plan.to_release.append([source])
            plan.copies.append((source, sequence.blocks[reusable]))
            sequence.computed = tokens - 1
        sequence.is_short_prompt = self._is_short_prompt(sequence, len(hits))
        if sequence.admitted_ms is None:
            sequence.admitted_ms = now_ms
        from_peer = sequence in self._wanting_fill
        if self.pool.is_suspect(sequence.hashes, len(hits)):
            reusable = len(hits)
        elif not from_peer:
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

    def _pass_over(self, sequence: Sequence, blocks: int) -> bool:
        """A tenant that holds nothing is waited for, or its long prompt could starve."""
        tenancy, running = sequence.tenancy, self.running
        if not self._queue.has_others(tenancy) or not self._queue.seats[tenancy]:
            return False
        if tenancy not in beyond_share(sequence, blocks, running, self.pool.total):
            return False
        self._queue.passed_over.add(tenancy)
        return True

    def _is_short_prompt(self, sequence: Sequence, ready_blocks: int) -> bool:
        uncached_tokens = len(sequence.tokens) - ready_blocks * self.block_size
        return is_short_prompt(uncached_tokens, self.profile.max_num_batched_tokens)

    def _long_budget(self, first_long: Sequence, later: list[Sequence], budget: int) -> int:
        """They leave nothing for another tenant's brief prompt, or one that cannot be admitted."""
        has_room = len(self.running) < self._queue.open_seats
        has_room &= self._lacked_blocks <= self.pool.available
        briefs = [*self._briefs] if has_room else []
        briefs += (s for s in later if s.is_short_prompt)
        is_wanted = any(brief.tenancy == first_long.tenancy for brief in briefs)
        return math.ceil(budget * LONG_SHARE) if is_wanted else budget

    def _hits(self, sequence: Sequence, parent: Sequence | None) -> list[int]:
        reusable = sequence.cacheable_blocks(self.block_size)
        if parent:
            sequence.hashes = parent.hashes[:reusable]
            return parent.blocks[:reusable].tolist()
        self._hash(sequence)
        return self.pool.longest_prefix(sequence.hashes[:reusable])

    def _hash(self, sequence: Sequence) -> None:
        root = salted(self.root, sequence.cache_salt)
        extend_hashes(sequence.hashes, root, sequence.tokens, self.block_size)

    def _catch_up(self, sequence: Sequence, plan: SchedulerOutput) -> bool:
        """Take what others have computed since its admission. False if they are about to."""
        size = self.block_size
        if sequence.computed // size == sequence.committed:
            rest = sequence.hashes[sequence.committed : sequence.cacheable_blocks(size)]
            if hits := self.pool.longest_prefix(rest):
                self.pool.share(hits, hit=True)
                self._adopt(sequence, hits)
        return not self._is_under_way(sequence, sequence.computed // size, plan)

    def _is_under_way(self, sequence: Sequence, depth: int, plan: SchedulerOutput | None) -> bool:
        return depth < sequence.cacheable_blocks(self.block_size) and any(
            sequence.hashes[depth] in step.completes for step in (plan, *self._in_flight) if step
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

    def _preempt_after(self, sequence: Sequence) -> bool:
        """Free a block by sending those whose turn is later back to the queue."""
        index = self.running.index(sequence) + 1
        while not self.pool.available and (
            victim := cheapest_victim(self.running[index:], self.running)
        ):
            self._preempt(victim)
        return bool(self.pool.available)

    def _preempt(self, victim: Sequence) -> None:
        self.preemptions[victim.tenancy.name] += 1
        self._take_blocks(victim)
        self._enqueue(victim)

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state, sequence.is_decoding = State.WAITING, False
        self._queue.push(sequence)
        computes = not (sequence in self._wanting_fill or sequence.usable_parent())
        if computes and self._is_short_prompt(sequence, len(self._hits(sequence, None))):
            self._briefs.add(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._queue.unseat(sequence.tenancy)

    def _take_blocks(self, sequence: Sequence) -> None:
        (self._parked.remove if sequence.state is State.PARKED else self._unseat)(sequence)
        blocks, sequence.blocks = sequence.blocks, array("i")
        self._release(blocks)

    def _release(self, blocks: "array[int]") -> None:
        if self._in_flight:
            self._in_flight[-1].to_release.append(blocks)
        else:
            self.pool.release(blocks)

    def _commit(self, sequence: Sequence, valid_tokens: int) -> None:
        complete = valid_tokens // self.block_size
        self._hash(sequence)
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
            self._unseat(sequence)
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
