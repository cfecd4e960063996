"""Decides each step: computed tokens catch up with known ones, oldest first, under one budget."""

import heapq
import itertools
from array import array
from collections import deque
from dataclasses import dataclass, field

from splitserve.block_hash import extend_hashes, reusable_blocks
from splitserve.engine.block_pool import BlockPool
from splitserve.engine.sequence import (
    Computed,
    Event,
    FinishReason,
    Reserved,
    Sequence,
    State,
    Token,
)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """All that a role changes in the engine."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_prefill_beside_decode: int  # prompt tokens in a step that streams are waiting on


# A sequence, the start and end of its tokens in the step, and whether a sample follows them.
Chunk = tuple[Sequence, int, int, bool]


@dataclass(slots=True)
class Plan:
    chunks: list[Chunk]
    # Blocks whose sequence left while this step, or one before it, could still write to them.
    to_release: list["array[int]"] = field(default_factory=list)


class Scheduler:
    def __init__(self, pool: BlockPool, profile: Profile, block_size: int, root: bytes) -> None:
        self.pool = pool
        self.profile = profile
        self.block_size = block_size
        self.running: list[Sequence] = []  # all that hold blocks, in order of admission
        self.waiting = 0
        self.preemptions = 0
        self._root = root
        self._queue: list[tuple[int, Sequence]] = []  # a heap; the cancelled leave it lazily
        self._wanting_fill: set[Sequence] = set()  # of those
        self._arrivals = itertools.count()
        self._in_flight: deque[Plan] = deque()
        self._events: list[Event] = []

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that the sequence, at its longest, fits in the pool."""
        sequence.arrival = next(self._arrivals)
        self._enqueue(sequence)
        if sequence.wants_fill:
            self._wanting_fill.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        """The one way out, whatever the cause. Calling it again does nothing."""
        if sequence.state is State.WAITING:
            self.waiting -= 1
            self._wanting_fill.discard(sequence)
        elif sequence.state is not State.FINISHED:
            self._take_blocks(sequence)
        sequence.state = State.FINISHED

    def complete_fill(self, sequence: Sequence, cached_tokens: int) -> None:
        """The reserved blocks are written and verified: go on as after any cache hit."""
        if sequence.state is State.FILLING:
            blocks = reusable_blocks(len(sequence.tokens), self.block_size)
            sequence.state, sequence.computed = State.RUNNING, blocks * self.block_size
            sequence.cached_tokens = min(cached_tokens, sequence.prompt_tokens)
            self._commit(sequence, sequence.computed)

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
        chunks: list[Chunk] = []
        may_admit = True
        running, size, filling, index = self.running, self.block_size, State.FILLING, 0
        while index < len(running) or (
            may_admit and self._admit(now_ms, min(budget, prefill_budget))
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
                count = min(count, budget, prefill_budget)
                prefill_budget -= count
            if not (count and budget):
                continue
            end = start + count
            if end > len(sequence.blocks) * size:
                if not self.pool.available:
                    may_admit = False
                    if self._in_flight:
                        return None  # no victim's blocks are free until its step has ended
                    if not self._preempt_after(index):
                        continue  # it waits, with its blocks, for an older one to end
                sequence.blocks.extend(self.pool.allocate(1))
            budget -= count
            chunks.append((sequence, start, end, end == known and params is not None))
        return self._launch(chunks) if chunks else None

    def update(self, samples: list[int]) -> None:
        """The oldest plan in flight has run."""
        plan = self._in_flight.popleft()
        tokens, size, running = iter(samples), self.block_size, State.RUNNING
        for sequence, _, end, sampled in plan.chunks:
            token_id = next(tokens) if sampled else None
            if sequence.state is not running:
                continue
            if end // size > sequence.committed:
                self._commit(sequence, end)
            if token_id is not None:
                self._append(sequence, token_id)
        for blocks in plan.to_release:
            self.pool.release(blocks)

    def _launch(self, chunks: list[Chunk]) -> Plan:
        for sequence, _, end, sampled in chunks:
            sequence.computed = end
            sequence.awaited += sampled
        self._in_flight.append(Plan(chunks))
        return self._in_flight[-1]

    def _admit(self, now_ms: float, budget: int) -> bool:
        """Give the oldest waiting sequence blocks for all its tokens, if it can start now."""
        while self._queue and self._queue[0][1].state is State.FINISHED:
            heapq.heappop(self._queue)
        if not self._queue or len(self.running) >= self.profile.max_num_seqs:
            return False
        sequence = self._queue[0][1]
        if budget == 0 and not self._wanting_fill:  # a fill needs no budget, so none holds it up
            return False
        size, tokens = self.block_size, len(sequence.tokens)
        reusable = reusable_blocks(tokens, size) if sequence.params else tokens // size
        extend_hashes(sequence.hashes, self._root, sequence.tokens, size)
        hits = self.pool.longest_prefix(sequence.hashes[:reusable])
        missing = -(-tokens // size) - len(hits)
        if missing + self.pool.idle_among(hits) > self.pool.available:
            return False

        heapq.heappop(self._queue)
        self.waiting -= 1
        self.running.append(sequence)
        self.pool.share(hits)
        sequence.blocks = array("i", hits + self.pool.allocate(missing))
        sequence.state = State.RUNNING
        sequence.computed, sequence.committed = len(hits) * size, len(hits)
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted_ms = sequence.prompt_tokens, now_ms
        sequence.cached_tokens = min(sequence.cached_tokens, sequence.computed)
        if sequence in self._wanting_fill and len(hits) < reusable:
            blocks = sequence.blocks[len(hits) : reusable].tolist()
            self.pool.share(blocks)
            sequence.state = State.FILLING
            self._events.append(Reserved(sequence, len(hits), blocks))
        elif not sequence.params:
            self._events.append(Computed(sequence, hits))
        self._wanting_fill.discard(sequence)
        return True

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
        heapq.heappush(self._queue, (sequence.arrival, sequence))

    def _take_blocks(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        blocks, sequence.blocks = sequence.blocks, array("i")
        if self._in_flight:
            self._in_flight[-1].to_release.append(blocks)
        else:
            self.pool.release(blocks)

    def _commit(self, sequence: Sequence, valid_tokens: int) -> None:
        complete = valid_tokens // self.block_size
        extend_hashes(sequence.hashes, self._root, sequence.tokens, self.block_size)
        for i in range(sequence.committed, complete):
            self.pool.commit(sequence.blocks[i], sequence.hashes[i])
        sequence.committed = complete
        if not sequence.params:
            self._events.append(Computed(sequence, sequence.blocks[:complete].tolist()))

    def _append(self, sequence: Sequence, token_id: int) -> None:
        """The one place where a token becomes output."""
        params, tokens = sequence.params, sequence.tokens
        assert params is not None
        tokens.append(token_id)
        sequence.awaited -= 1
        reason: FinishReason | None = None
        if token_id in params.stop_token_ids:
            reason = "stop"
        elif len(tokens) - sequence.prompt_tokens >= params.max_tokens:
            reason = "length"
        self._events.append(Token(sequence, token_id, reason))
        if reason:
            self.finish(sequence)
