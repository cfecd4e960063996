"""A Ray cluster of two nodes on loopback, whose head keeps its state in Redis, and a deployment."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

import psutil

from splitserve.rpc.network import check_port
from support.processes import Server, run_here
from support.redis_server import RedisServer
from support.traffic import Router

NODE = """
import sys
from splitserve.control.children import no_descendant_left
from splitserve.control.ray_runtime import ray_node

with no_descendant_left(), ray_node("127.0.0.1", sys.argv[1], None if sys.argv[2:] else {}) as node:
    print("up", node.home, flush=True)
    sys.stdin.read()
"""


class Node:
    def __init__(self, env, *arguments):
        command, pipe = [sys.executable, "-c", NODE, *arguments], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env)
        self._home = next(line[3:-1] for line in self._process.stdout if line.startswith(b"up "))

    def family(self):
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def kill(self):
        with self._process:
            family = self.family()
            for process in reversed(family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        shutil.rmtree(self._home, ignore_errors=True)


class RayCluster:
    def __init__(self, gpus=0):
        """The second node counts so many GPUs. No machine has their numbers, so none is used."""
        self.gpus = [str(900 + number) for number in range(gpus)]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._redis = stack.enter_context(RedisServer())
            self.address = f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"
            self.env = os.environ | {
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_gcs_rpc_server_reconnect_timeout_s": "600",
            }
            self.start_head()
            stack.callback(lambda: self.head and self.kill_head())
            self.start_node()
            stack.callback(lambda: self.node and self.kill_node())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start_head(self):
        durable = {
            "RAY_REDIS_ADDRESS": f"127.0.0.1:{self._redis.port}",
            "RAY_external_storage_namespace": "splitserve",
        }
        self.head = Node(self.env | durable, self.address, "head")

    def start_node(self):
        gpus = {
            "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": len(self.gpus)}),
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),
        }
        self.node = Node(self.env | gpus if self.gpus else self.env, self.address)

    def kill_node(self):
        self.node.kill()
        self.node = None

    def kill_head(self):
        self.head.kill()
        self.head = None


class Deployment:
    """A router, a Ray cluster, and one controller after another."""

    def __init__(self, stack, model, router_flags, controller_flags, gpus=0):
        address = ["--controller-address", f"127.0.0.1:{check_port('127.0.0.1', 0, '')}"]
        self.model, self.controller, self._stack = model, None, stack
        self.router = stack.enter_context(Router(model, *address, *router_flags))
        self.ray = stack.enter_context(RayCluster(gpus))
        self._flags = [*address, "--model", model, "--ray-address", self.ray.address]
        self._flags += controller_flags
        self.router.wait_until_up()

    def start_controller(self, *flags):
        """Kills the one that runs, if there is one."""
        if self.controller:
            self.kill_controller()
        controller = Server("controller", *self._flags, *flags, env=self.ray.env)
        self.controller = self._stack.enter_context(controller)

    def kill_controller(self):
        self.controller.process.kill()
        self.controller.process.wait()

    async def scale(self, **counts):
        flags = [f"--{role}={count}" for role, count in counts.items()]
        return await asyncio.to_thread(run_here, "scale", "--url", self.router.url, *flags)

    async def has_ranks(self, *roles, without=()):
        """Waits until just such workers are ready, by id, and gives the processes of each.

        None of them may be a process in `without`.
        """

        def settled():
            output, status = self.controller.output, self.router.status()
            assert self.controller.process.poll() is None, output
            workers = sorted(status["workers"], key=lambda worker: worker["id"])
            return (
                [(w["role"], w["state"]) for w in workers] == [(role, "ready") for role in roles]
                and (status["scaling"] or {}).get("settled")
                and all(f"{worker['id']}: ready" in output for worker in workers)
                and not {w["pid"] for w in workers} & {process.pid for process in without}
                and [list(map(psutil.Process, w["rank_pids"] or [w["pid"]])) for w in workers]
            )

        return await self.router.until(settled)

    async def has(self, *roles, without=()):
        """The same, for workers of one process each."""
        return [process for (process,) in await self.has_ranks(*roles, without=without)]
