"""Workers of several ranks on Ray. The tests share a cluster, in order.

Ray counts five GPUs there: for a prefill worker of one rank, and two decode workers of two.
"""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest

from support.checkpoints import write_checkpoint
from support.processes import still_running
from support.ray_nodes import Deployment
from support.traffic import reasons

DRIVER = """
import json, os, sys
from splitserve.control.ray_runtime import ray_runtime

with ray_runtime(sys.argv[1], "splitserve"):
    import ray

    for line in sys.stdin:
        print("=", json.dumps(eval(line)), flush=True)
"""


class GpuDeployment(Deployment):
    def __init__(self, model, stack):
        patient = ["--liveness-timeout-s", 10]
        flags = [*patient, "--kv-blocks", 512, "--decode-tensor-parallel-size", 2]
        super().__init__(stack, model, [*patient, "--handoff", "always"], flags, gpus=5)
        self.start_controller("--decode", 2)
        command = [sys.executable, "-c", DRIVER, self.ray.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._driver = stack.enter_context(subprocess.Popen(command, env=self.ray.env, **pipes))

    def ask_ray(self, expression):
        print(expression, file=self._driver.stdin, flush=True)
        return json.loads(next(line[2:] for line in self._driver.stdout if line[:2] == "= "))

    def groups(self):
        """The workers that have one."""
        table = self.ask_ray("ray.util.placement_group_table()").values()
        return sorted(g["name"].rpartition("-")[0] for g in table if g["state"] != "REMOVED")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)
    with contextlib.ExitStack() as stack:
        yield GpuDeployment(str(model), stack)


async def test_each_rank_has_a_gpu_of_its_own_and_a_hand_off_changes_size(cluster):
    workers = await cluster.has_ranks("prefill", "decode", "decode")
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
    router, (prefill, victim, peer) = (
        cluster.router,
        await cluster.has_ranks("prefill", *["decode"] * 2),
    )
    async with router.streams(2, tokens=600) as streams:
        victim[rank].kill()
    assert "resumed after worker-1 was lost" in reasons(streams)
    await router.until(lambda: not still_running(victim))
    after = await cluster.has_ranks("prefill", "decode", "decode", without=victim)
    assert (after[0], len(after[1]), after[2]) == (prefill, 2, peer)
    assert cluster.groups() == ["worker-1", "worker-2"]


async def test_scaling_across_sizes_drains_and_starts_within_the_gpus(cluster):
    router, (prefill, kept, gone) = (
        cluster.router,
        await cluster.has_ranks("prefill", *["decode"] * 2),
    )
    assert "6 ranks need a GPU each" in (await cluster.scale(prefill=2)).stderr
    refused = await cluster.scale(decode=0, colocated=1)
    assert "no worker that generates would stay" in refused.stderr
    async with router.steady():
        done = await cluster.scale(prefill=2, decode=1)
        assert "worker-2: drains, from decode\nworker-3: starts as prefill" in done.stdout
        assert done.returncode == 0, done.stderr
        *after, added = await cluster.has_ranks("prefill", "decode", "prefill")
        assert after == [prefill, kept] and len(added) == 1
        await router.until(lambda: cluster.groups() == ["worker-1"] and not still_running(gone))

        assert (await cluster.scale(prefill=1, decode=2)).returncode == 0
        *after, added = await cluster.has_ranks("prefill", "decode", "decode")
        assert after == [prefill, kept] and len(added) == 2
    assert "Traceback" not in cluster.controller.output + router.output


async def test_the_next_controller_adopts_whole_workers_and_frees_the_rest(cluster):
    prefill, kept, lost = await cluster.has_ranks("prefill", "decode", "decode")
    cluster.kill_controller()
    lost[0].kill()
    await cluster.router.until(lambda: not still_running(lost))
    assert cluster.groups() == ["worker-1", "worker-2"]
    cluster.start_controller("--decode", 1)
    assert await cluster.has_ranks("prefill", "decode") == [prefill, kept]
    assert cluster.groups() == ["worker-1"]
    assert (await cluster.router.same(300)).transferred_tokens == 288


async def test_a_group_that_finds_no_free_gpus_is_an_error_and_a_lost_node_leaves_none(cluster):
    workers = await cluster.has_ranks("prefill", "decode")
    assert cluster.ask_ray("ray.util.placement_group([{'GPU': 1}], name='other-user').wait(60)")
    failed = await cluster.scale(decode=2)
    assert "worker-2 cannot start: no machine has 2 free GPUs" in failed.stderr
    cluster.ask_ray("ray.util.remove_placement_group(ray.util.get_placement_group('other-user'))")
    assert (await cluster.scale(decode=1, prefill=0)).returncode == 0
    await cluster.router.until(lambda: cluster.groups() == ["worker-1"])

    cluster.ray.kill_node()
    await asyncio.to_thread(cluster.ray.start_node)
    assert len((await cluster.has_ranks("decode", without=workers[1]))[0]) == 2
    assert cluster.groups() == ["worker-1"]
    await cluster.router.same()
