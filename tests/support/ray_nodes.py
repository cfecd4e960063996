"""A Ray cluster of two nodes on loopback, whose head keeps its state in Redis."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

import psutil

from splitserve.rpc.network import check_port
from support.redis_server import RedisServer

NODE = """
import sys
from splitserve.control.children import no_descendant_left
from splitserve.control.ray_node import ray_node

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
