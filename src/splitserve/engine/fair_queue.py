"""Whose turn: priorities by weight, their tenants by tokens, a tenant's sequences by slack."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import attrgetter

from splitserve.core.overtaking import may_take_kept_seat, open_seats
from splitserve.core.tenancy import DEFAULT_TENANT, WEIGHTS, Tenancy, fair_share
from splitserve.engine.plan import SchedulerLimits
from splitserve.engine.sequence import Sequence

_CREDIT_STEPS = 8  # for which a tenant that has been quiet goes first
_PRESENCE_MS = 60_000  # for which a tenant is expected back
_within_tenant = attrgetter("due_ms", "arrival")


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
    def __init__(self, profile: SchedulerLimits) -> None:
        self.seats = Counter[Tenancy]()  # of the sequences that are running
        self.passed_over: set[Tenancy] = set()  # in this step: they wait for their own blocks
        self.profile, step_tokens = profile, profile.max_num_batched_tokens
        self._kept: list[Tenancy] = []  # the holder of each seat beyond the open ones, oldest first
        self._has_tenants = False  # any but the default one, ever
        self._present_until_ms: dict[Tenancy, float] = {}
        self._was_express = False
        self._chunks = itertools.count(1)
        self._last_chunk: dict[str, int] = {}  # of each tenant's prompts
        self._lines: dict[Tenancy, list[Sequence]] = {}
        # Two steps of the lowest priority, or one of them would wipe out the others' standing.
        self._priorities = _Tally(2 * step_tokens / min(WEIGHTS.values()))
        self._tenants = {priority: _Tally(_CREDIT_STEPS * step_tokens) for priority in WEIGHTS}

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._lines.values())

    @property
    def open_seats(self) -> int:
        """Those that a tenant may take however many it has."""
        seats, step_tokens = self.profile.max_num_seqs, self.profile.max_num_batched_tokens
        return open_seats(seats, step_tokens) if self._has_tenants else seats

    def has_others(self, tenancy: Tenancy) -> bool:
        return bool(self._lines.keys() - {tenancy})

    def push(self, sequence: Sequence) -> None:
        self._has_tenants |= sequence.tenancy.name != DEFAULT_TENANT
        bisect.insort(self._lines.setdefault(sequence.tenancy, []), sequence, key=_within_tenant)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.tenancy]
        line.remove(sequence)
        if not line:
            del self._lines[sequence.tenancy]

    def seat(self, tenancy: Tenancy) -> None:
        if self.seats.total() >= self.open_seats:
            self._kept.append(tenancy)
        self.seats[tenancy] += 1

    def unseat(self, tenancy: Tenancy) -> None:
        """A kept seat is freed first: its own tenant's, or else the oldest moves to an open one."""
        self.seats -= Counter([tenancy])
        if self._kept:
            self._kept.remove(tenancy if tenancy in self._kept else self._kept[0])

    def first(self) -> Sequence | None:
        """The next to be admitted, of those whose tenants may take a seat."""
        waiting = self._lines.keys() - self.passed_over
        if (taken := self.seats.total()) >= 2 * self.profile.max_num_seqs:
            return None
        if taken >= self.open_seats:
            waiting = {t for t in waiting if not self.seats[t] or self._may_have_more(t, taken)}
        return min((self._lines[tenancy][0] for tenancy in waiting), key=self.rank, default=None)

    def is_shared(self, now_ms: float) -> bool:
        """Whether more than one tenant has had work here lately."""
        self._present_until_ms |= dict.fromkeys([*self.seats, *self._lines], now_ms + _PRESENCE_MS)
        return sum(until_ms > now_ms for until_ms in self._present_until_ms.values()) > 1

    def express_tokens(self, prompts: list[Sequence], streams: int, prefill_budget: int) -> int:
        """If not 0, the first tenant's prompts can end in a step of so many prompt tokens.

        They are at most half of the others' step, and never follow another, so those lose little.
        """
        was_express, self._was_express = self._was_express, False
        if was_express or len(self.seats) < 2 or not prompts:
            return 0
        first = min(self.seats, key=self._standing)
        own = sum(_pending_tokens(s) for s in prompts if s.tenancy == first)
        others = sum(map(_pending_tokens, prompts)) - own
        self._was_express = 0 < 2 * own <= streams + min(others, prefill_budget)
        return own if self._was_express else 0

    def charge(self, tokens: Mapping[Tenancy, int]) -> None:
        for tenancy, count in tokens.items():
            self._priorities.add(tenancy.priority, count / tenancy.weight)
            self._tenants[tenancy.priority].add(tenancy.name, count)

    def note_chunk(self, tenancy: Tenancy) -> None:
        """Another's streams can leave several tenants at the end of their credit: they rotate."""
        self._last_chunk[tenancy.name] = next(self._chunks)

    def rank(self, sequence: Sequence) -> tuple[float | str, ...]:
        """The lowest goes first."""
        return *self._standing(sequence.tenancy), *_within_tenant(sequence)

    def sort(self, sequences: list[Sequence]) -> None:
        """Those that have seats: by `rank`, in a fraction of the time."""
        sequences.sort(key=_within_tenant)
        if len(standings := {tenancy: self._standing(tenancy) for tenancy in self.seats}) > 1:
            sequences.sort(key=lambda sequence: standings[sequence.tenancy])

    def _may_have_more(self, tenancy: Tenancy, taken: int) -> bool:
        free = min(self.profile.max_num_seqs, self.profile.max_num_batched_tokens) - taken
        is_lasting = _will_stream(self._lines[tenancy][0])  # or it is gone when its prompt is done
        if is_lasting and not may_take_kept_seat(self._kept.count(tenancy), free):
            return False
        share = fair_share(tenancy, {*self.seats, *self._lines}, self.open_seats)
        return self.seats[tenancy] < int(share)

    def _standing(self, tenancy: Tenancy) -> tuple[float, float, float, int, str]:
        name, priority = tenancy
        return (
            self._priorities.of(priority),
            -tenancy.weight,
            self._tenants[priority].of(name),
            self._last_chunk.get(name, 0),
            name,
        )
