"""Whose turn: priorities by weight, their tenants by tokens, a tenant's sequences by slack."""

import bisect
from collections import Counter
from collections.abc import Mapping
from operator import attrgetter

from splitserve.engine.plan import Profile
from splitserve.engine.sequence import Sequence
from splitserve.tenancy import WEIGHTS, Tenancy, fair_share

_CREDIT_STEPS = 8  # for which a tenant that has been quiet goes first
_within_tenant = attrgetter("due_ms", "arrival")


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
    def __init__(self, profile: Profile) -> None:
        self.seats = Counter[Tenancy]()  # of the sequences that are running
        self.passed_over: set[Tenancy] = set()  # in this step: they wait for their own blocks
        self._max_seats, step_tokens = profile.max_num_seqs, profile.max_num_batched_tokens
        self._lines: dict[Tenancy, list[Sequence]] = {}
        # Two steps of the lowest priority, or one of them would wipe out the others' standing.
        self._priorities = _Tally(2 * step_tokens / min(WEIGHTS.values()))
        self._tenants = {priority: _Tally(_CREDIT_STEPS * step_tokens) for priority in WEIGHTS}

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def has_others(self, tenancy: Tenancy) -> bool:
        return bool(self._lines.keys() - {tenancy})

    def push(self, sequence: Sequence) -> None:
        bisect.insort(self._lines.setdefault(sequence.tenancy, []), sequence, key=_within_tenant)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.tenancy]
        line.remove(sequence)
        if not line:
            del self._lines[sequence.tenancy]

    def first(self) -> Sequence | None:
        """A tenant short of its share of the seats gets an extra one; the last in turn waits."""
        waiting, most = self._lines.keys() - self.passed_over, self._max_seats
        if (taken := self.seats.total()) >= 2 * most:
            return None
        if taken >= most:
            present = {*self.seats, *self._lines}
            waiting = {
                t for t in waiting if self.seats[t] < max(int(fair_share(t, present, most)), 1)
            }
        return min((self._lines[tenancy][0] for tenancy in waiting), key=self.rank, default=None)

    def charge(self, tokens: Mapping[Tenancy, int]) -> None:
        for tenancy, count in tokens.items():
            self._priorities.add(tenancy.priority, count / tenancy.weight)
            self._tenants[tenancy.priority].add(tenancy.name, count)

    def rank(self, sequence: Sequence) -> tuple[float, ...]:
        """The lowest goes first."""
        return *self._standing(sequence.tenancy), *_within_tenant(sequence)

    def sort(self, sequences: list[Sequence]) -> None:
        """Those that have seats: by `rank`, in a fraction of the time."""
        sequences.sort(key=_within_tenant)
        if len(standings := {tenancy: self._standing(tenancy) for tenancy in self.seats}) > 1:
            sequences.sort(key=lambda sequence: standings[sequence.tenancy])

    def _standing(self, tenancy: Tenancy) -> tuple[float, float, float]:
        name, priority, _ = tenancy
        return self._priorities.of(priority), -tenancy.weight, self._tenants[priority].of(name)
