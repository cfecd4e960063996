import json
import os
import signal
import socket

import psutil
import pytest

from splitserve.client import AsyncClient
from splitserve.rpc.network import check_port
from support.checkpoints import assert_greedy, write_checkpoint
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, Server, run, run_here, still_running
from support.traffic import Router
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


def test_a_misspelt_flag_suggests_the_nearest():
    assert "--kv-blocks" in run_here("up", "--kv-block", 3).stderr.splitlines()[-1]


def test_clients_with_no_cluster():
    address = f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"
    assert_one_line(run("generate", "Hi", "--address", address), address, "unavailable")
    assert_one_line(run_here("status", "--url", address), address)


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


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
async def test_more_ranks_than_cores_no_redis_and_an_ended_launcher(tiny, tmp_path, ending):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])  # for three ranks
    try:
        flags = ["--model", tiny, "--device", "cpu", "--handoff", "always", "--kv-blocks", 64]
        flags += ["--prefill-tensor-parallel-size", 2, *FREE_PORTS]
        up = Server("up", *flags, env=os.environ | {"PATH": str(tmp_path)})
    finally:
        os.sched_setaffinity(0, cores)
    with up:
        up.wait_until_up()
        assert up.output.count("redis-server is not on PATH") == 1
        async with AsyncClient(up.address) as client:
            reply = await client.generate(prompt := random_prompt(300, 0), max_tokens=16, **GREEDY)
        assert reply.route.transferred_tokens == 288
        assert_greedy(tiny, prompt, reply.token_ids)
        family = up.family()
        ranks = [list(map(psutil.Process, w["rank_pids"])) for w in up.workers().values()]
        assert [len(each) for each in ranks] == [2, 1] and set(ranks[0]) <= set(family)
        up.process.send_signal(ending)
        await until(lambda: not still_running(family), 120)


async def test_a_worker_and_a_router_run_without_ray(tiny):
    port = check_port("127.0.0.1", 0, "")
    with (
        Server("worker", "--model", tiny, "--name", "solo", "--port", port) as worker,
        Router(tiny, "--worker-addresses", f"127.0.0.1:{port}") as router,
    ):
        worker.wait_for(f"solo: ready on 127.0.0.1:{port}")
        await router.wait_until_up().until(router.pids)
        assert (await router.same()).decode_worker == "solo"
