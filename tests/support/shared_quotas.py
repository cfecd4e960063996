"""Routers that share quotas in virtual time, with a model of the script that Redis runs."""

import collections
import contextlib

import simpy

from splitserve.core.tenancy import Tenancy
from splitserve.router.admission.leases import Grant
from splitserve.router.admission.quotas import Queue, Quota, RefusalError, RequestContext
from splitserve.router.admission.shares import ROUND_S, Answer, Answers, Shares

ONE_WAY_S = 0.0005
NOTHING = Grant(0, 0, 0)


class ModelRedis:
    """A component test holds it to the script."""

    def __init__(self):
        self.routers, self.calls, self.is_away = set(), 0, False
        self._grants = collections.defaultdict(dict)  # by tenant and count, and then by router
        self._debts = {}

    def report(self, router, reports, now_s):
        self.calls += 1
        self.routers.add(router)
        answers = []
        for tenant, requests, places, spent, rate in reports:
            debt, then_s = self._debts.get(tenant, (0, now_s))
            debt = max(max(debt - (now_s - then_s) * rate, 0) + (spent if rate else 0), 0)
            self._debts[tenant] = debt, now_s
            grants = (
                self._lease(self._grants[tenant, name], router, ask)
                for name, ask in (("requests", requests), ("places", places))
            )
            answers.append(Answer(*grants, debt))
        queued = {
            tenant: total
            for (tenant, name), grants in self._grants.items()
            if name == "places" and (total := sum(grant.counted for grant in grants.values()))
        }
        return Answers(len(self.routers), queued, answers)

    def _lease(self, grants, router, ask):
        grants[router] = NOTHING
        counted, held, _ = map(sum, zip(*grants.values(), strict=True))
        room = min(ask.most_used - counted, ask.most_held - held)
        wishes = ask.used + ask.wanted, ask.used + ask.wanted + ask.spare
        grants[router] = Grant(*(max(ask.used, min(wish, room)) for wish in wishes), counted)
        return grants[router]


class VirtualRouter:
    """It drives `Shares` as `QuotaExchange` does."""

    def __init__(self, env, redis, tenants, most_queued=None, phase_s=0):
        self.quotas = {
            name: Quota(Tenancy(name), most or 10**6, rate, is_shared=bool(most))
            for name, (most, rate) in tenants.items()
        }
        self.queue = Queue(most_queued or 10**6, is_shared=bool(most_queued))
        self.queue.on_change = lambda tenancy: self.shares.note_change(tenancy) and self._wake()
        self.shares = Shares(self.quotas.values(), self.queue)
        self.waited = 0
        self._env, self._redis = env, redis
        self._due, self._answered = env.event(), env.event()
        env.process(self._run(phase_s))

    def serve(self, tenant, seconds, tokens=0, answers=1):
        """A process whose value says whether the request was let in."""
        env, context = self._env, RequestContext(self.quotas[tenant], self.queue, None)
        with contextlib.closing(context):
            try:
                context.check(1, env.now)
                self.shares.check(context, env.now)
                for claimed in (1, answers):
                    yield from self._claim(context, claimed)
            except RefusalError:
                return False
            context.quota.spent_tokens += tokens
            yield env.timeout(seconds)
        return True

    def _claim(self, context, answers):
        waits = self.shares.waits(context, answers, answers, lambda: self._env.now)
        for number, pause_s in enumerate(waits):
            self.waited += not number
            answered = self._answered
            if pause_s:
                yield self._env.timeout(pause_s)
            if answered is self._answered:
                self.shares.note_waiter(context.tenancy)
                self._wake()
            yield answered
        context.claim(answers, answers, self._env.now)

    def _wake(self):
        if not self._due.triggered:
            self._due.succeed()

    def _run(self, phase_s):
        env = self._env
        yield env.timeout(phase_s)
        while True:
            next_round = env.timeout(ROUND_S)
            yield from self._exchange(self.shares.report(env.now))
            while (yield self._due | next_round) and not next_round.processed:
                yield from self._exchange(self.shares.report(env.now, None))

    def _exchange(self, reports):
        env = self._env
        answered, self._answered, self._due = self._answered, env.event(), env.event()
        yield env.timeout(ONE_WAY_S)
        if self._redis.is_away:
            self.shares.lose_redis()
        else:
            answers = self._redis.report(self, reports, env.now)
            yield env.timeout(ONE_WAY_S)
            self.shares.hear(reports, answers, env.now)
        answered.succeed()
        yield env.timeout(1e-9)


def virtual_routers(count, tenants, most_queued=None):
    """`tenants` gives each one's `max_requests` and `tokens_per_s`."""
    env, redis = simpy.Environment(), ModelRedis()
    routers = [
        VirtualRouter(env, redis, tenants, most_queued, i * ROUND_S / count) for i in range(count)
    ]
    env.run(1)
    return env, redis, routers
