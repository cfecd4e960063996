"""Tells a lasting overload from a burst, and under an overload keeps the queue short.

CoDel acts on any queue that stands. Here a batch that waits for minutes is fair use, and so is a
closed loop, whose queue never drains. What marks an overload is that the queue keeps growing.
"""

import math
from dataclasses import dataclass

from splitserve.core.overtaking import FLOOD_MEMORY_MS, FLOOD_WAIT_MS
from splitserve.core.tenancy import Tenancy
from splitserve.router.placement.facts import RequestFeatures, RouteCandidate
from splitserve.router.placement.lateness import Lateness
from splitserve.router.placement.policy import Policy

# An overload is so many rises in a tenant's open answers, each of 5% and a second after the last.
RISES, _RISE, _RISE_GAP_MS = 10, 1.05, 1000
# One process's part of a closed loop swings by about its square root. A rise is this much of that.
_SWING = 0.5
_CALM_MS = 10_000  # with no long wait, after which the queue no longer stands
# To refuse after placement costs a router as much as to accept. Each acceptance pays for one such
# refusal, and time for a few more. The rest are made before the prompt is tokenised.
_TRIALS_PER_MS, _MOST_TRIALS = 0.02, 50
_LEAST_RETRY_MS = 1000


@dataclass(slots=True)
class _StandingQueue:
    """One tenant's, from when one of its requests first met a long wait."""

    peak_answers: int
    risen_ms: float
    rises: int = 0
    wait_ms: float = 0  # the latest long one
    until_ms: float = math.inf
    trials: float = _MOST_TRIALS
    earned_ms: float = 0

    def is_outgrown(self, answers: int) -> bool:
        peak = self.peak_answers
        return answers > max(_RISE * peak, peak + _SWING * math.sqrt(peak))

    def rise(self, answers: int, now_ms: float) -> None:
        """Chance sets a new peak ever more rarely. An overload does so within every wait."""
        if self.rises < RISES and now_ms - self.risen_ms > max(self.wait_ms, _CALM_MS):
            self.rises = 0
        if now_ms - self.risen_ms >= _RISE_GAP_MS:
            self.rises += 1
            self.peak_answers, self.risen_ms = answers, now_ms

    def earn(self, trials: float, now_ms: float) -> None:
        trials += (now_ms - self.earned_ms) * _TRIALS_PER_MS
        self.trials, self.earned_ms = min(self.trials + trials, _MOST_TRIALS), now_ms


class OverloadControl:
    """It rests where there is a TTFT SLO, which bounds the wait itself, and for the baselines."""

    def __init__(self, policy: Policy) -> None:
        is_on = policy.name == "predictive" and policy.ttft_slo_ms == math.inf
        self._limit_ms = policy.overload_wait_ms if is_on else math.inf
        self._queues: dict[Tenancy, _StandingQueue] = {}
        self._flood_until_ms: dict[Tenancy, float] = {}

    def judge(
        self, route: RouteCandidate, features: RequestFeatures, now_ms: float
    ) -> Lateness | None:
        """For a new request and its best route."""
        tenancy, answers = features.tenancy, features.open_answers
        queue, wait_ms = self._standing(tenancy, now_ms), route.ttft_ms - route.work_ms
        if features.passes_flood:  # whose queueing the worker's overhead has taken in
            wait_ms -= route.decode.account.overhead_ms[bool(route.prefill)]
        if wait_ms > FLOOD_WAIT_MS:
            self._flood_until_ms[tenancy] = now_ms + max(wait_ms, FLOOD_MEMORY_MS)
        if wait_ms <= self._limit_ms:
            if queue and answers <= features.answers:  # its clients have left
                del self._queues[tenancy]
            elif queue:
                queue.earn(1, now_ms)
            return None
        if not queue:
            queue = self._queues[tenancy] = _StandingQueue(answers, now_ms)
        queue.wait_ms, queue.until_ms = wait_ms, now_ms + max(wait_ms, _CALM_MS)
        if queue.is_outgrown(answers):
            queue.rise(answers, now_ms)
        if queue.rises < RISES:
            return None
        queue.earn(-1, now_ms)
        return self._refusal(queue)

    def judge_unread(self, tenancy: Tenancy, now_ms: float) -> Lateness | None:
        """For a new request that has cost nothing yet."""
        queue = self._standing(tenancy, now_ms)
        if not queue or queue.rises < RISES:
            return None
        queue.earn(0, now_ms)
        return self._refusal(queue) if queue.trials < 1 else None

    def count_overflow(self, tenancy: Tenancy, now_ms: float) -> None:
        """A full queue cannot grow, but would have. Retries look the same as new clients."""
        if queue := self._standing(tenancy, now_ms):
            queue.rise(queue.peak_answers, now_ms)

    def passes_flood(self, tenancy: Tenancy, now_ms: float) -> bool:
        """Whether workers are likely to make another tenant's flood give way to this one."""
        floods = [each for each, until_ms in self._flood_until_ms.items() if now_ms < until_ms]
        return tenancy not in floods and any(each.weight <= tenancy.weight for each in floods)

    def _standing(self, tenancy: Tenancy, now_ms: float) -> _StandingQueue | None:
        queue = self._queues.get(tenancy)
        return queue if queue and now_ms < queue.until_ms else None

    def _refusal(self, queue: _StandingQueue) -> Lateness:
        message = (
            f"the cluster is overloaded: a request would wait {queue.wait_ms:,.0f} ms; "
            f"overload_wait_ms is {self._limit_ms:,.0f}"
        )
        return Lateness("overload", message, max(queue.wait_ms - self._limit_ms, _LEAST_RETRY_MS))
