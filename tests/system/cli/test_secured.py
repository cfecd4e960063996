"""`splitserve up` with every guard on, through the commands that an operator uses.

The tests share one cluster, in order.
"""

import asyncio
import contextlib
import os
import signal
import ssl

import grpc
import httpx
import psutil
import pytest
import redis

from splitserve.client import AsyncClient
from splitserve.config import Config
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.rpc.channels import Channels
from splitserve.v1.controller_pb2 import WatchRequest
from splitserve.v1.controller_pb2_grpc import ControllerStub
from support.certificates import write_certificates
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, HTTP, Server, run, run_here, still_running
from support.waiting import until

KEY, TOKEN, SECRET, PROMPT = (f"canary-{name}" for name in ("key", "token", "secret", "prompt"))


@pytest.fixture(scope="module")
def up(tiny, tmp_path_factory):
    ca, cert, key = write_certificates(tmp_path_factory.mktemp("tls"))
    settings = {"model": tiny, "handoff": "always", "ssl_certfile": cert, "ssl_keyfile": key}
    settings |= {"cluster_certfile": cert, "cluster_keyfile": key, "cluster_ca_certs": ca}
    settings |= {"tenants": {"acme": {"api_keys": [KEY]}}, "admin_token": TOKEN}
    config = Config(cluster_secret=SECRET, **settings)
    with Server("up", *FREE_PORTS, env=os.environ | config.to_environment()) as server:
        server.ca, server.config = ca, config
        server.admin_headers = {"authorization": f"Bearer {TOKEN}"}
        yield server.wait_until_up()


def child_of(up, is_wanted):
    (child,) = filter(is_wanted, still_running(psutil.Process(up.process.pid).children()))
    return child


def router_of(up):
    return child_of(up, lambda child: child.cmdline()[-1:] == ["router"])


async def same(up, seed):
    async with AsyncClient(up.address, api_key=KEY, tls=up.ca) as client:
        reply = await client.generate(prompt := random_prompt(100, seed), max_tokens=4, **GREEDY)
    assert_greedy(up.config.model, prompt, reply.token_ids)


@pytest.mark.parametrize(
    ("command", "needed"),
    [("up", "--api-key"), ("router", "--api-key"), ("worker", "--cluster-secret")],
)
def test_nothing_listens_beyond_loopback_unguarded(tiny, command, needed):
    """The guard does not know this spelling of loopback, so a failure exposes nothing."""
    result = run(command, "--model", tiny, "--host", "127.1", *FREE_PORTS)
    (line,) = result.stderr.splitlines()
    assert result.returncode and needed in line and "--allow-unauthenticated" in line


def test_generate_needs_the_key_and_the_authority(up):
    command = ["generate", PROMPT * 4, "--address", up.address, "--max-tokens", 4]
    assert "hand-off of" in run_here(*command, "--ca-certs", up.ca, "--api-key", KEY).stderr
    assert "API key is needed" in run_here(*command, "--ca-certs", up.ca).stderr


def test_the_load_generator_speaks_tls(up):
    trusting = os.environ | {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": up.ca}
    load = ["--duration", 0.5, "--warmup", 0, "--concurrency", 1, "--workload", "4/2"]
    result = run("loadtest", f"grpcs://{up.address}", "--api-key", KEY, *load, env=trusting)
    assert result.returncode == 0, result.stderr


def test_the_load_generator_knows_a_router_and_gives_it_the_key_of_the_variable(up):
    env = os.environ | {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": up.ca, "SSL_CERT_FILE": up.ca}
    load = ["--duration", 0.5, "--warmup", 0, "--concurrency", 1, "--workload", "4/2"]
    urls = [up.url, f"grpcs://{up.address}", "--rounds", 3]
    result = run("loadtest", *urls, *load, env=env | {"SPLITSERVE_API_KEY": KEY})
    assert result.returncode == 0, result.stderr


async def test_the_controller_takes_only_the_secret(up):
    channels = Channels(up.config)
    async with channels.channel(
        router_of(up).environ()["SPLITSERVE_CONTROLLER_ADDRESS"]
    ) as channel:
        watch = ControllerStub(channel).Watch
        assert len((await watch(WatchRequest(), metadata=channels.metadata).read()).members) == 2
        assert await watch(WatchRequest()).code() == grpc.StatusCode.UNAUTHENTICATED


async def test_up_restarts_its_redis_and_the_workers_publish_afresh(up):
    async def redis_answers():
        return (await check_redis(url)).status == "ok"

    await same(up, 0)
    url = router_of(up).environ()["SPLITSERVE_REDIS_URL"]
    child_of(up, lambda child: child.name() == "redis-server").kill()
    await until(lambda: "restarting Redis: it ended with status -9" in up.output)
    await until(redis_answers)
    with redis.Redis.from_url(url) as client:
        await until(lambda: [client.hlen(key) > 1 for key in client.keys("*:runs:*")] == [True] * 2)
    await until(lambda: up.status()["directory"]["state"] == "ready")
    command = ["status", "--url", up.url, "--ca-certs", up.ca, "--admin-token", TOKEN]
    assert "Redis directory: ready" in (await asyncio.to_thread(run_here, *command)).stdout


async def test_up_restarts_its_router_and_keeps_its_workers(up):
    def ready_pids():
        with contextlib.suppress(httpx.TransportError):
            return [w["pid"] for w in up.workers().values() if w["state"] == "ready"]

    pids = ready_pids()
    router_of(up).kill()
    await until(lambda: "restarting the router: it ended with status -9" in up.output)
    await until(lambda: ready_pids() == pids or asyncio.sleep(0.1), 240)
    assert len(pids) == 2 and HTTP.get(f"{up.url}/readyz").is_success
    await same(up, 1)
    family = up.family()
    assert family[1:] == still_running(family[1:])  # none has been left unreaped


def test_drain_needs_the_admin_token_and_the_worker_is_replaced(up):
    where = ["--url", up.url, "--ca-certs", up.ca]
    assert "admin token" in run_here("drain", "worker-1", *where, "--admin-token", KEY).stderr
    assert "worker-0, worker-1" in run_here("drain", "x", *where, "--admin-token", TOKEN).stderr
    assert "has drained" in run_here("drain", "worker-1", *where, "--admin-token", TOKEN).stdout
    up.wait_for("(?s)replacing worker-1: it was drained.*worker-1: ready")


def test_scale_needs_the_admin_token_and_keeps_the_processes(up):
    command = ["scale", "--url", up.url, "--ca-certs", up.ca, "--admin-token"]
    colocated = ["--prefill", 0, "--decode", 0, "--colocated", 2]
    assert "admin token" in run_here(*command, KEY, *colocated).stderr
    assert "at most" in run_here(*command, TOKEN, "--decode", 9999).stderr
    assert "reached in" in run_here(*command, TOKEN, *colocated).stdout
    up.wait_for("worker-0: from prefill to colocated")


async def test_sigterm_lets_streams_finish_and_the_log_holds_no_prompt_or_secret(up, tiny):
    trust, headers = ssl.create_default_context(cafile=up.ca), {"authorization": f"Bearer {KEY}"}
    async with httpx.AsyncClient(base_url=up.url, verify=trust, headers=headers) as http:
        for body in (
            {"prompt": PROMPT, "stop": [PROMPT] * 99},
            {PROMPT: 1},
            {"prompt": PROMPT * 99},
        ):
            assert (await http.post("/v1/completions", json=body)).status_code == 400
    family = up.family()
    async with AsyncClient(up.address, api_key=KEY, tls=up.ca) as client:
        prompt = await client.tokenize(PROMPT)
        stream = client.stream(PROMPT, max_tokens=480, n=64, **GREEDY)
        chunks = [await anext(stream)]
        os.killpg(up.process.pid, signal.SIGTERM)  # the whole group, as `timeout` does
        chunks += [chunk async for chunk in stream]
    assert chunks[-1].usage.completion_tokens == 480 * 64
    assert_greedy(tiny, prompt, [t for c in chunks if c.index == 63 for t in c.token_ids])
    assert up.process.wait(60) == 0 and still_running(family) == []
    assert up.output.count("restarting") == 2
    assert "canary" not in up.output and "Traceback" not in up.output
