"""Quotas across real routers, through a real Redis."""

import asyncio
import contextlib
import json
import random

import pytest

from splitserve.client import AsyncClient, OverloadedError
from splitserve.config import Config
from splitserve.kv_transfer.redis_client.client import RedisClient
from splitserve.router.admission import quota_exchange
from splitserve.router.admission.leases import Ask
from splitserve.router.admission.quota_exchange import key_of, read_answers
from splitserve.router.admission.quota_script import REPORT
from splitserve.router.admission.shares import Report
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.shared_quotas import ModelRedis
from support.waiting import until


@contextlib.asynccontextmanager
async def routers(model, url, count, quota, **settings):
    """Gives the cluster, and each router's front and a client of tenant x there."""
    tenants = {"x": {"api_keys": ["x"], **quota}}
    settings |= {"tenants": tenants, "redis_url": url}
    async with cluster_of(model, ["colocated-0"], **settings) as cluster:
        fronts = [cluster.front, *[await cluster.add_router() for _ in range(count - 1)]]
        await until(lambda: all(shares_of(front).routers == count for front in fronts))
        clients = [AsyncClient(front.address, api_key="x") for front in fronts]
        yield cluster, fronts, [await cluster.stack.enter_async_context(c) for c in clients]


def shares_of(front):
    return front.router._gate._exchange.shares


async def held_open(cluster, fronts, clients, each):
    """Sends requests that a stopped worker keeps open. Gives how many got in, once they end."""
    brake = Brake(cluster.workers["colocated-0"], after_steps=0)

    def placed():
        return sum(front.router.dispatcher.placer.placements for front in fronts)

    before = placed()
    asked = [asyncio.create_task(c.generate("Go", max_tokens=2)) for c in clients * each]
    await until(lambda: placed() - before + sum(task.done() for task in asked) == len(asked))
    brake.release()
    replies = await asyncio.gather(*asked, return_exceptions=True)
    errors = [reply for reply in replies if isinstance(reply, Exception)]
    assert all(isinstance(error, OverloadedError) and error.retry_after_s for error in errors)
    return len(replies) - len(errors)


async def until_served(client):
    async with asyncio.timeout(60):
        while True:
            try:
                return await client.generate("Go", max_tokens=1)
            except OverloadedError as refusal:
                await asyncio.sleep(refusal.retry_after_s / 4)


@pytest.mark.parametrize(
    ("quota", "settings"), [({"max_requests": 4}, {}), ({}, {"max_queued_requests": 4})]
)
async def test_a_limit_holds_for_all_routers_together_and_one_may_use_it_all(
    tiny, redis_url, quota, settings
):
    async with routers(tiny, redis_url, 3, quota, **settings) as (cluster, fronts, clients):
        assert await held_open(cluster, fronts, clients, 4) == 4
        await until_served(clients[2])
        assert await held_open(cluster, fronts, clients[2:], 6) == 4


async def test_tokens_spent_at_a_router_that_has_left_are_owed_at_the_others(tiny, redis_server):
    async with routers(tiny, redis_server.url, 2, {"tokens_per_s": 1}) as (_, fronts, clients):
        await clients[0].generate(random_prompt(100, 0), max_tokens=100, **GREEDY)
        await fronts[0].stop()
        with pytest.raises(OverloadedError, match="rate of 1 tokens") as refusal:
            await clients[1].generate("Go")
        assert 100 < refusal.value.retry_after_s <= 195


async def test_a_silent_routers_requests_stop_counting(tiny, redis_server):
    async with routers(tiny, redis_server.url, 2, {"max_requests": 1}) as (_, fronts, clients):
        with fronts[0].router.admit("Bearer x") as context:
            await fronts[0].router.read(context, b"", lambda *_: None)
            with pytest.raises(OverloadedError, match="1 open requests"):
                await clients[1].generate("Go")
            fronts[0].router._gate._exchange._task.cancel()
            await until_served(clients[1])
            assert shares_of(fronts[1]).routers == 1


async def test_without_redis_each_router_keeps_to_its_share_until_it_is_back(tiny, redis_server):
    async with routers(tiny, redis_server.url, 2, {"max_requests": 4}) as (
        cluster,
        fronts,
        clients,
    ):
        redis_server.stop()
        await until(lambda: shares_of(fronts[0]).is_alone)
        assert await held_open(cluster, fronts, clients[:1], 5) == 2
        redis_server.start()
        await until(lambda: not shares_of(fronts[0]).is_alone)
        assert await held_open(cluster, fronts, clients[:1], 5) == 4


async def test_after_an_unexpected_error_it_keeps_to_its_share_and_then_reports_again(
    tiny, redis_server, monkeypatch
):
    async with routers(tiny, redis_server.url, 1, {"max_requests": 1}) as (_, (front,), (client,)):
        with monkeypatch.context() as broken:
            broken.setattr(quota_exchange, "read_answers", lambda reply: 1 / 0)
            await until_served(client)
            await until(lambda: shares_of(front).is_alone)
        await until(lambda: not shares_of(front).is_alone)
        await until_served(client)


async def test_with_no_limit_set_quotas_ask_nothing_of_redis(tiny, redis_server):
    async with cluster_of(tiny, ["colocated-0"], redis_url=redis_server.url) as cluster:
        await cluster.same(random_prompt(8, 0))
        async with contextlib.aclosing(Counts(redis_server.url)) as counts:
            assert not await counts.redis.ask("EXISTS", key_of(cluster.config))


def test_clusters_that_differ_in_secret_or_model_have_their_own_counts():
    secrets = [{}, {"cluster_secret": "a" * 32}, {"cluster_secret": "b" * 32}]
    keys = {key_of(Config(served_model_name=name, **more)) for name in "ab" for more in secrets}
    assert len(keys) == 6 and key_of(Config(served_model_name="a", max_num_seqs=4)) in keys


class Counts:
    def __init__(self, url):
        self.redis = RedisClient(url, None)

    async def report(self, router, serial, reports, alive_ms=60_000):
        reply = await self.redis.run(REPORT, ["k"], router, serial, alive_ms, json.dumps(reports))
        return reply and read_answers(reply)

    async def aclose(self):
        await self.redis.close()


async def test_the_script_grants_what_the_simulation_does(redis_server):
    rng, model = random.Random(0), ModelRedis()

    def ask():
        return Ask(*(rng.choice([0, rng.randrange(12)]) for _ in range(3)), 20, 22)

    async with contextlib.aclosing(Counts(redis_server.url)) as counts:
        for serial in range(1, 300):
            router, tenants = rng.choice("abcd"), rng.sample("xyz", rng.randrange(3))
            reports = [Report(tenant, ask(), ask(), 0, 0) for tenant in tenants]
            assert await counts.report(router, serial, reports) == model.report(router, reports, 0)


async def test_a_report_that_runs_twice_or_late_is_counted_once(redis_server):
    first, second = (Report("x", Ask(used), Ask(used), 1000, 1e-6) for used in (5, 3))
    async with contextlib.aclosing(Counts(redis_server.url)) as counts:
        for serial, report in ((1, first), (2, second), (2, second), (1, first)):
            await counts.report("a", serial, [report])
        look = [Report("x", Ask(), Ask(), 0, 1e-6)]
        (before,) = (await counts.report("b", 1, look)).tenants
        await counts.report("a", 3, [], alive_ms=0)
        _, queued, (after,) = await counts.report("b", 2, look)
    assert (before.requests.elsewhere, after.requests.elsewhere, queued) == (3, 0, {})
    assert before.debt_tokens == pytest.approx(2000) == after.debt_tokens
