"""What the quotas of a large cluster cost a real Redis, and how many requests wait for it."""

import asyncio
import contextlib
import random
import time

from redis.asyncio import Redis

from benchmarks.cpu.servers import redis
from benchmarks.table import figure
from splitserve.core.tenancy import Tenancy
from splitserve.router.admission.quota_exchange import QuotaExchange
from splitserve.router.admission.quotas import Queue, Quota, RequestContext
from splitserve.router.admission.shares import Shares

_ROUTERS, _TENANTS, _RATE_PER_S = 24, 10, 1500
_TOKENS, _TTFT_S, _LIFE_S = 8300, 0.3, 2.0
_WARM_S, _COUNTED_S = 3, 5


class _Admission:
    """That of one router. Each tenant's limits are about ten times what it uses."""

    def __init__(self, url: str) -> None:
        rate = 10 * _TOKENS * _RATE_PER_S / _TENANTS
        self._quotas = [Quota(Tenancy(str(i)), 4096, rate, is_shared=True) for i in range(_TENANTS)]
        self._queue = Queue(8192, is_shared=True)
        self.exchange = QuotaExchange(Shares(self._quotas, self._queue), url, "quotas")
        self._queue.on_change = self.exchange.note_change

    async def serve(self, waited: list[bool]) -> None:
        quota, loop = random.choice(self._quotas), asyncio.get_running_loop()
        with contextlib.closing(RequestContext(quota, self._queue, None)) as context:
            has_yielded = asyncio.Event()
            loop.call_soon(has_yielded.set)
            await self.exchange.wait_for_room(context, 1, 1)
            waited.append(has_yielded.is_set())
            context.claim(1, 1, time.monotonic())
            quota.spent_tokens += _TOKENS
            await asyncio.sleep(_TTFT_S)
            context.leave_queue()
            await asyncio.sleep(_LIFE_S - _TTFT_S)


async def quota_rows() -> list[list[str]]:
    with redis() as url:
        async with Redis.from_url(url) as client, contextlib.AsyncExitStack() as stack:
            routers = [_Admission(url) for _ in range(_ROUTERS)]
            for router in routers:
                stack.push_async_callback(router.exchange.close)
            async with asyncio.TaskGroup() as group:
                await _offer(group, routers, _WARM_S)
                before_s = await _cpu_s(client)
                waited = await _offer(group, routers, _COUNTED_S)
                used_s = await _cpu_s(client) - before_s
    load = f"{_ROUTERS} routers, {_TENANTS} tenants, {_RATE_PER_S:,} requests/s"
    return [
        figure(f"Redis, of a core: {load}", 100 * used_s / _COUNTED_S, "%", 1),
        figure("requests that wait for Redis", 100 * sum(waited) / len(waited), "%"),
    ]


async def _offer(group: asyncio.TaskGroup, routers: list[_Admission], seconds: float) -> list[bool]:
    waited: list[bool] = []
    began_s = time.monotonic()
    for number in range(round(_RATE_PER_S * seconds)):
        await asyncio.sleep(began_s + number / _RATE_PER_S - time.monotonic())
        group.create_task(random.choice(routers).serve(waited))
    return waited


async def _cpu_s(client: Redis) -> float:
    used = await client.info("cpu")
    return float(used["used_cpu_sys"] + used["used_cpu_user"])
