"""Decides whose turn it is, among waiting sequences and among running ones.

Priorities share tokens by weight, and the tenants of one priority share them equally. Of one
tenant's sequences, those with the lowest request priority go first, and of those the one that is
due soonest.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import attrgetter

from splitserve.core.overtaking import may_take_kept_slot, open_slots
from splitserve.core.tenancy import DEFAULT_TENANT, WEIGHTS, Tenancy, fair_share
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import SchedulerLimits

_CREDIT_STEPS = 8  # for which a tenant that has been quiet goes first
PRESENCE_MS = 60_000  # for which a tenant is expected back
_PROMOTION_PERIOD = 8  # of so many of a tenant's admissions, one promotes an overdue sequence
_FIRST_PRIORITY = -(2**63)
_within_tenant = attrgetter("request_priority", "due_ms", "arrival")


def _pending_tokens(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


def _will_stream(sequence: Sequence) -> bool:
    params, output_tokens = sequence.params, len(sequence.tokens) - sequence.prompt_tokens
    return params is not None and params.max_tokens - output_tokens > 1


class _Tally:
    """What each has been served. Nobody falls further behind the leader than the credit."""

    def __init__(self, credit: float) -> None:
        self._credit = credit
        self._floor = 0.0
        self._served: dict[str, float] = {}

    def of(self, name: str) -> float:
        return max(self._served.get(name, 0), self._floor)

    def add(self, name: str, amount: float) -> None:
        self._served[name] = served = self.of(name) + amount
        self._floor = max(self._floor, served - self._credit)


class FairQueue:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.slots = Counter[Tenancy]()  # of the sequences that are running
        self.passed_over: set[Tenancy] = set()  # for this step, being beyond their share
        self.limits = limits
        self._kept: list[Tenancy] = []  # the holder of each slot beyond the open ones, oldest first
        self._has_tenants = False  # whether any but the default one has ever come
        self._present_until_ms: dict[Tenancy, float] = {}
        self._was_express = False
        self._chunks = itertools.count(1)
        self._last_chunk: dict[str, int] = {}  # the number of each tenant's latest prompt chunk
        self._queues: dict[Tenancy, list[Sequence]] = {}
        self._admissions = Counter[Tenancy]()
        step_tokens = limits.max_num_batched_tokens
        # Two steps of the lowest priority, or one of them would wipe out the others' standing.
        self._priorities = _Tally(2 * step_tokens / min(WEIGHTS.values()))
        self._tenants = {priority: _Tally(_CREDIT_STEPS * step_tokens) for priority in WEIGHTS}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    @property
    def open_slots(self) -> int:
        """Those that a tenant may take however many it has."""
        slots, step_tokens = self.limits.max_num_seqs, self.limits.max_num_batched_tokens
        return open_slots(slots, step_tokens) if self._has_tenants else slots

    def has_others(self, tenancy: Tenancy) -> bool:
        return bool(self._queues.keys() - {tenancy})

    def push(self, sequence: Sequence) -> None:
        self._has_tenants |= sequence.tenancy.name != DEFAULT_TENANT
        bisect.insort(self._queues.setdefault(sequence.tenancy, []), sequence, key=_within_tenant)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.tenancy]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.tenancy]

    def take_slot(self, tenancy: Tenancy) -> None:
        if self.slots.total() >= self.open_slots:
            self._kept.append(tenancy)
        self.slots[tenancy] += 1

    def promote_overdue(self, admitted: Sequence, running: list[Sequence], now_ms: float) -> None:
        """Now and then puts first the most overdue sequence that an admission has overtaken.

        So none starves, and a backlog that is all overdue still leaves most turns to urgent work.
        """
        tenancy = admitted.tenancy
        self._admissions[tenancy] += 1
        if self._admissions[tenancy] % _PROMOTION_PERIOD:
            return
        prompts = (s for s in running if s.tenancy == tenancy and not s.is_decoding)
        overtaken = (
            sequence
            for sequence in (*prompts, *self._queues.get(tenancy, ()))
            if sequence.request_priority > admitted.request_priority and sequence.due_ms < now_ms
        )
        if overdue := min(overtaken, key=attrgetter("due_ms", "arrival"), default=None):
            overdue.request_priority = _FIRST_PRIORITY
            self._queues.get(tenancy, []).sort(key=_within_tenant)

    def free_slot(self, tenancy: Tenancy) -> None:
        """A kept slot is freed first: its own tenant's, or else the oldest moves to an open one."""
        self.slots -= Counter([tenancy])
        if self._kept:
            self._kept.remove(tenancy if tenancy in self._kept else self._kept[0])

    def first(self) -> Sequence | None:
        """The next to be admitted, of those whose tenants may take a slot."""
        if not self._queues:
            return None
        taken = self.slots.total()
        if taken >= 2 * self.limits.max_num_seqs:
            return None
        waiting = self._queues.keys() - self.passed_over
        if taken >= self.open_slots:
            waiting = {t for t in waiting if not self.slots[t] or self._may_have_more(t, taken)}
        return min((self._queues[tenancy][0] for tenancy in waiting), key=self.rank, default=None)

    def is_shared(self, now_ms: float) -> bool:
        """Whether more than one tenant has had work here lately."""
        self._present_until_ms |= dict.fromkeys([*self.slots, *self._queues], now_ms + PRESENCE_MS)
        return sum(until_ms > now_ms for until_ms in self._present_until_ms.values()) > 1

    def express_tokens(self, prompts: list[Sequence], streams: int, prefill_budget: int) -> int:
        """The prompt tokens of a short step that ends the first tenant's prompts, or else 0.

        Such a step is at most half of a usual one and never follows another, so others lose little.
        """
        was_express = self._was_express
        self._was_express = False
        if was_express or len(self.slots) < 2 or not prompts:
            return 0
        first = min(self.slots, key=self._standing)
        own = sum(_pending_tokens(s) for s in prompts if s.tenancy == first)
        others = sum(map(_pending_tokens, prompts)) - own
        self._was_express = 0 < 2 * own <= streams + min(others, prefill_budget)
        return own if self._was_express else 0

    def count_served(self, tokens: Mapping[Tenancy, int]) -> None:
        for tenancy, count in tokens.items():
            self._priorities.add(tenancy.priority, count / tenancy.weight)
            self._tenants[tenancy.priority].add(tenancy.name, count)

    def note_chunk(self, tenancy: Tenancy) -> None:
        """Tenants that are level, as all are at the end of their credit, take turns by chunk."""
        self._last_chunk[tenancy.name] = next(self._chunks)

    def rank(self, sequence: Sequence) -> tuple[float | str, ...]:
        """The lowest goes first."""
        return *self._standing(sequence.tenancy), *_within_tenant(sequence)

    def sort(self, sequences: list[Sequence]) -> None:
        """Those that have slots: by `rank`, in a fraction of the time."""
        sequences.sort(key=_within_tenant)
        if len(self.slots) > 1:
            standings = {tenancy: self._standing(tenancy) for tenancy in self.slots}
            sequences.sort(key=lambda sequence: standings[sequence.tenancy])

    def _may_have_more(self, tenancy: Tenancy, taken: int) -> bool:
        free = min(self.limits.max_num_seqs, self.limits.max_num_batched_tokens) - taken
        is_lasting = _will_stream(self._queues[tenancy][0])  # or it is gone when its prompt is done
        if is_lasting and not may_take_kept_slot(self._kept.count(tenancy), free):
            return False
        share = fair_share(tenancy, {*self.slots, *self._queues}, self.open_slots)
        return self.slots[tenancy] < int(share)

    def _standing(self, tenancy: Tenancy) -> tuple[float, float, float, int, str]:
        name, priority = tenancy
        return (
            self._priorities.of(priority),
            -tenancy.weight,
            self._tenants[priority].of(name),
            self._last_chunk.get(name, 0),
            name,
        )
