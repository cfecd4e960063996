"""The gauges that a gateway's endpoint picker reads from each router."""

import asyncio
import re

import pytest

from splitserve.core.errors import UnavailableError
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until

NAMES = "num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"


async def gauges(front):
    text = (await front.http.get("/metrics")).text
    assert all(f"# TYPE vllm:{name} gauge\n" in text for name in NAMES)
    return tuple(float(re.search(f"^vllm:{name} (.*)$", text, re.MULTILINE)[1]) for name in NAMES)


async def reads(front, *expected):
    async def is_so():
        return await gauges(front) == expected

    await until(is_so)


def ask(front, seed, **sampling):
    reply = front.client.generate(random_prompt(40, seed), max_tokens=6, **GREEDY, **sampling)
    return asyncio.create_task(reply)


async def test_each_request_counts_once_and_on_its_own_router(tiny):
    async with cluster_of(tiny) as cluster:
        first, second = cluster.front, await cluster.add_router()
        assert await gauges(first) == await gauges(second) == (0, 0, 0)
        decode = cluster.workers["decode-0"]
        brakes = [Brake(decode, after_steps=2)]
        replies = [ask(first, 0)]
        await until(lambda: first.router.metrics.totals.streamed_tokens)
        usage = 3 / decode.engine.ledger.total  # 40 tokens and a few more, in blocks of 16
        await reads(first, 0, 1, usage)
        await reads(second, 0, 0, usage)

        brakes.append(Brake(cluster.workers["prefill-0"], after_steps=0))
        replies += [ask(second, 1), ask(second, 2, n=2)]
        await until(lambda: second.router.dispatcher.placer.placements >= 2)
        assert [(await gauges(front))[:2] for front in (first, second)] == [(0, 1), (2, 0)]
        replies.pop().cancel()
        await until(lambda: second.router._gate.queue.open_requests == 1)
        assert (await gauges(second))[:2] == (1, 0)
        for brake in brakes:
            brake.release()
        await asyncio.gather(*replies)
        for front in (first, second):
            await reads(front, 0, 0, 0)


async def test_with_no_worker_that_generates_there_is_no_room_and_nothing_waits(tiny):
    async with cluster_of(tiny) as cluster:
        for name in ("decode-0", "prefill-0"):
            await cluster.stop_worker(name)
            await reads(cluster.front, 0, 0, 1)
        with pytest.raises(UnavailableError):
            await ask(cluster.front, 0)
        await reads(cluster.front, 0, 0, 1)
