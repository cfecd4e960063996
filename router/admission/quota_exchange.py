"""Reports this router's use of the quotas to Redis, and holds a request that needs the answer."""

import asyncio
import contextlib
import itertools
import json
import math
import secrets
import time

from splitserve.config import Config
from splitserve.core.tasks import restart_on_error
from splitserve.core.tenancy import Tenancy
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError
from splitserve.router.admission.leases import Grant
from splitserve.router.admission.quota_script import REPORT
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.admission.shares import ROUND_S, Answer, Answers, Report, Shares

_ALIVE_MS = 3000  # after its last report, a router's requests stop counting
_DEADLINE_S = 0.5  # the longest that Redis holds requests up when it stops answering
_IDLE_ROUNDS = 4  # between the reports of a router that has nothing to tell
_FULL_ROUNDS = 40  # between reports of every tenant, since a failover may bring back old counts
_CONSEQUENCE = "each router keeps to its own share of the quotas"


def key_of(config: Config) -> str:
    return f"splitserve:v1:quotas:{config.cluster_id}"


class QuotaExchange:
    """One report is under way at a time, and all that happens meanwhile goes into the next."""

    def __init__(self, shares: Shares, url: str, key: str) -> None:
        self.shares = shares
        self._redis = RedisClient(url, _CONSEQUENCE, _DEADLINE_S)
        self._key = key
        self._id = secrets.token_hex(6)
        self._serials = itertools.count(1)
        self._is_due = asyncio.Event()
        self._answered = asyncio.Event()  # the next report, not one that is under way
        self._task = asyncio.create_task(self._run())

    async def wait_for_room(self, context: RequestContext, answers: int, places: int) -> None:
        """The caller claims that room before it awaits anything else."""
        waits = self.shares.waits(context, answers, places, time.monotonic)
        with contextlib.closing(waits):
            for pause_s in waits:
                answered = self._answered
                if pause_s:
                    await asyncio.sleep(pause_s)
                if answered is self._answered:
                    self.shares.note_waiter(context.tenancy)
                    self._is_due.set()
                await answered.wait()

    def note_change(self, tenancy: Tenancy) -> None:
        if self.shares.note_change(tenancy):
            self._is_due.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._exchange(self.shares.report(time.monotonic()), alive_ms=0)
        self._go_alone()
        await self._redis.close()

    def _go_alone(self) -> None:
        self.shares.lose_redis()
        self._answered.set()
        self._answered = asyncio.Event()

    @restart_on_error
    async def _run(self) -> None:
        try:
            await self._keep_reporting()
        except Exception:
            self._go_alone()
            raise

    async def _keep_reporting(self) -> None:
        for number in itertools.count():
            began_s = time.monotonic()
            is_full = not number % _FULL_ROUNDS
            reports = (
                self.shares.report(began_s, math.inf) if is_full else self.shares.report(began_s)
            )
            if reports or not number % _IDLE_ROUNDS:
                await self._answer(reports)
            while await self._falls_due(began_s + ROUND_S):
                await self._answer(self.shares.report(time.monotonic(), None))

    async def _falls_due(self, by_s: float) -> bool:
        if (left_s := by_s - time.monotonic()) <= 0:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(left_s):
                return await self._is_due.wait()
        return False

    async def _answer(self, reports: list[Report]) -> None:
        answered, self._answered = self._answered, asyncio.Event()
        self._is_due.clear()
        try:
            await self._exchange(reports, _ALIVE_MS)
        finally:
            answered.set()
        await asyncio.sleep(0)  # those that waited take their room before the next report

    async def _exchange(self, reports: list[Report], alive_ms: int) -> None:
        arguments = self._id, next(self._serials), alive_ms, json.dumps(reports)
        try:
            reply = await self._redis.run(REPORT, [self._key], *arguments)
        except RedisUnavailableError:
            self.shares.lose_redis()
        else:
            self.shares.hear(reports, read_answers(reply), time.monotonic())


def read_answers(reply: bytes) -> Answers:
    """Lua writes an empty list as it does an empty map."""
    routers, queued, tenants = json.loads(reply)
    answers = [Answer(Grant(*requests), Grant(*places), debt) for requests, places, debt in tenants]
    return Answers(routers, dict(queued), answers)
