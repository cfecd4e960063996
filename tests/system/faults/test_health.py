"""On real processes, a part that is told to stop drains, and only a stuck one counts as stuck."""

import asyncio

import pytest

from support.clusters import random_prompt
from support.real_clusters import real_cluster
from support.waiting import until


@pytest.mark.parametrize("name", ["prefill-0", "decode-0", "router"])
async def test_long_streams_complete_when_a_part_gets_sigterm(tiny, name):
    async with real_cluster(tiny, kv_blocks=128) as cluster:
        decode, prefill, router = cluster["decode-0"], cluster["prefill-0"], cluster.router
        decode.brake(after_steps=20)
        streams = [asyncio.create_task(cluster.same(random_prompt(40, 0), 300))]
        await decode.held()
        prefill.brake(after_steps=1)  # so that the next is caught halfway through its hand-off
        streams.append(asyncio.create_task(cluster.same(random_prompt(150, 1), 300)))
        await decode.held(jobs=2)
        decode.brake(after_steps=1)
        await prefill.held(jobs=1)

        part = router if name == "router" else cluster[name]
        part.process.terminate()
        if part is router:
            await until(lambda: refuses_connections(router))
        else:
            await router.sees(lambda status: status[name]["state"] == "draining")
        assert part.process.is_alive()
        decode.release()
        prefill.release()
        early, late = await asyncio.gather(*streams)
        assert late.route.transferred_tokens == 144
        assert "resumed" not in early.route.reason + late.route.reason
        assert await part.exit_code() == 0 and "Traceback" not in part.output
        if part is router:
            cluster.router = await cluster.add_router()
        await cluster.clean()


async def refuses_connections(router):
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", router.http.base_url.port)
    except ConnectionError:
        return True
    writer.close()
    return False


async def test_a_frozen_engine_is_unrouted_until_it_moves_again(tiny):
    async with real_cluster(tiny, {"decode-0": {"liveness_timeout_s": 2}}, ["decode-1"]) as cluster:
        frozen = cluster["decode-0"]
        frozen.levers.step_delay_ms = 100  # so that it outlasts the start of its peer
        stream = asyncio.create_task(cluster.same(random_prompt(40, 0), 400))
        await until(lambda: frozen.levers.steps > 1)
        peer = await cluster.add_worker("decode-1")
        frozen.brake()
        route = (await stream).route
        assert route.decode_worker == "decode-1" and "resumed after decode-0" in route.reason
        await cluster.router.sees(lambda status: "stalled" in [w["state"] for w in status.values()])
        replies = await asyncio.gather(*(cluster.same(random_prompt(9, i)) for i in range(4)))
        assert not any("decode-0" in reply.route.reason for reply in replies)
        frozen.levers.step_delay_ms = 0
        frozen.release()
        await cluster.router.uses(frozen, peer)
        await cluster.clean()


async def test_a_saturated_engine_stays_live(tiny):
    async with real_cluster(tiny, ["decode-0"], liveness_timeout_s=2, max_num_seqs=2) as cluster:
        worker = cluster["decode-0"]
        worker.levers.step_delay_ms = 50
        replies = asyncio.gather(*(cluster.same(random_prompt(9, i), 100) for i in range(8)))
        await cluster.router.sees(lambda status: status["decode-0"]["waiting"] == 6)
        steps = worker.levers.steps + 90  # over two timeouts, in which the last gets no turn
        await until(lambda: worker.levers.steps > steps)
        worker.levers.step_delay_ms = 0
        assert not any("resumed" in reply.route.reason for reply in await replies)
        assert "stalled" not in worker.output and "lost" not in cluster.router.output


async def test_a_silent_stream_and_idle_peers_outlast_five_keepalive_periods(tiny):
    names = ["prefill-0", "decode-0", "decode-1"]
    async with real_cluster(tiny, names, peer_timeout_s=1.5) as cluster:
        used, unused = [await cluster.add_router("prefill-0", name) for name in names[1:]]

        async def hands_off(router, seed):
            route = (await cluster.same(random_prompt(40, seed), router=router)).route
            assert route.transferred_tokens == 32, route

        await hands_off(used, "before")
        cluster["decode-0"].brake(after_steps=3)
        stream = asyncio.create_task(cluster.same(random_prompt(9, 0), 20, used))
        await cluster["decode-0"].held()
        await asyncio.sleep(5 * 1.5)
        cluster["decode-0"].release()
        assert "resumed" not in (await stream).route.reason
        await hands_off(used, "on an old connection")
        await hands_off(unused, "the first of all")
        assert "lost" not in used.output + unused.output
