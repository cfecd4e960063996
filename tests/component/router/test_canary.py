"""A share of the requests on canary workers."""

import asyncio
import random

import pytest

from splitserve.core.errors import UnavailableError
from splitserve.core.traffic import Traffic
from support.canaries import PAIRS, SINGLES, outcomes, steps, with_canaries
from support.checkpoints import assert_greedy, write_checkpoint
from support.clusters import GREEDY, Brake, random_prompt, samples
from support.real_clusters import real_cluster
from support.waiting import until


async def test_the_share_goes_to_canaries_and_no_block_crosses_tracks(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.router.routing.canary.random", random.Random(0))
    async with with_canaries(tiny, PAIRS, canary_share=0.25) as cluster:
        front, shared = await cluster.add_router(canary_share=0), random_prompt(32, "shared")
        for seed in range(4):
            await cluster.same(shared + random_prompt(20, 100 + seed), front=front)
        assert not steps(cluster, "new")

        replies = [await cluster.same(shared + random_prompt(20, 1 + i), 2) for i in range(60)]
        pairs = [(reply.route.prefill_worker, reply.route.decode_worker) for reply in replies]
        assert set(pairs) == {PAIRS[:2], PAIRS[2:]}
        assert replies[pairs.index(PAIRS[2:])].usage.cached_tokens == 0
        assert 8 <= (taken := pairs.count(PAIRS[2:])) <= 22
        assert await outcomes(cluster.front) == {
            ("new", "canary", "length"): taken,
            ("old", "stable", "length"): 60 - taken,
        }
        await cluster.clean()


async def test_a_canarys_request_is_all_there_and_is_goodput_but_not_the_autoscalers(tiny):
    async with with_canaries(tiny, PAIRS) as cluster:
        prompts = [random_prompt(40, seed) for seed in range(3)]
        for more in ({"n": 3}, {"n": 2, "use_beam_search": True}):
            body = {"prompt": prompts, "max_tokens": 5} | more
            (await cluster.front.http.post("/v1/completions", json=body)).raise_for_status()
        assert not steps(cluster, "old")
        assert await samples(cluster.front, "slo_requests_total") == {(): 2}
        assert cluster.front.router.dispatcher.placer.split_traffic == Traffic()


async def test_what_is_too_long_for_the_canary_is_served_within_the_stable_limit(tiny):
    async with with_canaries(tiny, SINGLES, {"max_model_len": 64}) as cluster:
        models = (await cluster.front.http.get("/v1/models")).json()["data"]
        assert models[0]["max_model_len"] == cluster.workers["colocated-old"].info.max_model_len
        body = {"prompt": [random_prompt(10, 0), random_prompt(59, 0)], "max_tokens": 6}
        (await cluster.front.http.post("/v1/completions", json=body)).raise_for_status()
        assert not steps(cluster, "new")
        assert (await cluster.same(random_prompt(58, 0))).route.decode_worker == "colocated-new"


async def test_what_would_miss_its_slo_on_the_canary_is_served_by_a_stable_worker(tiny):
    async with with_canaries(tiny, SINGLES, tpot_slo_ms=1e-6) as cluster:
        brake = Brake(cluster.workers["colocated-new"], after_steps=0)
        first = asyncio.create_task(cluster.same(random_prompt(20, 0), 30))
        await until(lambda: cluster.workers["colocated-new"].engine._listeners)
        assert (await cluster.same(random_prompt(20, 1))).route.decode_worker == "colocated-old"
        brake.release()
        assert (await first).route.decode_worker == "colocated-new"
        assert not await samples(cluster.front, "refusals_total")


async def test_a_canary_that_cannot_generate_gets_nothing(tiny):
    async with with_canaries(tiny, PAIRS[:3]) as cluster:
        await cluster.same(random_prompt(40, 0))
        assert not steps(cluster, "new")


async def lose_mid_stream(cluster, prompt, **sampling):
    """Gives the worker that was lost, and the task that awaits the reply."""
    canaries = {name: host for name, host in cluster.workers.items() if name.endswith("new")}
    brakes = [Brake(host, after_steps=5) for host in canaries.values()]
    asking = cluster.front.client.generate(prompt, max_tokens=30, **GREEDY | sampling)
    asked = asyncio.create_task(asking)
    await until(lambda: steps(cluster, "new") >= 4)
    await until(lambda: samples(cluster.front, "revision_ttft_seconds_count"))
    (lost,) = (name for name, host in canaries.items() if host.engine._listeners)
    connections = len(cluster.front.router.registry.connections)
    stopping = asyncio.create_task(cluster.stop_worker(lost))
    await until(lambda: len(cluster.front.router.registry.connections) < connections)
    for brake in brakes:
        brake.release()
    await stopping
    return lost, asked


async def test_a_lost_canarys_answers_go_on_at_a_stable_worker_and_count_as_rescued(tiny):
    async with with_canaries(tiny, (*SINGLES, "colocated-also-new")) as cluster:
        _, asked = await lose_mid_stream(cluster, prompt := random_prompt(20, 0), n=3)
        reply = await asked
        assert reply.route.decode_worker == "colocated-old"
        for choice in reply.choices:
            assert_greedy(tiny, prompt, choice.token_ids)
        assert await outcomes(cluster.front) == {("new", "canary", "rescued"): 1}
        await cluster.clean()


async def test_killing_both_canaries_under_load_loses_no_stream(tiny, redis_server):
    workers = {name: {"canary": True} if name.endswith("new") else {} for name in PAIRS}
    async with real_cluster(tiny, workers, canary_share=1, redis_url=redis_server.url) as real:
        real["decode-new"].brake(after_steps=8)
        asked = asyncio.gather(*(real.same(random_prompt(40, seed), 30) for seed in range(8)))
        await real["decode-new"].held(jobs=8)
        await asyncio.gather(real["prefill-new"].kill(), real["decode-new"].kill())
        assert {reply.route.decode_worker for reply in await asked} == {"decode-old"}
        await real.clean()


async def test_an_answer_begun_on_a_canarys_own_weights_waits_for_them(tiny, tmp_path):
    own = {"model": str(write_checkpoint(tmp_path, seed=1))}
    async with with_canaries(tiny, SINGLES, own) as cluster:
        lost, asked = await lose_mid_stream(cluster, prompt := random_prompt(20, 0))
        assert (await cluster.same(prompt)).route.decode_worker == "colocated-old"
        assert not asked.done()
        port = int(cluster.addresses[lost].rpartition(":")[2])
        await cluster.add_worker(lost, port, canary=True, **own)
        assert_greedy(own["model"], prompt, (await asked).token_ids)


async def test_with_only_canaries_alive_they_still_get_their_share_and_no_more(tiny):
    async with with_canaries(tiny, SINGLES) as cluster:
        few = await cluster.add_router(canary_share=1e-12)
        none = await cluster.add_router(canary_share=0)
        shadow = await cluster.add_router(canary_mode="shadow")
        await cluster.stop_worker("colocated-old")
        for front, status in ((few, 200), (none, 503), (shadow, 503)):
            await until(lambda front=front: len(front.router.registry.connections) == 1)
            assert (await front.http.get("/readyz")).status_code == status
            with pytest.raises(UnavailableError, match="worker is ready"):
                await cluster.same(random_prompt(20, 0), front=front)
            assert await samples(front, "refusals_total", "cause") == {("unavailable",): 1}
        assert not steps(cluster, "new")
        await cluster.same(random_prompt(20, 0))
        await cluster.same(random_prompt(20, 1), front=await cluster.add_router())
