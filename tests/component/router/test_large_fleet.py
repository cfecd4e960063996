"""A real router and real decode services, with no model, in a fleet too large to hear in full."""

import asyncio
import contextlib

import pytest

from benchmarks.cpu.instant_engine import Pace
from benchmarks.cpu.instant_worker import Arrangement, InstantWorker, fingerprint_of
from splitserve.router.workers.terms import Terms
from splitserve.rpc.channels import Channels
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.decode_pb2_grpc import DecodeStub, add_DecodeServicer_to_server
from support.clusters import cluster_of
from support.waiting import until


@contextlib.asynccontextmanager
async def stand_ins(model, count, other_routers=0, **settings):
    async with cluster_of(model, [], **settings) as cluster:
        fingerprint, workers = fingerprint_of(str(model)), {}
        for name in map(str, range(count)):
            server, port = Channels(cluster.config).server("127.0.0.1", 0, "")
            workers[name] = InstantWorker(name, fingerprint, 4096, Pace())
            workers[name].arrange(Arrangement(False, other_routers, 10), 0)
            add_DecodeServicer_to_server(workers[name], server)
            await server.start()
            cluster.stack.push_async_callback(server.stop, None)
            cluster.addresses[name] = f"127.0.0.1:{port}"
        yield cluster, workers


async def generate(front, max_tokens=2):
    return await front.client.generate([1, 2, 3], max_tokens=max_tokens, ignore_eos=True)


async def test_a_lone_router_uses_every_worker(tiny):
    async with stand_ins(tiny, 70) as (cluster, workers):
        front = await cluster.add_router(*workers)
        async with asyncio.timeout(60):
            while not all(worker.instant.jobs for worker in workers.values()):
                await asyncio.gather(*(generate(front, 10) for _ in range(60)))
        assert all(worker.is_watched for worker in workers.values())


async def test_one_of_many_routers_keeps_to_its_home_and_leaves_a_worker_that_drains(tiny):
    async with stand_ins(tiny, 70, other_routers=23) as (cluster, workers):
        front = await cluster.add_router(*workers)
        registry = front.router.registry
        await until(lambda: sum(worker.is_watched for worker in workers.values()) == 32)
        registry._upkeep.terms = Terms(report_s=3600)
        await until(lambda: all(x._told.report_s == 3600 for x in registry.connections.values()))
        replies = await asyncio.gather(*(generate(front) for _ in range(60)))
        used = {reply.route.decode_worker for reply in replies}
        assert len(used) > 10 and all(workers[name].is_watched for name in used)

        name = next(name for name, worker in workers.items() if not worker.is_watched)
        workers[name].status.draining.set()
        await until(lambda: not workers[name].status.routers)


async def test_a_stream_leaves_a_frozen_worker_and_waits_for_a_slow_one(tiny):
    async with stand_ins(tiny, 3, liveness_timeout_s=1.5) as (cluster, workers):
        front = await cluster.add_router(*workers)
        registry = front.router.registry
        registry._upkeep.terms = Terms(report_s=3600)
        for worker in workers.values():
            worker.instant._pace.first_s = 2.5
        assert "resumed" not in (await generate(front)).route.reason

        for worker in workers.values():
            worker.instant._pace.first_s = 0
        neighbours = [asyncio.create_task(generate(front, 4000)) for _ in range(2)]
        await until(lambda: sum(x.jobs for x in registry.connections.values()) == 2)
        (idle,) = (x for x in registry.connections.values() if not x.jobs)
        (frozen,) = workers[idle.info.id].routers._routers
        frozen.outbox.wake = lambda: None
        reply = await generate(front, 20)
        assert f"resumed after {idle.info.id} was lost" in reply.route.reason
        for task in neighbours:
            task.cancel()


@pytest.mark.parametrize("terms", [pb.Terms(report_ms=250, hold_ms=50), None])
async def test_only_a_router_that_names_terms_gets_runs(tiny, terms):
    async with stand_ins(tiny, 1) as (cluster, workers):
        workers["0"].instant._pace.step_tokens = 2
        async with Channels(cluster.config).channel(cluster.addresses["0"]) as channel:
            call = DecodeStub(channel).Attach()
            job = pb.Job(id=7, token_ids=[1], prompt_tokens=1, max_tokens=40, num_top_logprobs=1)
            await call.write(pb.AttachRequest(jobs=[job], terms=terms))
            tokens, runs = [], []
            while len(tokens) < 40:
                response = await call.read()
                lengths = list(response.run_lengths) or [1] * len(response.job_ids)
                assert sum(lengths) == len(response.token_ids) == len(response.scores)
                tokens += response.token_ids
                runs += lengths
    assert tokens == list(range(1040, 1000, -1))
    assert (max(runs) > 2) if terms else (max(runs) == 1)
