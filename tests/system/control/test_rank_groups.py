"""Workers of several ranks on Ray. All but the tests of `up` share a cluster, in order.

Ray counts five GPUs there: for a prefill worker of one rank, and two decode workers of two.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import httpx
import psutil
import pytest

from splitserve.client import AsyncClient
from splitserve.control import rank_actor
from splitserve.rpc.network import check_port
from splitserve.worker.slot import WorkerSlot
from support.checkpoints import assert_greedy, write_checkpoint
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, Server, run, still_running
from support.ray_nodes import RayCluster
from support.traffic import Router, reasons

DRIVER = """
import json, os, sys
from splitserve.control.ray_runtime import ray_runtime

with ray_runtime(sys.argv[1], "splitserve"):
    import ray

    for line in sys.stdin:
        print("=", json.dumps(eval(line)), flush=True)
"""


class Deployment:
    def __init__(self, model, stack):
        self.controller, self._stack = None, stack
        self._flags = ["--controller-address", f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"]
        self._flags += ["--liveness-timeout-s", 10]
        self.router = stack.enter_context(Router(model, *self._flags, "--handoff", "always"))
        self.ray = stack.enter_context(RayCluster(gpus=5))
        self._flags += ["--model", model, "--ray-address", self.ray.address, "--kv-blocks", 512]
        self._flags += ["--decode-tensor-parallel-size", 2]
        self.start_controller("--decode", 2)
        command = [sys.executable, "-c", DRIVER, self.ray.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._driver = stack.enter_context(subprocess.Popen(command, env=self.ray.env, **pipes))
        self.router.wait_until_up()

    def start_controller(self, *flags):
        controller = Server("controller", *self._flags, *flags, env=self.ray.env)
        self.controller = self._stack.enter_context(controller)

    def kill_controller(self):
        self.controller.process.kill()
        self.controller.process.wait()

    def ask_ray(self, expression):
        print(expression, file=self._driver.stdin, flush=True)
        return json.loads(next(line[2:] for line in self._driver.stdout if line[:2] == "= "))

    def groups(self):
        """The workers that have one."""
        table = self.ask_ray("ray.util.placement_group_table()").values()
        return sorted(g["name"].rpartition("-")[0] for g in table if g["state"] != "REMOVED")

    async def scale(self, *flags):
        return await asyncio.to_thread(run, "scale", "--url", self.router.url, *flags)

    async def has(self, *roles, without=()):
        """Each worker's processes, once just such workers are ready, and none of those is one."""

        def settled():
            assert self.controller.process.poll() is None, self.controller.output
            status = httpx.get(f"{self.router.url}/admin/status", trust_env=False).json()
            workers = sorted(status["workers"], key=lambda worker: worker["id"])
            return (
                [(w["role"], w["state"]) for w in workers] == [(role, "ready") for role in roles]
                and status["scaling"]["settled"]
                and all(f"{worker['id']}: ready" in self.controller.output for worker in workers)
                and not {w["pid"] for w in workers} & {process.pid for process in without}
                and [[psutil.Process(pid) for pid in worker["rank_pids"]] for worker in workers]
            )

        return await self.router.until(settled)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)
    with contextlib.ExitStack() as stack:
        yield Deployment(str(model), stack)


def test_up_refuses_what_the_model_cannot_do_in_one_line(tiny, tmp_path):
    config = json.loads((write_checkpoint(tmp_path) / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for flags, message in (
        ([tiny, "--decode-tensor-parallel-size", 3], "divide the model; these do: 1, 2, 4"),
        ([tmp_path], "'bitsandbytes' is not supported"),
    ):
        done = run("up", *FREE_PORTS, "--model", *flags)
        assert done.returncode == 1 and "ray: " not in done.stdout + done.stderr
        assert message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


async def test_up_hands_off_between_sizes_and_leaves_no_rank_behind(tiny):
    prompt = random_prompt(300, 0)
    flags = ["--model", tiny, "--device", "cpu", "--handoff", "always", "--kv-blocks", 64]
    with Server("up", *flags, "--prefill-tensor-parallel-size", 2, *FREE_PORTS) as up:
        async with AsyncClient(up.wait_until_up().address) as client:
            reply = await client.generate(prompt, max_tokens=16, **GREEDY)
        ranks = [list(map(psutil.Process, w["rank_pids"])) for w in up.workers().values()]
        family = up.family()
    assert [len(each) for each in ranks] == [2, 1] and set(ranks[0]) <= set(family)
    assert not still_running(family)
    assert reply.route.transferred_tokens == 288
    assert_greedy(tiny, prompt, reply.token_ids)


def test_every_rank_is_shown_the_groups_gpus_in_rank_order(monkeypatch):
    monkeypatch.setattr(rank_actor, "ray", ray := mock.MagicMock())
    monkeypatch.setattr(rank_actor, "_own_gpus", lambda: ["5"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    ray.get.return_value = [(101, ["2"]), (102, ["7"])]
    group = mock.Mock(bundle_count=3, bundle_specs=[{"GPU": 1}] * 3)
    others = rank_actor.OtherRanks(None, group)
    assert others.start(WorkerSlot(id="w", role="decode", ranks=3, rank=2)) == 102
    _, _, env = ray.remote().options().remote().serve.remote.call_args.args
    assert env["CUDA_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"] == "5,2,7"


async def test_each_rank_has_a_gpu_of_its_own_and_a_hand_off_changes_size(cluster):
    workers = await cluster.has("prefill", "decode", "decode")
    assert [len(ranks) for ranks in workers] == [1, 2, 2]
    assert cluster.groups() == ["worker-1", "worker-2"]
    seen = cluster.ask_ray(
        "[ray.get(ray.get_actor(name).__ray_call__.remote(lambda _: os.getenv("
        "'CUDA_VISIBLE_DEVICES'))) for name in ray.util.list_named_actors()]"
    )
    assert sorted(",".join(seen).split(",")) == cluster.ray.gpus
    assert (await cluster.router.same(300)).transferred_tokens == 288


@pytest.mark.parametrize("rank", [1, 0])
async def test_killing_one_rank_loses_no_stream_and_its_worker_comes_back_whole(cluster, rank):
    router, (prefill, victim, peer) = cluster.router, await cluster.has("prefill", *["decode"] * 2)
    async with router.streams(2, tokens=600) as streams:
        victim[rank].kill()
    assert "resumed after worker-1 was lost" in reasons(streams)
    await router.until(lambda: not still_running(victim))
    after = await cluster.has("prefill", "decode", "decode", without=victim)
    assert (after[0], len(after[1]), after[2]) == (prefill, 2, peer)
    assert cluster.groups() == ["worker-1", "worker-2"]


async def test_scaling_across_sizes_drains_and_starts_within_the_gpus(cluster):
    router, (prefill, kept, gone) = cluster.router, await cluster.has("prefill", *["decode"] * 2)
    assert "6 ranks need a GPU each" in (await cluster.scale("--prefill", 2)).stderr
    refused = await cluster.scale("--decode", 0, "--colocated", 1)
    assert "no worker that generates would stay" in refused.stderr
    async with router.steady():
        done = await cluster.scale("--prefill", 2, "--decode", 1)
        assert "worker-2: drains, from decode\nworker-3: starts as prefill" in done.stdout
        assert done.returncode == 0, done.stderr
        *after, added = await cluster.has("prefill", "decode", "prefill")
        assert after == [prefill, kept] and len(added) == 1
        await router.until(lambda: cluster.groups() == ["worker-1"] and not still_running(gone))

        assert (await cluster.scale("--prefill", 1, "--decode", 2)).returncode == 0
        *after, added = await cluster.has("prefill", "decode", "decode")
        assert after == [prefill, kept] and len(added) == 2
    assert "Traceback" not in cluster.controller.output + router.output


async def test_the_next_controller_adopts_whole_workers_and_frees_the_rest(cluster):
    prefill, kept, lost = await cluster.has("prefill", "decode", "decode")
    cluster.kill_controller()
    lost[0].kill()
    await cluster.router.until(lambda: not still_running(lost))
    assert cluster.groups() == ["worker-1", "worker-2"]
    cluster.start_controller("--decode", 1)
    assert await cluster.has("prefill", "decode") == [prefill, kept]
    assert cluster.groups() == ["worker-1"]
    assert (await cluster.router.same(300)).transferred_tokens == 288


async def test_a_group_that_finds_no_free_gpus_is_an_error_and_a_lost_node_leaves_none(cluster):
    workers = await cluster.has("prefill", "decode")
    assert cluster.ask_ray("ray.util.placement_group([{'GPU': 1}], name='other-user').wait(60)")
    failed = await cluster.scale("--decode", 2)
    assert "worker-2 cannot start: no machine has 2 free GPUs" in failed.stderr
    cluster.ask_ray("ray.util.remove_placement_group(ray.util.get_placement_group('other-user'))")
    assert (await cluster.scale("--decode", 1, "--prefill", 0)).returncode == 0
    await cluster.router.until(lambda: cluster.groups() == ["worker-1"])

    cluster.ray.kill_node()
    await asyncio.to_thread(cluster.ray.start_node)
    assert len((await cluster.has("decode", without=workers[1]))[0]) == 2
    assert cluster.groups() == ["worker-1"]
    await cluster.router.same()
