"""A controller on a Ray cluster that it did not start."""

import json
import os
import subprocess
import sys

import pytest

from splitserve.client import AsyncClient
from splitserve.config import Config
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import check_port
from splitserve.v1.controller_pb2 import WatchRequest
from splitserve.v1.controller_pb2_grpc import ControllerStub
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, Server

HEAD = """
import json, os, pathlib, sys
from splitserve.control.children import no_descendant_left
from splitserve.control.ray_runtime import ray_runtime

with no_descendant_left(), ray_runtime(None, "head"):
    import ray

    token = pathlib.Path(ray._private.worker._global_node.get_temp_dir_path(), ".ray/auth_token")
    print(json.dumps([ray.get_runtime_context().gcs_address, token.read_text()]), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def joining(tiny):
    """The environment of a command that joins a loopback-only Ray."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HEAD], **pipes) as head:
        address, token = json.loads(head.stdout.readline())
        yield os.environ | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "SPLITSERVE_RAY_ADDRESS": address,
            "SPLITSERVE_MODEL": tiny,
        }


async def test_up_hands_off_between_workers_on_a_joined_cluster(joining, tiny):
    prompt = random_prompt(300, 0)
    with Server("up", "--handoff", "always", *FREE_PORTS, env=joining) as up:
        async with AsyncClient(up.wait_until_up().address) as client:
            reply = await client.generate(prompt, max_tokens=4, **GREEDY)
    assert reply.route.transferred_tokens == 288
    assert_greedy(tiny, prompt, reply.token_ids)


async def test_the_next_controller_adopts_a_worker_unless_its_settings_changed(joining):
    async def worker_address(*flags):
        address = f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"
        flags = ["--prefill", 0, "--controller-address", address, *flags]
        with Server("controller", *flags, env=joining) as controller:
            controller.wait_for("worker-0: ready")
            async with Channels(Config()).channel(address) as channel:
                (member,) = (await ControllerStub(channel).Watch(WatchRequest()).read()).members
        return member.address

    first = await worker_address()
    assert await worker_address("--handoff", "never") == first
    assert await worker_address("--block-size", 32) not in ("", first)
