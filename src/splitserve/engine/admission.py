"""Which sequences run and which wait: admission to the KV cache, and preemption from it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable

from splitserve.core.overtaking import is_short_prompt
from splitserve.core.tenancy import Tenancy, fair_share
from splitserve.engine.fair_queue import FairQueue
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.sequence import Sequence, State
from splitserve.engine.step import SchedulerLimits, SchedulerOutput

# Of the cache. It is left for streams to grow into, or each arrival would cause a preemption.
_RESERVE_SHARE = 0.03


class SlotAdmission:
    """Moves sequences between the queue and the running slots."""

    def __init__(self, cache: KVCache, limits: SchedulerLimits) -> None:
        self.queue = FairQueue(limits)
        self.running: list[Sequence] = []  # in the order of their turns
        self.preemptions = Counter[str]()  # by tenant
        self.on_finish: Callable[[Sequence], None] = lambda sequence: None
        self._cache = cache
        self._arrivals = itertools.count()
        self._parked: set[Sequence] = set()
        self._waiting_fills: set[Sequence] = set()  # in the queue, and wanting a peer's blocks
        self._waiting_short: set[Sequence] = set()  # in the queue, and short when they came
        self._lacked_blocks = 0  # what the first in the queue asked for in vain
        self._final_limits = limits
        self._earlier_streams: set[Sequence] = set()  # that came before the limits changed
        cache.expect_chunks(limits.max_num_batched_tokens)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        if sequence.parent:
            sequence.arrival = sequence.parent.arrival
            sequence.due_ms = sequence.parent.due_ms
            sequence.request_priority = sequence.parent.request_priority
        sequence.cached_tokens = sequence.prompt_tokens
        if sequence.wants_fill:
            self._waiting_fills.add(sequence)
        self._enqueue(sequence)

    def finish(self, sequence: Sequence) -> None:
        if sequence.state is State.WAITING:
            self._dequeue(sequence)
        elif sequence.state is State.PARKED:
            self._parked.remove(sequence)
            self._cache.free(sequence)
        elif sequence.state in (State.RUNNING, State.FILLING):
            self._free_slot(sequence)
            self._cache.free(sequence)
        sequence.state = State.FINISHED
        sequence.parent = None
        self.on_finish(sequence)
        if sequence in self._earlier_streams:
            self._earlier_streams.remove(sequence)
            self._settle_limits()

    def park(self, sequence: Sequence) -> None:
        """It gives up its slot, and keeps its KV for the sequences that will fork from it."""
        self._free_slot(sequence)
        self._parked.add(sequence)
        sequence.state = State.PARKED

    def requeue(self, sequence: Sequence) -> None:
        self._free_slot(sequence)
        self._cache.free(sequence)
        self._enqueue(sequence)

    def change_limits(self, limits: SchedulerLimits) -> None:
        self._earlier_streams = {s for s in (*self.running, *self.queue) if s.params}
        self._final_limits = limits
        self._cache.expect_chunks(limits.max_num_batched_tokens)
        self.queue.limits = self.queue.limits.on_the_way_to(limits)
        self._settle_limits()

    def put_in_order(self, now_ms: float, may_preempt: bool) -> bool:
        """Sort the running sequences, and admit those whose turn comes before one of them.

        False if that takes a preemption, which is not allowed now.
        """
        queue, running = self.queue, self.running
        queue.passed_over.clear()
        queue.sort(running)
        while running and (first := queue.first()):
            if first.parent or queue.rank(first) >= queue.rank(running[-1]):
                break
            self._lacked_blocks = 0
            if self.admit(None, now_ms, may_fork=False, may_prefill=True):
                queue.sort(running)
                continue
            if first is not queue.first():  # it was passed over
                continue
            victim = self._victim_for(first)
            if not victim:
                break
            if not may_preempt:
                return False
            self._preempt(victim)
        return True

    def admit(
        self, scheduled: SchedulerOutput | None, now_ms: float, may_fork: bool, may_prefill: bool
    ) -> bool:
        """Move the first in the queue to the end of `running`, if it can start now.

        A forked sequence needs a copy from its parent, so `may_fork` promises that it gets a
        token in `scheduled`.
        """
        cache, sequence = self._cache, self.queue.first()
        if not sequence or (sequence.parent and not scheduled):
            return False
        parent = sequence.usable_parent() if may_fork else None
        # A fill needs no budget, so no sequence that lacks it may hold one up.
        if not (parent or may_prefill or self._waiting_fills):
            return False
        hit = cache.match(sequence, parent)
        is_pressed = parent or self._waiting_fills or self._waiting_short
        if not is_pressed and cache.is_being_computed(sequence, hit.tokens, scheduled):
            return False
        reserve = min(len(self.running), int(_RESERVE_SHARE * cache.total_blocks))
        needed = cache.needed_blocks(sequence, hit) + reserve
        if needed > cache.available_blocks:
            self._lacked_blocks = needed
            may_retry = self._unpark() or self._pass_over(sequence, needed)
            return may_retry and self.admit(scheduled, now_ms, may_fork, may_prefill)

        from_peer = sequence in self._waiting_fills
        self._lacked_blocks = 0
        self._dequeue(sequence)
        self.queue.take_slot(sequence.tenancy)
        self.queue.promote_overdue(sequence, self.running, now_ms)
        self.running.append(sequence)
        cache.allocate(sequence, hit, scheduled)
        sequence.parent = None
        sequence.is_short_prompt = self.is_short(sequence, hit.tokens)
        if sequence.admitted_ms is None:
            sequence.admitted_ms = now_ms
        sequence.state = State.FILLING if cache.begin_fill(sequence, from_peer) else State.RUNNING
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Find it room for so many tokens, at no running sequence's expense."""
        if self._cache.grow(sequence, tokens):
            return True
        return self._unpark() and self._cache.grow(sequence, tokens)

    def grow_by_preempting(self, sequence: Sequence, tokens: int) -> bool:
        """Only sequences whose turn is later go back to the queue."""
        return self._grow_from(sequence, tokens, self.running.index(sequence) + 1)

    def grow_stalled_lease(self) -> bool:
        """For when nothing can run. A lease whose window lacks room then takes it from anyone.

        It cannot be preempted, so it and an earlier stream would wait for each other.
        """
        leases = (s for s in self.running if s.state is State.RUNNING and not s.params)
        lease = next((s for s in leases if s.computed == s.capacity < len(s.tokens)), None)
        return lease is not None and self._grow_from(lease, len(lease.tokens), 0)

    def is_short(self, sequence: Sequence, cached_tokens: int) -> bool:
        uncached_tokens = len(sequence.tokens) - cached_tokens
        return is_short_prompt(uncached_tokens, self.queue.limits.max_num_batched_tokens)

    def has_short_prompt_to_admit(self, tenancy: Tenancy) -> bool:
        has_slot = len(self.running) < self.queue.open_slots
        has_room = self._lacked_blocks <= self._cache.available_blocks
        return has_slot and has_room and any(s.tenancy == tenancy for s in self._waiting_short)

    def _grow_from(self, sequence: Sequence, tokens: int, first_victim: int) -> bool:
        while not self._cache.grow(sequence, tokens):
            victim = self._cheapest_victim(self.running[first_victim:])
            if not victim:
                return False
            self._preempt(victim)
        return True

    def _settle_limits(self) -> None:
        if not self._earlier_streams:
            self.queue.limits = self._final_limits

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        sequence.is_decoding = False
        self.queue.push(sequence)
        computes = not (sequence in self._waiting_fills or sequence.usable_parent())
        if computes and self.is_short(sequence, self._cache.match(sequence).tokens):
            self._waiting_short.add(sequence)

    def _dequeue(self, sequence: Sequence) -> None:
        self.queue.remove(sequence)
        self._waiting_fills.discard(sequence)
        self._waiting_short.discard(sequence)

    def _free_slot(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.queue.free_slot(sequence.tenancy)

    def _unpark(self) -> bool:
        """Parked sequences are the first to go. Their forks fall back on the prefix cache."""
        parked = list(self._parked)
        for sequence in parked:
            self.finish(sequence)
        return bool(parked)

    def _preempt(self, victim: Sequence) -> None:
        self.preemptions[victim.tenancy.name] += 1
        self.requeue(victim)

    def _pass_over(self, sequence: Sequence, blocks: int) -> bool:
        """Skip a tenant that would exceed its share of the cache, for the rest of this step.

        A tenant that holds nothing is waited for, or its long prompt could starve.
        """
        tenancy = sequence.tenancy
        if not self.queue.has_others(tenancy) or not self.queue.slots[tenancy]:
            return False
        if tenancy not in self._beyond_share(sequence, blocks):
            return False
        self.queue.passed_over.add(tenancy)
        return True

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        """A tenant within its share of the cache takes room from one beyond its own.

        Only for a first admission and from a later turn, so that no two evict each other for good.
        """
        if not self._lacked_blocks or sequence.admitted_ms is not None:
            return None
        beyond = self._beyond_share(sequence, self._lacked_blocks)
        if sequence.tenancy in beyond:
            return None
        rank = self.queue.rank
        later = (s for s in self.running if s.tenancy in beyond and rank(s) > rank(sequence))
        return self._cheapest_victim(later)

    def _cheapest_victim(self, candidates: Iterable[Sequence]) -> Sequence | None:
        """Of the tenant that holds the most for its weight, the one with the least to recompute.

        Its least urgent requests go first, and their prompts before their streams, which someone is
        reading. Leases and fills never go, because a peer is reading or writing their blocks.
        """
        held = self._held_blocks()

        def cost(s: Sequence) -> tuple[float, ...]:
            return -held[s.tenancy] / s.tenancy.weight, s.is_decoding, s.computed, -s.arrival

        resumable = [s for s in candidates if s.state is State.RUNNING and s.params]
        if not resumable:
            return None
        tenancy = min(resumable, key=cost).tenancy
        own = (s for s in resumable if s.tenancy == tenancy)
        return min(own, key=lambda s: (-s.request_priority, cost(s)))

    def _beyond_share(self, newcomer: Sequence, blocks: int) -> set[Tenancy]:
        """The tenants that would hold more than their share if the newcomer had its blocks."""
        held, total = self._held_blocks(), self._cache.total_blocks
        held[newcomer.tenancy] += blocks
        return {tenancy for tenancy in held if held[tenancy] > fair_share(tenancy, held, total)}

    def _held_blocks(self) -> Counter[Tenancy]:
        held = Counter[Tenancy]()
        for sequence in self.running:
            held[sequence.tenancy] += self._cache.held_blocks(sequence)
        return held
