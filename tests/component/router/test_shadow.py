"""Copies of requests on canary workers."""

import asyncio
import contextlib
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.router.placement.shedding import MAX_ANSWERS, Pressure, may_start, to_drop
from splitserve.router.routing.assignment import clock_ms
from support.canaries import PAIRS, SINGLES, outcomes, steps, with_canaries
from support.clusters import GREEDY, Brake, random_prompt, samples
from support.waiting import until

SHARES = st.floats(0, 1)
PRESSURES = st.builds(Pressure, SHARES, SHARES, st.floats(0, 5))


@pytest.fixture(autouse=True)
def never_busy(monkeypatch):
    """Here the workers and the reference model run on the router's thread."""
    monkeypatch.setattr("splitserve.router.placement.shedding._LOOP_SHARE", math.inf)


@contextlib.asynccontextmanager
async def with_held_copies(model, copies=1, canary=None, **settings):
    """Their originals have been answered, and they stand still on the canary."""
    async with with_canaries(model, SINGLES, canary, canary_mode="shadow", **settings) as cluster:
        cluster.canary = host = cluster.workers["colocated-new"]
        cluster.brake = Brake(host, after_steps=0)
        try:
            for seed in range(copies):
                await cluster.same(random_prompt(20, seed), 30)
            await until(lambda: len(host.engine._listeners) == copies)
            yield cluster
        finally:
            cluster.brake.release()


async def hold_a_request(cluster):
    """Until its copy has reached the canary."""
    brake = Brake(cluster.workers["colocated-old"], after_steps=0)
    asked = asyncio.create_task(cluster.same(random_prompt(20, 0)))
    await until(lambda: cluster.canary.engine._listeners)
    return brake, asked


async def copies_end(front, **expected):
    async def reached():
        counts = await outcomes(front)
        return {key[2]: n for key, n in counts.items() if key[1] == "shadow"} == expected

    await until(reached)


async def nothing_is_held(cluster):
    await until(lambda: not cluster.canary.engine._listeners)
    cluster.brake.release()
    await cluster.idle()
    for connection in cluster.front.router.registry.connections.values():
        assert not any(connection.worker.account.own(clock_ms())[:5])


@given(PRESSURES, st.integers(1, 300), st.integers(0, 300), st.integers(0, 1000))
def test_no_copy_starts_beyond_the_bounds_or_while_any_is_dropped(pressure, more, held, slots):
    assert 0 <= to_drop(pressure, held) <= held
    if may_start(pressure, more, held, slots):
        assert held + more <= min(slots, MAX_ANSWERS) and not to_drop(pressure, held)
        assert may_start(Pressure(), more, held, slots)


async def test_copies_run_on_the_canaries_and_count_only_under_their_revision(tiny):
    async with with_canaries(tiny, PAIRS, canary_mode="shadow") as cluster:
        front, prompt = cluster.front, random_prompt(40, 0)
        reply = await cluster.same(prompt)
        assert (reply.route.prefill_worker, reply.route.decode_worker) == PAIRS[:2]
        await front.client.generate(prompt, max_tokens=6, n=3, **GREEDY)
        await front.client.generate(prompt, max_tokens=6, n=2, use_beam_search=True, **GREEDY)
        await copies_end(front, length=3)
        assert cluster.workers["decode-new"].transfers.counters["transfers"]
        for name in ("requests_total", "slo_requests_total", "ttft_seconds_count"):
            assert await samples(front, name) == {(): 3}
        assert await samples(front, "streamed_tokens_total") == {(): 36}
        timed = await samples(front, "revision_tpot_seconds_count", "config_version", "track")
        assert timed == {("old", "stable"): 3, ("new", "shadow"): 3}
        await cluster.idle()


async def test_a_copy_holds_and_spends_nothing_of_its_tenants(tiny):
    async with with_held_copies(tiny) as cluster:
        quota = cluster.front.router.keys.quota("")
        await until(lambda: not quota.open_answers)
        cluster.brake.release()
        await copies_end(cluster.front, length=1)
        assert quota.spent_tokens == 50


async def test_a_copy_without_a_slot_is_not_started(tiny):
    async with with_held_copies(tiny, 2, {"max_num_seqs": 2}) as cluster:
        await cluster.same(random_prompt(20, "third"))
        assert (await outcomes(cluster.front))["new", "shadow", "dropped"] >= 1
        assert len(cluster.canary.engine._listeners) <= 2


async def test_a_canary_with_a_standing_queue_sheds_copies_until_it_keeps_up(tiny):
    async with with_canaries(tiny, SINGLES, {"kv_blocks": 8}, canary_mode="shadow") as cluster:
        runner = cluster.workers["colocated-new"].engine._engine.runner
        launch = runner.launch
        runner.launch = lambda batch: (time.sleep(0.5), launch(batch))
        for seed in range(2):  # the pool holds only one of them
            await cluster.same(random_prompt(70, seed), 55)

        async def ended(outcome):
            return (await outcomes(cluster.front))["new", "shadow", outcome]

        await until(lambda: ended("dropped"))
        runner.launch = launch
        await cluster.idle()
        finished = await ended("length")  # a report lags, so the older one may have gone too

        async def copies_again():
            await cluster.same(random_prompt(20, 0), 2)
            return await ended("length") > finished

        await until(copies_again)


async def test_the_newest_copy_is_shed_first(tiny, monkeypatch):
    async with with_held_copies(tiny, copies=2) as cluster:
        older = set(cluster.canary.engine._listeners)
        await cluster.same(random_prompt(20, 9), 7)
        await until(lambda: len(cluster.canary.engine._listeners) == 3)
        monkeypatch.setattr(
            "splitserve.router.streams.shadow.to_drop", lambda _, copies: copies - 2
        )
        await copies_end(cluster.front, dropped=1)
        await until(lambda: len(cluster.canary.engine._listeners) == 2)
        assert set(cluster.canary.engine._listeners) == older


async def test_copies_are_dropped_before_the_routers_queue_refuses_anything(tiny):
    async with with_held_copies(tiny, max_queued_requests=4) as cluster:
        brake = Brake(cluster.workers["colocated-old"], after_steps=0)
        body = {"prompt": random_prompt(20, 1), "max_tokens": 2, "n": 2} | GREEDY
        asked = asyncio.create_task(cluster.front.http.post("/v1/completions", json=body))
        await copies_end(cluster.front, dropped=2)
        brake.release()
        (await asked).raise_for_status()
        await nothing_is_held(cluster)


async def test_a_busy_router_drops_its_copies(tiny, monkeypatch):
    async with with_held_copies(tiny) as cluster:
        monkeypatch.setattr("splitserve.router.placement.shedding._LOOP_SHARE", 0)
        await copies_end(cluster.front, dropped=1)
        await nothing_is_held(cluster)


async def test_a_copy_ends_when_its_client_leaves(tiny):
    async with with_held_copies(tiny, copies=0) as cluster:
        brake, asked = await hold_a_request(cluster)
        asked.cancel()
        await copies_end(cluster.front, cancelled=1)
        brake.release()
        await nothing_is_held(cluster)


async def test_copies_do_not_hold_up_a_canarys_drain(tiny):
    async with with_held_copies(tiny) as cluster:
        cluster.canary.draining.set()
        await copies_end(cluster.front, dropped=1)
        await until(lambda: not cluster.canary.routers)
        await nothing_is_held(cluster)


async def test_a_draining_router_ends_its_copies_before_its_requests(tiny):
    async with with_held_copies(tiny, copies=0) as cluster:
        brake, asked = await hold_a_request(cluster)
        draining = asyncio.create_task(cluster.front.drain())
        await until(lambda: not cluster.canary.engine._listeners)
        brake.release()
        await asyncio.gather(asked, draining)
        await nothing_is_held(cluster)


async def test_a_lost_copy_fails_alone_and_is_not_resumed(tiny):
    async with with_held_copies(tiny) as cluster:
        before, stopping = steps(cluster, "old"), cluster.stop_worker("colocated-new")
        stopping = asyncio.create_task(stopping)
        await copies_end(cluster.front, failed=1)
        cluster.brake.release()
        await stopping
        assert steps(cluster, "old") == before
        await cluster.same(random_prompt(20, 0))
        assert (await outcomes(cluster.front))["none", "shadow", "dropped"] == 1
