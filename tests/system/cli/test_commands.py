import os
import signal
import socket

import httpx
import pytest

from splitserve.client import AsyncClient
from splitserve.rpc.network import check_port
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, Server, run, still_running
from support.waiting import until


def assert_one_line(result, *words):
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert all(str(word) in line for word in words), line


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_busy_port(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert_one_line(run("up", "--model", tiny, *FREE_PORTS, flag, port), port, flag, "in use")


@pytest.mark.parametrize("model", ["nobody/no-such-model", "./no-such-folder", "not a name"])
def test_a_wrong_model_name(model):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert_one_line(run("up", "--model", model, *FREE_PORTS, env=offline), model)


@pytest.mark.parametrize(
    ("flag", "value"), [("--kv-blocks", 2), ("--cpu-memory-utilization", 1e-9)]
)
def test_a_pool_that_is_too_small(tiny, flag, value):
    settings = ["--model", tiny, "--device", "cpu", "--max-model-len", 100, flag, value]
    assert_one_line(run("up", *settings, *FREE_PORTS), "pool is too small", flag)


def test_a_misspelt_flag_suggests_the_nearest():
    assert "--kv-blocks" in run("up", "--kv-block", 3).stderr.splitlines()[-1]


def test_clients_with_no_cluster():
    address = f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"
    assert_one_line(run("generate", "Hi", "--address", address), address, "unavailable")
    assert_one_line(run("status", "--url", address), address)


def test_ctrl_c_during_start_up_leaves_no_process(tiny):
    with Server("up", "--model", tiny, *FREE_PORTS) as up:
        up.wait_for("worker-1: starting")
        family = up.family()
        os.killpg(up.process.pid, signal.SIGINT)
        assert up.process.wait(60) == 0
        assert still_running(family) == []


def test_ctrl_c_stops_a_worker_that_is_loading(tiny, tmp_path):
    compiling = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    with Server("worker", "--model", tiny, "--device", "cpu", env=compiling) as worker:
        worker.wait_for("kernels to compile")
        worker.process.send_signal(signal.SIGINT)
        assert worker.process.wait(60) == 0
        assert "ready" not in worker.output


async def test_more_workers_than_cores_no_redis_and_a_killed_launcher(tiny, tmp_path):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        flags = ["--model", tiny, "--handoff", "always", *FREE_PORTS]
        up = Server("up", *flags, env=os.environ | {"PATH": str(tmp_path)})
    finally:
        os.sched_setaffinity(0, cores)
    with up:
        up.wait_until_up()
        assert up.output.count("redis-server is not on PATH") == 1
        async with AsyncClient(up.address) as client:
            reply = await client.generate(random_prompt(300, 0), max_tokens=4, **GREEDY)
        assert reply.route.transferred_tokens == 288
        family = up.family()
        up.process.kill()
        await until(lambda: not still_running(family), 120)


async def test_the_parts_run_one_by_one(tiny):
    model, controller = ["--model", tiny], f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"
    watched = [*model, "--controller-address", controller]
    with (
        Server("controller", *watched, "--prefill", 0) as _,
        Server("router", *watched, *FREE_PORTS) as managed,
        Server("worker", *model, "--name", "solo") as worker,
    ):
        address = worker.wait_for(r"ready on (\S+)\n")[1]
        with Server("router", *model, *FREE_PORTS, "--worker-addresses", address) as static:
            for router, name in ((managed, "worker-0"), (static, "solo")):
                grpc_port, http_port = router.wait_for(r"port (\d+), HTTP on (\d+)\n").groups()
                ready = f"http://127.0.0.1:{http_port}/readyz"
                await until(lambda url=ready: httpx.get(url).is_success, 300)
                async with AsyncClient(f"127.0.0.1:{grpc_port}") as client:
                    reply = await client.generate([1, 2, 3], max_tokens=4, **GREEDY)
                assert reply.route.decode_worker == name
                assert_greedy(tiny, [1, 2, 3], reply.token_ids)
