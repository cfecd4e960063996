"""`splitserve scale` and the autoscaler, with a controller. The tests share a cluster, in order."""

import asyncio
import contextlib
import itertools
import re
import shutil

import httpx
import psutil
import pytest

from splitserve.client import AsyncClient
from splitserve.rpc.network import check_port
from support.checkpoints import write_checkpoint
from support.clusters import random_prompt
from support.processes import Server, run, still_running
from support.ray_nodes import RayCluster
from support.traffic import Router, reasons

AUTOSCALE = ["--decode", 2, "--autoscale-window-s", 1, "--record-trace", "unused"]


class Deployment:
    def __init__(self, model, stack):
        self.model, self.controller, self._stack = model, None, stack
        self._flags = ["--controller-address", f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"]
        self.router = stack.enter_context(Router(model, *self._flags, "--handoff", "always"))
        self._ray = stack.enter_context(RayCluster())
        self._flags += ["--model", model, "--ray-address", self._ray.address]
        self._flags += ["--device", "cpu", "--kv-blocks", 1024]
        self.restart_controller()
        self.router.wait_until_up()

    def kill_controller(self):
        self.controller.process.kill()
        self.controller.process.wait()

    def restart_controller(self, *flags):
        if self.controller:
            self.kill_controller()
        controller = Server("controller", *self._flags, *flags, env=self._ray.env)
        self.controller = self._stack.enter_context(controller)
        controller.wait_for("worker-0: ready")

    def scaling(self):
        return httpx.get(f"{self.router.url}/admin/status", trust_env=False).json()["scaling"]

    async def scale(self, prefill, decode, colocated=None):
        flags = ["--prefill", prefill, "--decode", decode]
        flags += [] if colocated is None else ["--colocated", colocated]
        return await asyncio.to_thread(run, "scale", "--url", self.router.url, *flags)

    async def has(self, *roles):
        """Their pids, once just such workers are ready, in the order of their ids."""

        def settled():
            workers = self.router.workers().values()
            is_so = [(w["role"], w["state"]) for w in workers] == [(r, "ready") for r in roles]
            return is_so and self.scaling()["settled"] and [worker["pid"] for worker in workers]

        return await self.router.until(settled)

    @contextlib.asynccontextmanager
    async def long_prompts(self):
        async def ask():
            for seed in seeds:
                await client.generate(random_prompt(4000, seed), max_tokens=1)

        seeds = itertools.count()
        async with AsyncClient(self.router.address) as client:
            load = asyncio.gather(*(ask() for _ in range(8)))
            yield
            load.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await load


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    with contextlib.ExitStack() as stack:
        yield Deployment(str(model), stack)


async def test_roles_change_under_load_with_the_same_processes_and_caches(cluster):
    router, pids = cluster.router, await cluster.has("prefill", "decode")
    prompt = random_prompt(100, "cached")
    async with AsyncClient(router.address) as client, router.steady():
        await client.generate(prompt, max_tokens=1)
        async with router.streams(2, tokens=1500) as streams:
            there = await cluster.scale(0, 0, 2)
        assert "worker-0: from prefill to colocated" in there.stdout, there.stderr
        assert [worker["role"] for worker in router.workers().values()] == ["colocated"] * 2
        assert "resumed" not in reasons(streams)
        assert {stream.route.prefill_worker for stream in streams} == {"worker-0"}

        assert "going to 1 prefill + 1 decode" in (await cluster.scale(1, 1, 0)).stdout
        assert await cluster.has("prefill", "decode") == pids
        assert (await client.generate(prompt, max_tokens=1)).usage.cached_tokens == 96
    assert (await router.same()).prefill_worker == "worker-0"


async def test_bad_counts_and_an_absent_controller_are_errors_and_roles_outlast_it(cluster):
    pids = await cluster.has("prefill", "decode")
    assert "decode and colocated are both 0" in (await cluster.scale(2, 0)).stderr
    assert (await cluster.scale(0, 1, 1)).returncode == 0
    cluster.kill_controller()
    refused = await cluster.scale(1, 1, 0)
    assert refused.returncode == 1 and "cannot be reached" in refused.stderr
    cluster.restart_controller()
    assert "resuming the stored split, 1 decode + 1 colocated" in cluster.controller.output
    assert await cluster.has("colocated", "decode") == pids


async def test_a_replaced_worker_has_its_desired_role_and_an_added_one_may_fail_to_start(cluster):
    killed, kept = await cluster.has("colocated", "decode")
    weights = shutil.move(f"{cluster.model}/model.safetensors", f"{cluster.model}/away")
    failed = await cluster.scale(1, 1)
    assert "worker-2: starts as prefill" in failed.stdout
    assert failed.returncode == 1 and "worker-2 cannot start" in failed.stderr
    shutil.move(weights, f"{cluster.model}/model.safetensors")
    psutil.Process(killed).kill()
    pids = await cluster.has("colocated", "decode", "prefill")
    assert pids[0] != killed and pids[1] == kept and cluster.scaling()["problem"] is None


async def test_counts_configured_since_win_and_a_dry_run_only_logs(cluster):
    pids = await cluster.has("colocated", "decode", "prefill")
    cluster.restart_controller(*AUTOSCALE, "--autoscale-dry-run")
    assert await cluster.has("decode", "decode", "prefill") == pids
    async with cluster.long_prompts():
        move = await cluster.router.until(lambda: cluster.scaling()["last_move"])
    line = "would move from 1 prefill + 2 decode to 2 prefill + 1 decode: " + move["reason"]
    cluster.controller.wait_for(re.escape(line))
    assert cluster.scaling()["mode"] == "dry_run"
    assert cluster.scaling()["desired"] == {"prefill": 1, "decode": 2, "colocated": 0}


async def test_the_autoscaler_gives_long_prompts_a_decode_worker_and_bounds_an_operator(cluster):
    pids = await cluster.has("decode", "decode", "prefill")
    cluster.restart_controller(*AUTOSCALE, "--autoscale")
    async with cluster.long_prompts():
        assert await cluster.has("decode", "prefill", "prefill") == pids
    cluster.controller.wait_for(r"moves from 1 prefill \+ 2 decode to 2 prefill \+ 1 decode: ")
    assert "max_workers is 3" in (await cluster.scale(2, 2)).stderr


async def test_a_surplus_worker_drains_and_its_streams_move(cluster):
    cluster.restart_controller("--prefill", 0, "--decode", 3)
    router, (*kept, surplus) = cluster.router, await cluster.has("decode", "decode", "decode")
    process, counts = psutil.Process(surplus), {"prefill": 1, "decode": 1}
    url = f"{router.url}/admin/scale"
    async with router.steady():
        async with router.streams(3) as streams:
            reply = await asyncio.to_thread(httpx.post, url, json=counts, trust_env=False)
        assert reply.json()["changes"] == [
            {"worker": "worker-1", "from": "decode", "to": "prefill"},
            {"worker": "worker-2", "from": "decode", "to": None},
        ]
        assert "moved from worker-2" in reasons(streams)
        assert await cluster.has("decode", "prefill") == kept
    await router.until(lambda: not still_running([process]))
    assert "Traceback" not in cluster.controller.output + router.output


async def test_of_two_workers_the_one_that_is_draining_is_the_one_to_go(cluster):
    assert (await cluster.scale(0, 2)).returncode == 0
    router, (_, kept) = cluster.router, await cluster.has("decode", "decode")

    async def post(route, **body):
        url = f"{router.url}/admin/{route}"
        return (await asyncio.to_thread(httpx.post, url, json=body, trust_env=False)).json()

    async with router.steady():
        await post("drain", worker="worker-0")
        await asyncio.to_thread(cluster.controller.wait_for, "worker-0: draining")
        reply = await post("scale", decode=1)
        assert reply["changes"] == [{"worker": "worker-0", "from": "decode", "to": None}]
        assert await cluster.has("decode") == [kept]
