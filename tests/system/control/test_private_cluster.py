"""The parts that `up` and `controller` start for themselves: Redis, a router and a private Ray."""

import asyncio
import os
import shutil
import signal

import httpx
import psutil
import pytest
import redis

from splitserve.client import AsyncClient
from splitserve.core.tasks import first_to_end
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.launch.private_redis import supervised_redis
from splitserve.rpc.network import check_port
from support.checkpoints import assert_greedy, write_checkpoint
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, Server, run, still_running
from support.traffic import Router
from support.waiting import until


@pytest.fixture(scope="module")
def up(tiny):
    with Server("up", "--model", tiny, "--device", "cpu", "--prefill", 0, *FREE_PORTS) as up:
        yield up.wait_until_up()


def children(up):
    return still_running(psutil.Process(up.process.pid).children())


def router_of(up):
    (router,) = (child for child in children(up) if child.cmdline()[-1:] == ["router"])
    return router


def answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False, timeout=60).is_success
    except httpx.TransportError:
        return False


async def same(up, model, seed):
    async with AsyncClient(up.address) as client:
        reply = await client.generate(prompt := random_prompt(100, seed), max_tokens=4, **GREEDY)
    assert_greedy(model, prompt, reply.token_ids)


async def test_up_restarts_its_redis_and_the_worker_publishes_afresh(up, tiny):
    await same(up, tiny, 0)
    (killed,) = (child for child in children(up) if child.name() == "redis-server")
    killed.kill()
    await until(lambda: "restarting Redis: it ended with status -9" in up.output)
    url = router_of(up).environ()["SPLITSERVE_REDIS_URL"]
    await until(lambda: redis_answers(url))
    with redis.Redis.from_url(url) as client:
        await until(lambda: [client.hlen(key) > 6 for key in client.scan_iter()] == [True])
    await until(lambda: "Redis directory: ready" in run("status", "--url", up.url).stdout)


async def test_up_restarts_its_router_and_keeps_its_worker(up, tiny):
    pid, killed = up.workers()["worker-0"]["pid"], router_of(up)
    killed.kill()
    await until(lambda: "restarting the router: it ended with status -9" in up.output)
    await until(lambda: answers(f"{up.url}/readyz") or asyncio.sleep(0.1), 240)
    await same(up, tiny, 1)
    assert up.workers()["worker-0"]["pid"] == pid


def test_sigterm_ends_up_with_what_it_has_restarted(up):
    family = up.family()
    assert family[1:] == still_running(family[1:])  # none has been left unreaped
    up.process.terminate()
    assert up.process.wait(60) == 0
    assert still_running(family) == []
    assert up.output.count("restarting") == 2 and "Traceback" not in up.output


async def redis_answers(url):
    return (await check_redis(url)).status == "ok"


async def test_a_redis_that_has_frozen_is_restarted():
    async def freeze_and_await_another():
        with redis.Redis.from_url(private.url) as client:
            frozen = psutil.Process(client.info()["process_id"])
        frozen.suspend()
        await until(lambda: not still_running([frozen]))
        await until(lambda: redis_answers(private.url))

    with supervised_redis(shutil.which("redis-server")) as private:
        await first_to_end(private.keep_running(silence_s=1), freeze_and_await_another())
        assert await redis_answers(private.url)


async def test_sigterm_to_a_controller_with_a_private_ray_loses_no_stream(tmp_path):
    model = str(write_checkpoint(tmp_path, max_position_embeddings=8192))
    flags = ["--controller-address", f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"]
    flags += ["--liveness-timeout-s", 60]
    workers = ["--model", model, "--device", "cpu", "--kv-blocks", 1024, "--prefill", 0]
    with (
        Router(model, *flags) as router,
        Server("controller", *flags, *workers, "--decode", 2) as controller,
    ):
        await router.wait_until_up().until(lambda: len(router.pids()) == 2)
        family, pids = controller.family(), router.pids().values()
        async with router.streams(2) as streams:
            for pid in pids:  # so that the streams cannot end before the controller has acted
                os.kill(pid, signal.SIGSTOP)
            controller.process.terminate()
            await until(lambda: controller.output.count("which is no longer wanted") == 2)
            assert not any(stream.route for stream in streams)
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        assert controller.process.wait(60) == 0
        assert still_running(family) == []
        assert "replacing" not in controller.output and "Traceback" not in controller.output
