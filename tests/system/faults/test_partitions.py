"""Cuts and pauses are no evidence against a request, and one that hangs workers is contained."""

import asyncio
import contextlib
import os
import sys

import pytest

from splitserve.control.children import child
from splitserve.core.errors import UnavailableError
from support.clusters import Brake, cluster_of, random_prompt
from support.proxy import Proxy
from support.real_clusters import HANG, real_cluster
from support.waiting import until


@contextlib.asynccontextmanager
async def behind_proxies(model, workers, **settings):
    """The router reaches each worker through `cluster.proxies[name]`. No engine takes a step."""
    async with cluster_of(model, [], **settings) as cluster:
        cluster.proxies, brakes = {}, []
        for name in (f"colocated-{i}" for i in range(workers)):
            await cluster.add_worker(name)
            cluster.proxies[name] = proxy = await Proxy.to_port(cluster.addresses[name])
            cluster.addresses[name] = proxy.address
            cluster.stack.push_async_callback(proxy.close)
            brakes.append(Brake(cluster.workers[name], after_steps=0))
        cluster.release = lambda: [brake.release() for brake in brakes]
        cluster.front = await cluster.add_router()
        cluster.stack.callback(cluster.release)
        cluster.registry = cluster.front.router.registry
        yield cluster


async def holder(cluster, request):
    """The connection on which the only request runs."""

    def found():
        assert not request.done(), request.result()
        return [
            connection
            for connection in cluster.registry.connections.values()
            if connection._receivers
        ]

    return (await until(found))[0]


@pytest.mark.parametrize(("kind", "cuts"), [("holding", 4), ("resetting", 12)])
async def test_no_number_of_cuts_fails_a_prompt_or_bans_it(tiny, kind, cuts):
    async with behind_proxies(tiny, 2, liveness_timeout_s=1) as cluster:
        prompt = random_prompt(40, 0)
        request = asyncio.create_task(cluster.same(prompt))
        for _ in range(cuts):
            await until(lambda: len(cluster.registry.connections) == 2)
            connection = await holder(cluster, request)
            with getattr(cluster.proxies[connection.info.id], kind)():
                await until(lambda connection=connection: not connection.alive)
        cluster.release()
        assert (await request).route.reason.count("resumed after") >= cuts
        await cluster.same(prompt)
        await cluster.clean()


@pytest.mark.parametrize("kind", ["holding", "resetting"])
async def test_a_prompt_that_three_missing_workers_had_goes_on_once_one_answers(tiny, kind):
    async with behind_proxies(tiny, 4, liveness_timeout_s=1) as cluster:
        prompt = random_prompt(40, 0)
        request = asyncio.create_task(cluster.same(prompt))
        with contextlib.ExitStack() as cuts:
            for _ in range(3):
                connection = await holder(cluster, request)
                cuts.enter_context(getattr(cluster.proxies[connection.info.id], kind)())
                await until(lambda connection=connection: not connection.alive)
            (spare,) = await until(lambda: list(cluster.registry.connections.values()))
            heard_s = spare.heard_s
            await until(lambda: spare.heard_s > heard_s + 0.2)
            assert not spare._receivers and not request.done()
        cluster.release()
        await request
        await cluster.same(prompt)


async def test_a_router_that_hears_none_of_eight_workers_is_unready_and_keeps_its_streams(tiny):
    async with behind_proxies(tiny, 8, liveness_timeout_s=2) as cluster:
        registry, prompts = cluster.registry, [random_prompt(20, i) for i in range(32)]
        connections = list(registry.connections.values())
        requests = [asyncio.create_task(cluster.same(prompt)) for prompt in prompts]
        await until(lambda: sum(host.engine.waiting for host in cluster.workers.values()) >= 16)
        with contextlib.ExitStack() as cuts:
            for proxy in cluster.proxies.values():
                cuts.enter_context(proxy.holding())
            await until(lambda: not registry.ready)
            assert {worker["state"] for worker in registry.status()} == {"unreachable"}
            requests.append(asyncio.create_task(cluster.same(prompts[0])))
            await until(lambda: sum(len(connection._receivers) for connection in connections) == 33)
        cluster.release()
        assert not any("resumed" in reply.route.reason for reply in await asyncio.gather(*requests))
        assert registry.ready and list(registry.connections.values()) == connections


async def test_the_silence_of_every_worker_has_a_deadline_too(tiny):
    async with behind_proxies(tiny, 1, liveness_timeout_s=1) as cluster:
        with cluster.proxies["colocated-0"].holding():
            await until(lambda: not cluster.registry.connections)


async def test_a_ban_ends_when_a_worker_that_was_taken_for_dead_answers(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.router.workers.fate.REFUSED_S", 0.3)
    async with behind_proxies(tiny, 4) as cluster:
        prompt = random_prompt(40, 0)
        request = asyncio.create_task(cluster.same(prompt))
        with contextlib.ExitStack() as cuts:
            for _ in range(3):
                connection = await holder(cluster, request)
                cuts.enter_context(cluster.proxies[connection.info.id].resetting())
                await until(lambda connection=connection: not connection.alive)
            with pytest.raises(UnavailableError, match="given up"):
                await request
            with pytest.raises(UnavailableError, match="lost 3 workers"):
                await cluster.same(prompt)
        cluster.release()
        await until(lambda: len(cluster.registry.connections) == 4)
        await cluster.same(prompt)


async def test_pausing_every_worker_twice_during_a_prefill_harms_no_prompt(tiny):
    names = ["prefill-0", "prefill-1", "decode-0", "decode-1"]
    async with real_cluster(tiny, names) as cluster:
        router, prompt = await cluster.add_router(liveness_timeout_s=1), random_prompt(200, 0)
        for worker in cluster.living:
            worker.brake()
        request = asyncio.create_task(cluster.same(prompt, router=router))
        await until(lambda: any(worker.levers.is_held for worker in cluster.living))
        for _ in range(2):
            for worker in cluster.living:
                await worker.freeze()
            await router.uses()
            for worker in cluster.living:
                worker.thaw()
            await router.uses(*cluster.living)
        for worker in cluster.living:
            worker.release()
        await request
        await cluster.same(prompt, router=router)
        await cluster.clean()


async def test_a_prompt_that_hangs_workers_ends_three_though_its_client_tries_again(tiny):
    names = [f"colocated-{i}" for i in range(4)]
    async with real_cluster(tiny, {name: {"liveness_timeout_s": 1} for name in names}) as cluster:
        client, prompt = cluster.router.client, [HANG, *random_prompt(20, 0)]
        first = asyncio.create_task(client.generate(prompt))
        await cluster.router.sees(lambda s: sum(w["state"] == "ready" for w in s.values()) == 1)
        first.cancel()
        with pytest.raises(UnavailableError, match="given up"):
            await client.generate(prompt, timeout_s=120)
        with pytest.raises(UnavailableError, match="lost 3 workers a short while ago"):
            await client.generate(prompt)
        await until(lambda: len(cluster.living) <= 1)
        await cluster.clean()
        assert len(cluster.living) == 1


async def test_an_engine_that_waits_for_a_busy_core_has_not_stalled(tiny):
    async with real_cluster(tiny, {"decode-0": {"liveness_timeout_s": 1}}) as cluster:
        worker, core = cluster["decode-0"], {min(os.sched_getaffinity(0))}
        await cluster.same(random_prompt(9, 0), 1)
        with contextlib.ExitStack() as stack:
            for _ in range(7):  # so that the step's half second takes four
                hog = stack.enter_context(child([sys.executable, "-c", "while True: pass"]))
                os.sched_setaffinity(hog.pid, core)
            os.sched_setaffinity(worker.levers.thread_id, core)
            worker.levers.step_cpu_ms = 500
            reply = await cluster.same(random_prompt(9, 1), 1)
        assert "stalled" not in worker.output and "resumed" not in reply.route.reason

        worker.levers.step_cpu_ms = 10**6  # a hang that spins
        request = asyncio.create_task(cluster.same(random_prompt(9, 2), 1))
        await worker.says("its engine has stalled")
        worker.levers.step_cpu_ms = 0
        await request
