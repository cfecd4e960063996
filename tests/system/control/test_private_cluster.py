"""The parts that commands start for themselves: a Redis and a private Ray."""

import os
import shutil
import signal

import psutil
import redis

from splitserve.core.tasks import first_to_end
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.launch.private_redis import supervised_redis
from splitserve.rpc.network import check_port
from support.checkpoints import write_checkpoint
from support.processes import Server, still_running
from support.traffic import Router
from support.waiting import until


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
        assert (await router.same()).decode_worker in ("worker-0", "worker-1")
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
