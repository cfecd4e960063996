"""Each tenant's quotas and its share of the queue, and what an open request holds of them."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from splitserve.core.errors import OverloadedError
from splitserve.core.tenancy import Tenancy, fair_share

BURST_S = 5  # of its token rate, which a quiet tenant saves up


class RefusalError(OverloadedError):
    def __init__(self, cause: str, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message, min(max(retry_after_s, 0.1), 600))
        self.cause = cause  # for the metric


@dataclass(slots=True, eq=False)
class Quota:
    """Tokens are counted as they are used, and a tenant in debt waits until it is paid off."""

    tenancy: Tenancy
    max_requests: int
    tokens_per_s: float | None = None
    cache_salt: str = ""  # the tenant's own, or its group's
    is_shared: bool = False  # `max_requests` is for all routers together, as the rate always is
    open_answers: int = 0
    spent_tokens: float = 0  # at this router, ever
    _paid_tokens: float = 0  # of those, less what other routers have spent and is still owed
    _paid_s: float = -math.inf
    _requests_part: float = 1  # of each limit, to which this router keeps by itself
    _rate_part: float = 1

    @property
    def max_requests_here(self) -> int:
        return _part_of(self.max_requests, self._requests_part)

    def debt_s(self, now_s: float) -> float:
        if not self.tokens_per_s:
            return 0
        rate = self._rate_part * self.tokens_per_s
        paid_tokens = self._paid_tokens + (now_s - self._paid_s) * rate
        self.set_paid(min(paid_tokens, self.spent_tokens), now_s)
        return (self.spent_tokens - self._paid_tokens) / rate - BURST_S

    def set_paid(self, tokens: float, now_s: float) -> None:
        self._paid_tokens, self._paid_s = tokens, now_s

    def keep_to(self, requests_part: float, rate_part: float) -> None:
        """The debt takes as long to pay off as before."""
        debt_tokens = (self.spent_tokens - self._paid_tokens) * rate_part / self._rate_part
        self._paid_tokens = self.spent_tokens - debt_tokens
        self._requests_part, self._rate_part = requests_part, rate_part


class Queue:
    """Counts this router's answers that await their first token. They wait on the workers."""

    def __init__(self, limit: int, is_shared: bool = False) -> None:
        self.places = Counter[Tenancy]()
        self.limit = limit
        self.is_shared = is_shared  # the limit is for all routers together
        self.part = 1.0  # of the limit, to which this router keeps by itself
        self.open_requests = self.waiting_requests = 0  # each counts once, whatever its size
        self.on_change: Callable[[Tenancy], None] = lambda tenancy: None  # of what a request holds

    @property
    def limit_here(self) -> int:
        return _part_of(self.limit, self.part)

    def has_room(self, tenancy: Tenancy, more: int) -> bool:
        if more <= 0 or self.places.total() + more <= self.limit_here:
            return True
        return self.places[tenancy] + more <= self.room_for(tenancy, self.places)

    def room_for(self, tenancy: Tenancy, places: Counter[Tenancy]) -> int:
        """The most that it may hold. Within its share it gets in up to twice the limit."""
        limit, others = self.limit_here, places.total() - places[tenancy]
        share = max(int(fair_share(tenancy, +places, limit)), 1)
        return max(limit - others, min(share, 2 * limit - others), 0)


def _part_of(limit: int, part: float) -> int:
    return max(round(limit * part), 1)


class RequestContext:
    """What a request holds and what has happened to it, from its admission until its end."""

    def __init__(self, quota: Quota, queue: Queue, deadline_s: float | None) -> None:
        self.quota = quota
        self.tenancy = quota.tenancy
        self.deadline_s = deadline_s
        self.request_id = self.traceparent = ""
        self.facts: dict[str, object] | None = None  # for its log line and span, if it has either
        self.is_placed = False
        self.losses = 0  # of workers, by any of its answers
        self.quarantine_worker = ""  # the boot id of the worker on which its lost answers resume
        self.until_tokenized = ExitStack()  # what it holds only so long
        self._queue = queue
        self.answers = self.places = 0  # that it has claimed

    def claim(self, answers: int, places: int, now_s: float) -> None:
        """Replaces its earlier claim, unless others have reached a limit. One may pass it."""
        places = min(places, self._queue.limit_here)
        self.check(places, now_s)
        self._hold(answers, places)

    def check(self, places: int, now_s: float) -> None:
        """Against what this router knows by itself."""
        quota, name = self.quota, self.tenancy.name
        if (debt_s := quota.debt_s(now_s)) > 0:
            message = f"tenant {name} is over its rate of {quota.tokens_per_s:,g} tokens a second"
            raise RefusalError("rate", message, debt_s)
        if quota.open_answers - self.answers >= quota.max_requests_here:
            raise self.refusal("concurrency")
        if not self._queue.has_room(self.tenancy, places - self.places):
            raise self.refusal("queue")

    def refusal(self, cause: str) -> RefusalError:
        if cause == "queue":
            return RefusalError(cause, "the queue is full")
        most = f"{self.quota.max_requests:,} open requests"
        return RefusalError(cause, f"tenant {self.tenancy.name} is at its limit of {most}")

    def leave_queue(self) -> None:
        self._hold(self.answers, 0)

    def close(self) -> None:
        self.until_tokenized.close()
        self._hold(0, 0)

    def _hold(self, answers: int, places: int) -> None:
        if (answers, places) == (self.answers, self.places):
            return
        self.quota.open_answers += answers - self.answers
        self._queue.places[self.tenancy] += places - self.places
        self._queue.open_requests += bool(answers) - bool(self.answers)
        self._queue.waiting_requests += bool(places) - bool(self.places)
        self.answers, self.places = answers, places
        self._queue.on_change(self.tenancy)
