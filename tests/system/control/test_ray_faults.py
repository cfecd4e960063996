"""Faults in the controller, in Ray's head and in workers, under traffic. One cluster takes all.

It has three workers until the test that scales it down.
"""

import asyncio
import contextlib

import psutil
import pytest

from splitserve.rpc.network import check_port
from support.checkpoints import write_checkpoint
from support.processes import Server, still_running
from support.ray_nodes import RayCluster
from support.traffic import Router, reasons


class Deployment:
    def __init__(self, model, stack):
        address = f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"
        flags = ["--controller-address", address]
        self.router = stack.enter_context(Router(model, *flags, "--liveness-timeout-s", 5))
        self.ray = stack.enter_context(RayCluster())
        self._flags = [*flags, "--model", model, "--ray-address", self.ray.address, "--prefill", 0]
        self._flags += ["--device", "cpu", "--kv-blocks", 1024, "--liveness-timeout-s", 1]
        self._stack = stack
        self.start_controller(3)
        self.router.wait_until_up()

    def start_controller(self, decode=None):
        self.count = decode or self.count
        controller = Server("controller", *self._flags, "--decode", self.count, env=self.ray.env)
        self.controller = self._stack.enter_context(controller)

    def kill_controller(self):
        self.controller.process.kill()
        self.controller.process.wait()

    async def refusal(self):
        """The controller's last line, once it has failed."""
        await self.router.until(lambda: self.controller.process.poll() is not None)
        assert self.controller.process.returncode == 1
        return self.controller.output.splitlines()[-1]

    async def workers(self, without=()):
        """Their processes, once the controller and the router have all, and none of those."""

        def settled():
            assert self.controller.process.poll() is None, self.controller.output
            pids, output = self.router.pids(), self.controller.output
            return (
                pids.keys() == {f"worker-{i}" for i in range(self.count)}
                and all(f"{id}: ready" in output for id in pids)
                and not set(pids.values()) & {process.pid for process in without}
                and [psutil.Process(pids[id]) for id in sorted(pids)]
            )

        return await self.router.until(settled)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)
    with contextlib.ExitStack() as stack:
        yield Deployment(str(model), stack)


async def test_a_killed_controller_stops_no_traffic_and_the_next_takes_over(cluster):
    router, (killed, drained, kept) = cluster.router, await cluster.workers()
    async with router.steady():
        async with router.streams(3) as streams:
            cluster.kill_controller()
            killed.kill()
            drained.terminate()
        assert "resumed after worker-0 was lost" in reasons(streams)
        assert "moved from worker-1" in reasons(streams)
        await router.until(lambda: not still_running([drained]))
        cluster.start_controller()
        assert (await cluster.workers(without=[killed, drained]))[2] == kept


async def test_frozen_workers_are_killed_and_replaced_even_if_they_were_found_so(cluster):
    router, (found, followed, kept) = cluster.router, await cluster.workers()
    cluster.kill_controller()
    found.suspend()
    cluster.start_controller()
    await router.until(lambda: "worker-1: ready" in cluster.controller.output)
    await router.until(lambda: "worker-0" not in router.pids())
    async with router.steady():
        async with router.streams(3) as streams:
            followed.suspend()
        assert "resumed after worker-1 was lost" in reasons(streams)
        assert (await cluster.workers(without=[found, followed]))[2] == kept
    assert cluster.controller.output.count(": it does not answer") == 2
    await router.until(lambda: not still_running([found, followed]))


async def test_a_controller_that_wants_fewer_workers_drains_the_surplus(cluster):
    router, (*kept, surplus) = cluster.router, await cluster.workers()
    async with router.steady():
        cluster.kill_controller()
        # The head holds the new controller at its door until the streams are open.
        (head,) = (p for p in cluster.ray.head.family() if p.name() == "gcs_server")
        head.suspend()
        cluster.start_controller(2)
        await router.until(psutil.Process(cluster.controller.process.pid).net_connections)
        async with router.streams(3, tokens=6000) as streams:
            head.resume()
        assert "moved from worker-2" in reasons(streams)
        await router.until(lambda: not still_running([surplus]))
        assert await cluster.workers() == kept


async def test_a_terminated_worker_moves_its_streams_and_is_replaced(cluster):
    router, (victim, *kept) = cluster.router, await cluster.workers()
    async with router.steady():
        async with router.streams(cluster.count) as streams:
            victim.terminate()
        assert "moved from worker-0" in reasons(streams)
        assert (await cluster.workers(without=[victim]))[1:] == kept
    assert "replacing worker-0: it was drained" in cluster.controller.output
    assert not still_running([victim])


async def test_a_restart_of_the_head_loses_no_stream_and_no_worker(cluster):
    router, workers = cluster.router, await cluster.workers()
    assert set(workers) <= set(cluster.ray.node.family())
    async with router.steady():
        async with router.streams(cluster.count) as streams:
            cluster.ray.kill_head()
            assert not any(stream.route for stream in streams)
        assert "worker-" not in reasons(streams)
        # On the head's machine, a driver belongs to the head's node.
        assert (await cluster.refusal()).startswith("error: the controller's Ray node has ended")
        cluster.start_controller()
        assert (await cluster.refusal()).startswith("error: cannot join Ray")

        await asyncio.to_thread(cluster.ray.start_head)
        cluster.start_controller()
        assert await cluster.workers() == workers
        async with router.streams(cluster.count) as streams:
            workers[0].kill()
        assert "resumed after worker-0 was lost" in reasons(streams)
        replacement, *kept = await cluster.workers(without=workers[:1])
    assert kept == workers[1:]
    assert replacement in cluster.ray.node.family()
