"""On real processes, a worker's ranks fail as one, and no stream is lost."""

import asyncio

import psutil
import pytest

from support.clusters import random_prompt
from support.processes import still_running
from support.real_clusters import real_cluster
from support.waiting import until


async def ranks_of(cluster, name):
    status = (await cluster.router.status())[name]
    assert status["rank_pids"][0] == status["pid"] == cluster[name].process.pid
    return [psutil.Process(pid) for pid in status["rank_pids"]]


async def test_killing_a_rank_mid_stream_ends_its_worker_and_loses_no_stream(tiny):
    workers = {"decode-0": {"decode_tensor_parallel_size": 4}}
    async with real_cluster(tiny, workers, ["decode-1"], kv_blocks=64) as cluster:
        worker, ranks = cluster["decode-0"], await ranks_of(cluster, "decode-0")
        assert len(ranks) == 4
        worker.brake(after_steps=10)
        streams = asyncio.gather(*(cluster.same(random_prompt(20, i), 60) for i in range(3)))
        await worker.held(jobs=3)
        await cluster.add_worker("decode-1")
        ranks[2].suspend()  # so that the others are inside a step, waiting for its sum
        worker.brake(after_steps=1)
        await until(lambda: worker.levers.steps == worker.levers.step_limit)
        ranks[2].kill()
        for reply in await streams:
            assert "resumed after decode-0" in reply.route.reason
        assert await worker.exit_code() == 1
        assert "its rank 2 ended" in worker.output and "Traceback" not in worker.output
        await until(lambda: not still_running(ranks))
        await cluster.clean()


@pytest.mark.parametrize("victim", ["prefill-0", "decode-0"])
async def test_killing_a_rank_mid_hand_off_loses_no_request(tiny, victim):
    async with real_cluster(tiny, later=["decode-1"], tensor_parallel_size=2) as cluster:
        ranks, decode = await ranks_of(cluster, victim), cluster["decode-0"]
        decode.hold_reads()
        request = asyncio.create_task(cluster.same(random_prompt(100, 0)))
        await decode.read_is_held()
        await cluster.add_worker("decode-1")
        ranks[1].kill()
        await until(lambda: not still_running(ranks[1:]))
        decode.release()
        route = (await request).route
        if victim == "prefill-0":
            assert (route.decode_worker, route.transferred_tokens) == ("decode-0", 0)
        else:
            assert route.decode_worker == "decode-1"
        assert await cluster[victim].exit_code() == 1
        await cluster.router.uses(*cluster.living)
        await cluster.clean()


async def test_an_idle_worker_sees_a_rank_freeze_and_then_die(tiny):
    settings = {"tensor_parallel_size": 2, "liveness_timeout_s": 3}
    async with real_cluster(tiny, {"decode-0": settings}) as cluster:
        worker, (_, other) = cluster["decode-0"], await ranks_of(cluster, "decode-0")
        other.suspend()
        await cluster.router.sees(lambda status: "stalled" in [w["state"] for w in status.values()])
        assert "its rank 1 has stalled" in worker.output
        other.resume()
        await cluster.router.uses(worker)
        await cluster.clean()
        other.kill()
        assert await worker.exit_code() == 1
        assert "its rank 1 ended" in worker.output and "Traceback" not in worker.output


async def test_a_worker_drains_on_all_its_ranks_and_even_a_frozen_rank_leaves_no_orphan(tiny):
    workers = {name: {"levers": {"real_ranks": True}} for name in ("prefill-0", "decode-0")}
    async with real_cluster(tiny, workers, tensor_parallel_size=2) as cluster:
        prefill, decode = [await ranks_of(cluster, name) for name in cluster.workers]
        cluster["decode-0"].brake(after_steps=5)
        stream = asyncio.create_task(cluster.same(random_prompt(40, 0), 40))
        await cluster["decode-0"].held()
        prefill[1].suspend()
        await cluster["prefill-0"].kill()
        for rank in decode:  # as when a container stops
            rank.terminate()
        await cluster.router.sees(lambda status: status["decode-0"]["state"] == "draining")
        cluster["decode-0"].release()
        route = (await stream).route
        assert route.transferred_tokens == 32 and "resumed" not in route.reason
        assert await cluster["decode-0"].exit_code() == 0
        assert "Traceback" not in cluster["decode-0"].output
        await until(lambda: not still_running([*prefill, *decode]))
