"""This router's share of the quotas and of the queue, which hold across all routers.

It decides what to tell Redis, what to make of the answer, and when a request must wait for one.
"""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.tenancy import Tenancy
from splitserve.router.admission.leases import FRESH_S, Ask, Grant, Lease
from splitserve.router.admission.quotas import BURST_S, Queue, Quota, RequestContext

ROUND_S = 0.25  # between reports
_ACTIVE_S = 10  # after its last request here, for which a tenant is in every report
_PATIENCE_S = 2.5 * ROUND_S  # in which other routers give back the room that they hold in advance
_RATE_WINDOW_S = 5


class Report(NamedTuple):
    tenant: str
    requests: Ask
    places: Ask
    spent_tokens: float  # since the last report
    tokens_per_s: float


class Answer(NamedTuple):
    requests: Grant
    places: Grant
    debt_tokens: float


class Answers(NamedTuple):
    routers: int
    queued: Mapping[str, int]  # each tenant's places at all routers
    tenants: list[Answer]  # in the order of the reports


@dataclass(slots=True)
class _Share:
    """One tenant's. It has no lease for a limit that is not set."""

    quota: Quota
    requests: Lease | None
    places: Lease | None
    reported_tokens: float = 0  # of `quota.spent_tokens`
    free_tokens: float = 0  # that it may spend beyond those before it must ask again
    tokens_per_s: float = 0  # that it has lately spent here
    heard_s: float = -math.inf
    reported_s: float = -math.inf
    asked_s: float = -math.inf  # by a request
    is_due: bool = False

    def may_spend(self, now_s: float) -> bool:
        unreported = self.quota.spent_tokens - self.reported_tokens
        is_fresh = now_s - self.heard_s < FRESH_S
        return not self.quota.tokens_per_s or (is_fresh and unreported < self.free_tokens)


class _Need(NamedTuple):
    cause: str
    lease: Lease
    least: int
    most: int
    more: int

    @property
    def passing(self) -> int:
        return min(self.most - self.least, self.more - 1)


class Shares:
    def __init__(self, quotas: Iterable[Quota], queue: Queue, routers: int = 1) -> None:
        """`routers` is the number to assume until Redis has told it."""
        self.routers = routers
        self.is_alone = False  # Redis is away
        self._queue = queue
        self._queued: Mapping[str, int] = {}
        self._shares = {
            quota.tenancy.name: _Share(
                quota, Lease() if quota.is_shared else None, Lease() if queue.is_shared else None
            )
            for quota in quotas
            if quota.is_shared or quota.tokens_per_s or queue.is_shared
        }

    def __bool__(self) -> bool:
        return bool(self._shares)

    def check(self, context: RequestContext, now_s: float) -> None:
        """Refuses a new request if other routers are known to have used up a limit."""
        if not self.is_alone and (share := self._shares.get(context.tenancy.name)):
            for need in self._needs(share, context, 1, 1):
                if need.lease.is_full(need.least, now_s):
                    raise context.refusal(need.cause)

    def waits(
        self, context: RequestContext, answers: int, places: int, clock_s: Callable[[], float]
    ) -> Generator[float, None, None]:
        """Ends when the context may claim so much, or raises its refusal.

        After each value, the caller pauses for so many seconds, and then waits for a new report's
        answer. Most requests get no value.
        """
        if not (share := self._shares.get(context.tenancy.name)):
            return
        share.asked_s = began_s = now_s = clock_s()
        places = min(places, self._queue.limit)
        while not self.is_alone:
            context.check(places, now_s)
            needs = self._needs(share, context, answers, places)
            needs = [need for need in needs if not need.lease.covers(need.least, need.most, now_s)]
            is_late = now_s - began_s > _PATIENCE_S
            for cause, lease, least, *_ in needs:
                if lease.is_full(least, now_s) or (is_late and not lease.has_room(least)):
                    raise context.refusal(cause)
            if is_late or (not needs and share.may_spend(now_s)):
                return
            for need in needs:
                need.lease.want(need.more, need.passing)
            try:
                yield max((need.lease.pause_s(now_s) for need in needs), default=0)
            finally:
                for need in needs:
                    need.lease.want(-need.more, -need.passing)
            now_s = clock_s()

    def note_waiter(self, tenancy: Tenancy) -> None:
        self._shares[tenancy.name].is_due = True

    def note_change(self, tenancy: Tenancy) -> bool:
        """A request has taken or given back something. Says whether to report it at once."""
        if self.is_alone or not (share := self._shares.get(tenancy.name)):
            return False
        counts = self._counts(share)
        share.is_due |= any(lease and lease.has_news(used) for lease, used in counts)
        return share.is_due

    def report(self, now_s: float, active_s: float | None = _ACTIVE_S) -> list[Report]:
        """Of the tenants that are due and, unless `active_s` is None, of those seen so lately."""
        shares = [
            share
            for share in self._shares.values()
            if share.is_due or (active_s is not None and self._is_active(share, now_s - active_s))
        ]
        return [self._report(share, now_s) for share in shares]

    def hear(self, reports: list[Report], answers: Answers, now_s: float) -> None:
        self.routers, self._queued = answers.routers, answers.queued
        if self.is_alone:
            self.is_alone = False
            self._queue.part = 1
            for share in self._shares.values():
                share.quota.keep_to(1, 1)
        for report, answer in zip(reports, answers.tenants, strict=True):
            share = self._shares[report.tenant]
            share.heard_s = now_s
            if share.requests:
                share.requests.hear(report.requests, answer.requests, now_s)
            if share.places:
                share.places.hear(report.places, answer.places, now_s)
            if rate := report.tokens_per_s:
                share.quota.set_paid(share.reported_tokens - answer.debt_tokens, now_s)
                credit = max(BURST_S * rate - answer.debt_tokens, 0)
                share.free_tokens = (credit / 2 + ROUND_S * rate) / self.routers

    def lose_redis(self) -> None:
        """Each limit falls to an even part, or to what is in use here if that is more."""
        if self.is_alone:
            return
        self.is_alone = True

        def part(used: float, limit: float | None) -> float:
            return min(max(1 / self.routers, used / limit), 1) if limit else 1

        queue = self._queue
        queue.part = part(queue.places.total(), queue.limit) if queue.is_shared else 1
        for share in self._shares.values():
            quota = share.quota
            requests = part(quota.open_answers, quota.max_requests) if quota.is_shared else 1
            quota.keep_to(requests, part(share.tokens_per_s, quota.tokens_per_s))

    def _needs(
        self, share: _Share, context: RequestContext, answers: int, places: int
    ) -> list[_Need]:
        """One request may pass `max_requests`, but none the queue's limit."""
        needs = []
        if share.requests and (more := answers - context.answers) > 0:
            others = share.quota.open_answers - context.answers
            needs.append(_Need("concurrency", share.requests, others + 1, others + answers, more))
        if share.places and (more := places - context.places) > 0:
            most = self._queue.places[context.tenancy] + more
            needs.append(_Need("queue", share.places, most, most, more))
        return needs

    def _counts(self, share: _Share) -> list[tuple[Lease | None, int]]:
        quota = share.quota
        return [
            (share.requests, quota.open_answers),
            (share.places, self._queue.places[quota.tenancy]),
        ]

    def _is_active(self, share: _Share, since_s: float) -> bool:
        is_counted = any(lease and lease.counted for lease, _ in self._counts(share))
        has_spent = share.quota.spent_tokens != share.reported_tokens
        return is_counted or has_spent or share.quota.open_answers > 0 or share.asked_s > since_s

    def _report(self, share: _Share, now_s: float) -> Report:
        quota, routers = share.quota, self.routers
        requests = places = Ask()
        if share.requests:
            requests = share.requests.ask(quota.open_answers, quota.max_requests, routers)
        if share.places:
            queued = Counter({self._shares[name].quota.tenancy: n for name, n in self._known()})
            limit = self._queue.room_for(quota.tenancy, queued)
            tenants = len({quota.tenancy, *queued})
            places = share.places.ask(self._queue.places[quota.tenancy], limit, routers, tenants)
        spent = quota.spent_tokens - share.reported_tokens
        fade = math.exp((share.reported_s - now_s) / _RATE_WINDOW_S)
        share.tokens_per_s = fade * share.tokens_per_s + spent / _RATE_WINDOW_S
        share.reported_tokens, share.reported_s, share.is_due = quota.spent_tokens, now_s, False
        share.free_tokens -= spent
        return Report(quota.tenancy.name, requests, places, spent, quota.tokens_per_s or 0)

    def _known(self) -> list[tuple[str, int]]:
        """During a rollout, another router may have tenants that this one lacks."""
        return [(name, count) for name, count in self._queued.items() if name in self._shares]
