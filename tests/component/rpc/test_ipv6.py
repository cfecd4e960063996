"""Both address families. A test that binds `::` does so in a network namespace of its own."""

import asyncio
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from splitserve.cli.admin import ask_router, router_url
from splitserve.client import AsyncClient
from splitserve.config import Config
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.rpc.network import join_address, listen
from support.clusters import cluster_of, hit_tokens, random_prompt
from support.redis_server import RedisServer

UNSHARE = ["unshare", "--map-root-user", "--net"]


def in_namespace(setup, scenario, *arguments):
    """Calls a function of this module in a process whose only interface is its own loopback."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("may not make a network namespace")
    here = Path(__file__)
    code = (
        f"import asyncio, sys; sys.path[:0] = {[str(here.parent), str(here.parents[2])]}; "
        f"import {here.stem} as tests; asyncio.run(tests.{scenario.__name__}(*{arguments}))"
    )
    script = f'ip link set lo up && {setup} && exec "$0" -c "$1"'
    subprocess.run([*UNSHARE, "sh", "-c", script, sys.executable, code], check=True, timeout=120)


@pytest.fixture
def ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no ::1")


async def serves_on(model, *hosts):
    async with cluster_of(model, ["decode-0"], host="::", allow_unauthenticated=True) as cluster:
        grpc_port = int(cluster.front.address.rpartition(":")[2])
        for host in hosts:
            async with AsyncClient(join_address(host, grpc_port)) as client:
                assert (await client.generate([1, 2, 3], max_tokens=1)).token_ids
            url = f"http://{join_address(host, cluster.front.http.base_url.port)}/v1/models"
            async with httpx.AsyncClient(trust_env=False) as http:
                assert (await http.get(url)).json()["data"][0]["id"] == "tiny"


@pytest.mark.parametrize(
    ("setup", "hosts"),
    [("true", ["127.0.0.1", "::1"]), ("ip -6 address flush dev lo", ["127.0.0.1"])],
    ids=["both", "no IPv6 address"],
)
def test_the_wildcard_serves_http_and_grpc_on_every_family(tiny, ipv6_loopback, setup, hosts):
    in_namespace(setup, serves_on, tiny, *hosts)


async def listens_without_ipv6():
    socket.has_ipv6 = False  # the kernel's support cannot be taken from one namespace
    with listen("::", 0, "") as listener:
        assert listener.getsockname()[0] == "0.0.0.0"


def test_the_wildcard_is_ipv4_on_a_kernel_without_ipv6():
    in_namespace("true", listens_without_ipv6)


async def hands_off(model, transport, described):
    async with cluster_of(model, host="::1", transport=transport) as cluster:
        assert cluster.addresses["prefill-0"].startswith("[::1]:")
        reply = await cluster.same(random_prompt(40, 0))
        assert reply.route.transferred_tokens == 32
        assert await hit_tokens(cluster.front)
        url = str(cluster.front.http.base_url)
        report = await asyncio.to_thread(ask_router, url, "", "POST", "/admin/doctor")
        pairs = [row for row in report["checks"] if row["name"] == "pair"]
        assert pairs and all(row["detail"].startswith(f"{described} at") for row in pairs)


async def test_a_hand_off_over_grpc_on_ipv6(tiny, ipv6_loopback):
    await hands_off(tiny, "grpc", "grpc")


def test_a_hand_off_over_ucx_on_a_machine_with_only_ipv6(tiny, ipv6_loopback, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    in_namespace("ip -4 address flush dev lo", hands_off, tiny, "ucx", "ucx/tcp")


async def test_redis_is_reached_and_named_by_its_ipv6_address(ipv6_loopback):
    with RedisServer("--bind", "127.0.0.1", "::1") as server:
        check = await check_redis(f"redis://[::1]:{server.port}")
    assert check.status == "ok" and check.detail.startswith(f"[::1]:{server.port} answers")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("[127.0.0.1]:50052", "127.0.0.1:50052"),
        ("[fd00:0::5]:50052", "[fd00::5]:50052"),
        ("fd00::5:50052", "[fd00::5]:50052"),
        ("[10.0.0.1]:1, [::1]:2,name:3", "10.0.0.1:1,[::1]:2,name:3"),
        ("dns:///controller:50052", "dns:///controller:50052"),
    ],
)
def test_only_an_ipv6_address_keeps_brackets(given, meant):
    config = Config(controller_address=given, worker_addresses=given, ray_address=given)
    assert config.controller_address == config.worker_addresses == config.ray_address == meant


@pytest.mark.parametrize(
    ("host", "url"),
    [("::", "127.0.0.1"), ("[::0]", "127.0.0.1"), ("[::1]", "[::1]"), ("fd00::5", "[fd00::5]")],
)
def test_commands_find_the_router_by_its_host(monkeypatch, host, url):
    monkeypatch.setenv("SPLITSERVE_HOST", host)
    assert router_url("", None) == f"http://{url}:8000"
