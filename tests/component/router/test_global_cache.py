"""One cache across workers and routers, on a real Redis."""

import asyncio
import random
import re
import threading

import pytest

from splitserve.core.block_hash import extend_hashes
from splitserve.core.errors import InvalidRequestError
from splitserve.router.routing.assignment import clock_ms
from support.clusters import GREEDY, Brake, cluster_of, hit_tokens, random_prompt
from support.waiting import until

DECODERS = [f"decode-{i}" for i in range(4)]
TWO_AND_TWO = ["prefill-0", "prefill-1", "decode-0", "decode-1"]


@pytest.fixture
def shared(tiny, redis_server):
    def make(workers, **settings):
        usual = {"redis_url": redis_server.url, "handoff": "auto", "kv_blocks": 256}
        return cluster_of(tiny, workers, **usual | settings)

    return make


async def plant(cluster, name, prompt):
    """Computed on that worker, behind the back of the cluster's router."""
    front = await cluster.add_router(name)
    await front.client.generate(prompt, max_tokens=1)
    await front.stop()


async def listed(cluster, name, prompt):
    dispatcher = cluster.front.router.dispatcher
    connection = cluster.front.router.registry.connections[cluster.addresses[name]]
    chain = extend_hashes([], connection.root, prompt, 16)

    async def is_listed():
        found = await dispatcher._directory.holdings(chain, [connection.info.boot_id])
        return found and found[connection.info.boot_id].blocks == len(chain)

    await until(is_listed)


async def burst(cluster, prompts, fronts=None, **sampling):
    """No worker takes a step until all are placed."""
    fronts = fronts or [cluster.front]
    brakes = [Brake(host, after_steps=0) for host in cluster.workers.values()]

    def placed():
        return sum(front.router.dispatcher.placer.placements for front in fronts)

    before = placed()
    replies = asyncio.gather(
        *(fronts[i % len(fronts)].client.generate(p, **sampling) for i, p in enumerate(prompts))
    )
    await until(lambda: placed() == before + len(prompts))
    for brake in brakes:
        brake.release()
    return await replies


async def test_a_router_finds_a_prefix_that_it_never_placed(shared, redis_url):
    async with shared(DECODERS, redis_url=redis_url) as cluster:
        for name in reversed(DECODERS):
            await plant(cluster, name, prompt := random_prompt(70, name))
            await listed(cluster, name, prompt)
            reply = await cluster.same(prompt)
            assert (reply.route.decode_worker, reply.usage.cached_tokens) == (name, 64)


async def test_a_hint_that_is_wrong_costs_only_the_hit(shared):
    async with shared(["prefill-0", "decode-0"]) as cluster:
        await plant(cluster, "prefill-0", prompt := random_prompt(200, 0))
        await listed(cluster, "prefill-0", prompt)
        engine = cluster.workers["prefill-0"].engine
        engine._on_cache_change, pool = lambda _: None, engine._scheduler.cache.pool
        engine._call(lambda: pool.release(pool.allocate(pool.total - 5)))
        await engine.wait_for_orders()
        prompt = prompt[:193]
        reply = await cluster.same(prompt, 20)
        assert (reply.usage.cached_tokens, reply.route.transferred_tokens) == (80, 80)
        await cluster.clean()


@pytest.mark.parametrize("handoff", ["auto", "always"])
async def test_simultaneous_requests_on_two_and_two_compute_their_prefix_once(shared, handoff):
    async with shared(TWO_AND_TWO, handoff=handoff) as cluster:
        prompts = [random_prompt(320, 0) + random_prompt(20, i) for i in range(1, 9)]
        replies = await burst(cluster, prompts, max_tokens=10, **GREEDY)
        assert sorted(reply.usage.cached_tokens for reply in replies) == [0] + [320] * 7
        for prompt, reply in zip(prompts, replies, strict=True):
            assert (await cluster.same(prompt, 10)).token_ids == reply.token_ids
        await cluster.clean()


async def test_workers_whose_slots_all_await_each_others_prefixes_need_no_timeout(shared):
    async with shared(DECODERS[:2], max_num_seqs=4, kv_blocks=512) as cluster:
        firsts, rng = [random_prompt(320, i) for i in range(4)], random.Random(1)
        later = [rng.choice(firsts) + random_prompt(40, 100 + i) for i in range(92)]
        replies = await burst(cluster, firsts + later, max_tokens=30, **GREEDY)
        await cluster.clean()
    assert any(reply.route.transferred_tokens for reply in replies)
    assert not any("failed" in reply.route.reason for reply in replies)


async def test_every_answers_load_is_reserved_from_the_start_and_only_until_the_end(shared):
    async with shared(DECODERS[:1]) as cluster:
        (connection,), (host,) = (
            cluster.front.router.registry.connections.values(),
            cluster.workers.values(),
        )
        brake = Brake(host, after_steps=0)
        asking = asyncio.create_task(cluster.front.client.generate([1] * 300, n=5, max_tokens=9))
        await until(lambda: connection.worker.account.own(clock_ms()).streams == 5)
        assert connection.worker.account.own(clock_ms()).late_streams == 5
        brake.release()
        await asking
        await until(lambda: connection.worker.account.own(clock_ms())[:4] == (0, 0, 0, 0))
        assert connection.worker.account.own(clock_ms()).late_streams == 0


async def test_routers_see_each_others_load_and_forget_it_when_one_leaves(shared):
    async with shared(DECODERS) as cluster:
        fronts = [cluster.front, *[await cluster.add_router() for _ in range(3)]]
        brakes = [Brake(host, after_steps=0) for host in cluster.workers.values()]

        def streams_seen(front):
            accounts = [
                connection.worker.account
                for connection in front.router.registry.connections.values()
            ]
            return [account.load(clock_ms()).streams for account in accounts]

        calls = []
        for count, front in enumerate(fronts * 2, 1):
            calls.append(asyncio.create_task(cluster.same(random_prompt(30, count), 20, front)))
            await until(lambda n=count: all(sum(streams_seen(each)) == n for each in fronts))
        assert streams_seen(cluster.front) == [2] * 4
        for call in calls[3::4]:
            call.cancel()
        await fronts[3].stop()
        await until(lambda: sum(streams_seen(cluster.front)) == 6)
        for brake in brakes:
            brake.release()
        await asyncio.gather(*(call for i, call in enumerate(calls) if i % 4 != 3))
        await until(lambda: sum(streams_seen(cluster.front)) == 0)


@pytest.mark.parametrize("with_redis", [True, False])
async def test_each_turn_reuses_all_that_came_before_it(shared, with_redis):
    async with shared(TWO_AND_TWO, **{} if with_redis else {"redis_url": None}) as cluster:

        async def converse(user):
            past, replies = [], []
            for turn, tokens in enumerate([110, 10, 200, 10]):
                prompt = past + random_prompt(tokens, f"{user}/{turn}")
                replies.append(reply := await cluster.same(prompt, 40))
                assert reply.usage.cached_tokens == max(len(past) - 1, 0) // 16 * 16, reply.route
                past = prompt + reply.token_ids
            return replies

        replies = [r for each in await asyncio.gather(*map(converse, range(2))) for r in each]
        assert any("prefill" in (r.route.prefill_worker or "") for r in replies[2::4])
        await cluster.clean()


async def test_a_holder_that_has_just_died_costs_only_the_hit(shared):
    async with shared(["prefill-0", "decode-0"]) as cluster:
        await plant(cluster, "prefill-0", prompt := random_prompt(193, 0))
        await listed(cluster, "prefill-0", prompt)
        transport = cluster.workers["decode-0"].transfers.transport
        read = transport.read

        async def read_as_it_dies(*arguments):
            await read(*arguments)
            await cluster.stop_worker("prefill-0")

        transport.read = read_as_it_dies
        reply = await cluster.same(prompt, 20)
        assert reply.usage.cached_tokens == 0
        assert re.search("from prefill-0 failed|after prefill-0 was lost", reply.route.reason)
        await cluster.clean()


async def test_a_pinned_prefix_needs_no_step_and_is_void_if_its_blocks_were_evicted(shared):
    async with shared(["prefill-0", "decode-0"]) as cluster:
        prompts, holder = [random_prompt(193, i) for i in range(2)], cluster.workers["prefill-0"]
        for prompt in prompts:
            await plant(cluster, "prefill-0", prompt)
            await listed(cluster, "prefill-0", prompt)
        pool, transport = (
            holder.engine._scheduler.cache.pool,
            cluster.workers["decode-0"].transfers.transport,
        )
        read, began, go = transport.read, threading.Event(), threading.Event()
        holder.engine._call(lambda: (began.set(), go.wait(60)))  # as long as a step may be
        await until(began.is_set)
        assert (await cluster.same(prompts[0], 20)).usage.cached_tokens == 192

        async def read_as_the_step_evicts(*arguments):
            pool.release(pool.allocate(pool.total))
            await read(*arguments)

        transport.read = read_as_the_step_evicts
        assert "the blocks were evicted" in (await cluster.same(prompts[1], 20)).route.reason
        go.set()
        transport.read = read
        await cluster.clean()


async def test_a_dedicated_pool_serves_its_shape_with_its_own_settings(shared):
    pools = {"essays": {"shapes": ["long_output"], "spec_method": "ngram", "max_num_seqs": 2}}
    async with shared(["decode-0", "essays-0"], pools=pools) as cluster:
        for tokens, name in [(4, "decode-0"), (256, "essays-0")] * 2:
            assert (await cluster.same(random_prompt(20, 0), tokens)).route.decode_worker == name
        assert [bool(host.engine.speculator) for host in cluster.workers.values()] == [False, True]
        assert cluster.workers["essays-0"].info.max_num_seqs == 2


async def test_answers_that_prove_tiny_come_to_be_served_by_the_prefill_worker(shared):
    async with shared(["prefill-0", "decode-0"]) as cluster:
        ask = {"logit_bias": {7: 100}, "stop_token_ids": [7], "prompt_version": "label"}
        client = cluster.front.client
        routes = [(await client.generate(random_prompt(129, i), **ask)).route for i in range(32)]
    routes = [(r.prefill_worker, r.decode_worker, r.transferred_tokens) for r in routes]
    assert routes[0] == ("prefill-0", "decode-0", 128)
    assert ("prefill-0", "prefill-0", 0) in routes[-8:]


async def test_hits_are_counted_by_tier_under_a_bounded_number_of_versions(shared):
    async with shared(["prefill-0", "decode-0"]) as cluster:
        await plant(cluster, "prefill-0", prompt := random_prompt(100, 0))
        await listed(cluster, "prefill-0", prompt)
        body = {"prompt": prompt, "max_tokens": 20, "ignore_eos": True}
        for version in ["v1", "v1", *map(str, range(50))]:
            await cluster.front.http.post(
                "/v1/completions", json=body | {"prompt_version": version}
            )
        counts = await hit_tokens(cluster.front, "prompt_version", "tier")
        v1 = {tier: tokens for (version, tier), tokens in counts.items() if version == "v1"}
        assert v1 == {"peer": 96, "device": 96, "miss": 8}
        assert len({version for version, _ in counts}) == 33
        assert counts["other", "device"] == 19 * 96
        with pytest.raises(InvalidRequestError, match="prompt_version"):
            await cluster.front.client.generate(prompt, prompt_version="a\nb")


async def test_old_client_connections_are_closed_but_no_stream_is_cut(tiny, monkeypatch):
    for module in ("server", "api.http.connections"):
        monkeypatch.setattr(f"splitserve.router.{module}.MAX_AGE_S", 0.2)
    async with cluster_of(tiny, ["decode-0"]) as cluster:
        brake, front = Brake(cluster.workers["decode-0"], after_steps=1), cluster.front
        stream = front.client.stream([1], max_tokens=5, **GREEDY)
        tokens = (await anext(stream)).token_ids

        async def is_closed():
            return (await front.http.get("/healthz")).headers.get("connection") == "close"

        assert not await is_closed()
        await until(is_closed)
        await until(lambda: front.client._routers.current.channel.get_state().name == "IDLE")
        brake.release()
        assert len(tokens + [token async for chunk in stream for token in chunk.token_ids]) == 5
        await cluster.same([1, 2])


@pytest.mark.parametrize(("policy", "cached_tokens"), [("cost", 96), ("lru", 0)])
async def test_both_sides_of_a_handoff_keep_a_session_through_other_traffic(
    tiny, policy, cached_tokens
):
    async with cluster_of(tiny, kv_eviction_policy=policy) as cluster:
        prompt = random_prompt(100, "session")
        ask = {"prompt": prompt, "max_tokens": 1, "prompt_cache_key": "session"}
        first = (await cluster.front.http.post("/v1/completions", json=ask)).json()
        assert first["route"]["prefill_worker"]
        for seed in range(8):
            await cluster.same(random_prompt(300, seed), 1)
        for worker in cluster.workers.values():
            hashes = worker.engine.hash_prefix(prompt, "")
            assert worker.engine.count_cached(hashes) * 16 == cached_tokens
        assert (await cluster.same([*prompt, 7])).usage.cached_tokens == cached_tokens
        await cluster.clean()
