"""Each tenant's quotas and its share of the queue, and what an open request holds of them."""

import math
from collections import Counter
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
    open_answers: int = 0
    spent_tokens: float = 0  # and not yet paid off
    _paid_s: float = -math.inf

    def debt_s(self, now_s: float) -> float:
        if not self.tokens_per_s:
            return 0
        paid = (now_s - self._paid_s) * self.tokens_per_s
        self.spent_tokens, self._paid_s = max(self.spent_tokens - paid, 0), now_s
        return self.spent_tokens / self.tokens_per_s - BURST_S


class Queue:
    """Counts the answers that await their first token. They wait on the workers."""

    def __init__(self, limit: int) -> None:
        self.places = Counter[Tenancy]()
        self.limit = limit
        self.open_requests = self.waiting_requests = 0  # each counts once, whatever its size

    def has_room(self, tenancy: Tenancy, more: int) -> bool:
        """A tenant within its share gets in beyond the limit, up to twice that."""
        total, held = self.places.total() + more, self.places[tenancy] + more
        if more <= 0 or total <= self.limit:
            return True
        share = max(fair_share(tenancy, +self.places, self.limit), 1)
        return total <= 2 * self.limit and held <= share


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
        self._answers = self._places = 0

    def claim(self, answers: int, places: int, now_s: float) -> None:
        """Replaces its earlier claim, unless others have reached a limit. One may pass it."""
        places = min(places, self._queue.limit)
        self.check(places, now_s)
        self._hold(answers, places)

    def check(self, places: int, now_s: float) -> None:
        quota, name = self.quota, self.tenancy.name
        if (debt_s := quota.debt_s(now_s)) > 0:
            message = f"tenant {name} is over its rate of {quota.tokens_per_s:,g} tokens a second"
            raise RefusalError("rate", message, debt_s)
        if quota.open_answers - self._answers >= quota.max_requests:
            message = f"tenant {name} is at its limit of {quota.max_requests:,} open requests"
            raise RefusalError("concurrency", message)
        if not self._queue.has_room(self.tenancy, places - self._places):
            raise RefusalError("queue", "the queue is full")

    def leave_queue(self) -> None:
        self._hold(self._answers, 0)

    def close(self) -> None:
        self.until_tokenized.close()
        self._hold(0, 0)

    def _hold(self, answers: int, places: int) -> None:
        self.quota.open_answers += answers - self._answers
        self._queue.places[self.tenancy] += places - self._places
        self._queue.open_requests += bool(answers) - bool(self._answers)
        self._queue.waiting_requests += bool(places) - bool(self._places)
        self._answers, self._places = answers, places
