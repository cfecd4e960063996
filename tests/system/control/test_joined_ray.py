"""Controllers on a Ray cluster that they did not start: scaling, autoscaling and faults.

The tests share one cluster, in order, and each takes over the workers that the last one left.
"""

import asyncio
import contextlib
import itertools
import re
import shutil

import psutil
import pytest

from splitserve.client import AsyncClient
from support.checkpoints import assert_greedy, write_checkpoint
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, HTTP, Server, still_running
from support.ray_nodes import Deployment
from support.traffic import reasons

AUTOSCALE = ["--decode", 2, "--autoscale-window-s", 1, "--record-trace", "unused"]
TWO, THREE = ["decode"] * 2, ["decode"] * 3


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    router_flags = ["--handoff", "always", "--liveness-timeout-s", 5]
    controller_flags = ["--device", "cpu", "--kv-blocks", 1024, "--liveness-timeout-s", 1]
    with contextlib.ExitStack() as stack:
        deployment = Deployment(stack, str(model), router_flags, controller_flags)
        deployment.start_controller()
        yield deployment


def decoding(count):
    return ["--prefill", 0, "--decode", count]


def scaling(cluster):
    return cluster.router.status()["scaling"]


async def post(cluster, route, **body):
    url = f"{cluster.router.url}/admin/{route}"
    return (await asyncio.to_thread(HTTP.post, url, json=body)).json()


async def refusal(cluster):
    """The controller's last line, once it has failed."""
    await cluster.router.until(lambda: cluster.controller.process.poll() is not None)
    assert cluster.controller.process.returncode == 1
    return cluster.controller.output.splitlines()[-1]


@contextlib.asynccontextmanager
async def long_prompts(cluster):
    async def ask():
        for seed in seeds:
            await client.generate(random_prompt(4000, seed), max_tokens=1)

    seeds = itertools.count()
    async with AsyncClient(cluster.router.address) as client:
        load = asyncio.gather(*(ask() for _ in range(8)))
        yield
        load.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await load


async def test_roles_change_under_load_with_the_same_processes_and_caches(cluster):
    router, workers = cluster.router, await cluster.has("prefill", "decode")
    prompt = random_prompt(100, "cached")
    async with AsyncClient(router.address) as client, router.steady():
        await client.generate(prompt, max_tokens=1)
        async with router.streams(2, tokens=1500) as streams:
            there = await cluster.scale(prefill=0, decode=0, colocated=2)
        assert "worker-0: from prefill to colocated" in there.stdout, there.stderr
        assert [worker["role"] for worker in router.workers().values()] == ["colocated"] * 2
        assert "resumed" not in reasons(streams)
        assert {stream.route.prefill_worker for stream in streams} == {"worker-0"}

        assert (
            "going to 1 prefill + 1 decode"
            in (await cluster.scale(prefill=1, decode=1, colocated=0)).stdout
        )
        assert await cluster.has("prefill", "decode") == workers
        assert (await client.generate(prompt, max_tokens=1)).usage.cached_tokens == 96
    assert (await router.same()).prefill_worker == "worker-0"


async def test_bad_counts_and_an_absent_controller_are_errors_and_roles_outlast_it(cluster):
    workers = await cluster.has("prefill", "decode")
    assert "decode and colocated are both 0" in (await cluster.scale(prefill=2, decode=0)).stderr
    assert (await cluster.scale(prefill=0, decode=1, colocated=1)).returncode == 0
    cluster.kill_controller()
    refused = await cluster.scale(prefill=1, decode=1, colocated=0)
    assert refused.returncode == 1 and "cannot be reached" in refused.stderr
    cluster.start_controller()
    cluster.controller.wait_for(re.escape("resuming the stored split, 1 decode + 1 colocated"))
    assert await cluster.has("colocated", "decode") == workers


async def test_a_replaced_worker_has_its_desired_role_and_an_added_one_may_fail_to_start(cluster):
    killed, kept = await cluster.has("colocated", "decode")
    weights = shutil.move(f"{cluster.model}/model.safetensors", f"{cluster.model}/away")
    failed = await cluster.scale(prefill=1, decode=1)
    assert "worker-2: starts as prefill" in failed.stdout
    assert failed.returncode == 1 and "worker-2 cannot start" in failed.stderr
    shutil.move(weights, f"{cluster.model}/model.safetensors")
    killed.kill()
    workers = await cluster.has("colocated", "decode", "prefill")
    assert workers[0] != killed and workers[1] == kept and scaling(cluster)["problem"] is None


async def test_counts_configured_since_win_and_a_dry_run_only_logs(cluster):
    workers = await cluster.has("colocated", "decode", "prefill")
    cluster.controller.process.terminate()  # which leaves the workers to the next one
    assert await asyncio.to_thread(cluster.controller.process.wait, 60) == 0
    cluster.start_controller(*AUTOSCALE, "--autoscale-dry-run")
    assert await cluster.has("decode", "decode", "prefill") == workers
    async with long_prompts(cluster):
        move = await cluster.router.until(lambda: scaling(cluster)["last_move"])
    line = "would move from 1 prefill + 2 decode to 2 prefill + 1 decode: " + move["reason"]
    cluster.controller.wait_for(re.escape(line))
    assert scaling(cluster)["mode"] == "dry_run"
    assert scaling(cluster)["desired"] == {"prefill": 1, "decode": 2, "colocated": 0}


async def test_the_autoscaler_gives_long_prompts_a_decode_worker_and_bounds_an_operator(cluster):
    workers = await cluster.has("decode", "decode", "prefill")
    cluster.start_controller(*AUTOSCALE, "--autoscale")
    async with long_prompts(cluster):
        assert await cluster.has("decode", "prefill", "prefill") == workers
    cluster.controller.wait_for(r"moves from 1 prefill \+ 2 decode to 2 prefill \+ 1 decode: ")
    assert "max_workers is 3" in (await cluster.scale(prefill=2, decode=2)).stderr


async def test_a_killed_controller_stops_no_traffic_and_the_next_takes_over(cluster):
    cluster.start_controller(*decoding(3))
    router, (killed, drained, kept) = cluster.router, await cluster.has(*THREE)
    async with router.steady():
        async with router.streams(3) as streams:
            cluster.kill_controller()
            killed.kill()
            drained.terminate()
        assert "resumed after worker-0 was lost" in reasons(streams)
        assert "moved from worker-1" in reasons(streams)
        await router.until(lambda: not still_running([drained]))
        cluster.start_controller(*decoding(3))
        assert (await cluster.has(*THREE, without=[killed, drained]))[2] == kept


async def test_frozen_workers_are_killed_and_replaced_even_if_they_were_found_so(cluster):
    router, (found, followed, kept) = cluster.router, await cluster.has(*THREE)
    cluster.kill_controller()
    found.suspend()
    cluster.start_controller(*decoding(3))
    await router.until(lambda: "worker-1: ready" in cluster.controller.output)
    await router.until(lambda: "worker-0" not in router.pids())
    async with router.steady():
        async with router.streams(3) as streams:
            followed.suspend()
        assert "resumed after worker-1 was lost" in reasons(streams)
        assert (await cluster.has(*THREE, without=[found, followed]))[2] == kept
    assert cluster.controller.output.count(": it does not answer") == 2
    await router.until(lambda: not still_running([found, followed]))


async def test_a_terminated_worker_moves_its_streams_and_is_replaced(cluster):
    router, (victim, *kept) = cluster.router, await cluster.has(*THREE)
    async with router.steady():
        async with router.streams(3) as streams:
            victim.terminate()
        assert "moved from worker-0" in reasons(streams)
        assert (await cluster.has(*THREE, without=[victim]))[1:] == kept
    assert "replacing worker-0: it was drained" in cluster.controller.output
    assert not still_running([victim])


async def test_a_worker_that_is_scaled_away_drains_and_its_streams_move(cluster):
    router, (*kept, surplus) = cluster.router, await cluster.has(*THREE)
    async with router.steady():
        async with router.streams(3) as streams:
            reply = await post(cluster, "scale", prefill=1, decode=1)
        assert reply["changes"] == [
            {"worker": "worker-1", "from": "decode", "to": "prefill"},
            {"worker": "worker-2", "from": "decode", "to": None},
        ]
        assert "moved from worker-2" in reasons(streams)
        assert await cluster.has("decode", "prefill") == kept
    await router.until(lambda: not still_running([surplus]))
    assert "Traceback" not in cluster.controller.output + router.output
    assert (await cluster.scale(prefill=0, decode=3)).returncode == 0


async def test_a_controller_that_wants_fewer_workers_drains_the_surplus(cluster):
    router, (*kept, surplus) = cluster.router, await cluster.has(*THREE)
    async with router.steady():
        cluster.kill_controller()
        # The head holds the new controller at its door until the streams are open.
        (head,) = (p for p in cluster.ray.head.family() if p.name() == "gcs_server")
        head.suspend()
        cluster.start_controller(*decoding(2))
        await router.until(psutil.Process(cluster.controller.process.pid).net_connections)
        async with router.streams(3, tokens=6000) as streams:
            head.resume()
        assert "moved from worker-2" in reasons(streams)
        await router.until(lambda: not still_running([surplus]))
        assert await cluster.has(*TWO) == kept


async def test_a_restart_of_the_head_loses_no_stream_and_no_worker(cluster):
    router, workers = cluster.router, await cluster.has(*TWO)
    assert set(workers) <= set(cluster.ray.node.family())
    async with router.steady():
        async with router.streams(2) as streams:
            cluster.ray.kill_head()
            assert not any(stream.route for stream in streams)
        assert "worker-" not in reasons(streams)
        # On the head's machine, a driver belongs to the head's node.
        assert (await refusal(cluster)).startswith("error: the controller's Ray node has ended")
        cluster.start_controller(*decoding(2))
        assert (await refusal(cluster)).startswith("error: cannot join Ray")

        await asyncio.to_thread(cluster.ray.start_head)
        cluster.start_controller(*decoding(2))
        assert await cluster.has(*TWO) == workers
        async with router.streams(2) as streams:
            workers[0].kill()
        assert "resumed after worker-0 was lost" in reasons(streams)
        replacement, *kept = await cluster.has(*TWO, without=workers[:1])
    assert kept == workers[1:]
    assert replacement in cluster.ray.node.family()


async def test_of_two_workers_the_one_that_is_draining_is_the_one_to_go(cluster):
    _, kept = await cluster.has(*TWO)
    async with cluster.router.steady():
        await post(cluster, "drain", worker="worker-0")
        await asyncio.to_thread(cluster.controller.wait_for, "worker-0: draining")
        reply = await post(cluster, "scale", decode=1)
        assert reply["changes"] == [{"worker": "worker-0", "from": "decode", "to": None}]
        assert await cluster.has("decode") == [kept]


async def test_a_worker_whose_settings_have_changed_is_replaced_and_not_adopted(cluster):
    old = await cluster.has("decode")
    cluster.start_controller(*decoding(1), "--block-size", 32)
    await cluster.has("decode", without=old)
    await cluster.router.until(lambda: not still_running(old))


async def test_up_hands_off_between_workers_of_its_own_on_the_same_cluster(cluster, tiny):
    prompt = random_prompt(300, 0)
    flags = ["--model", tiny, "--ray-address", cluster.ray.address, "--handoff", "always"]
    with Server("up", *flags, *FREE_PORTS, env=cluster.ray.env) as up:
        async with AsyncClient(up.wait_until_up().address) as client:
            reply = await client.generate(prompt, max_tokens=4, **GREEDY)
    assert reply.route.transferred_tokens == 288
    assert_greedy(tiny, prompt, reply.token_ids)
