"""A Ray cluster of two nodes on loopback, whose head keeps its state in Redis."""

import contextlib
import os
import secrets
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from splitserve.network import check_port
from support.redis_server import RedisServer

# Not `ray start`: its head reports to Ray's makers even that usage statistics are off, and it
# adds no node to a cluster that is held to loopback. The node is made as in ray.cluster_utils.
NODE = """
import os, sys
from splitserve.control.children import no_descendant_left

with no_descendant_left():
    import ray

    small = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 80 * 2**20}
    if sys.argv[1] == "head":
        ray.init("local", _temp_dir=os.environ["HOME"], log_to_driver=False, **small)
    else:
        ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
        where = {"gcs_address": sys.argv[1], "node_ip_address": "127.0.0.1"}
        ray._private.node.Node(ray._private.parameter.RayParams(**small, **ports, **where))
    print("up", flush=True)
    sys.stdin.read()
"""


class Node:
    def __init__(self, head_address, env):
        command, pipe = [sys.executable, "-c", NODE, head_address or "head"], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env)
        assert b"up\n" in self._process.stdout

    def family(self):
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def kill(self):
        with self._process:
            family = self.family()
            for process in reversed(family):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


class RayCluster:
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # Under /tmp rather than TMPDIR: Ray's socket paths must fit in 107 bytes.
            home = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
            )
            # Without this file in its HOME, Ray's head asks cloud metadata servers where it is.
            Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            self._redis = stack.enter_context(RedisServer())
            self._port = check_port("127.0.0.1", 0, "")
            self.address = f"127.0.0.1:{self._port}"
            self.env = os.environ | {
                "HOME": home,
                "PYTHONUSERBASE": site.getuserbase(),
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_worker_niceness": "0",
                "RAY_gcs_rpc_server_reconnect_timeout_s": "600",
            }
            self.start_head()
            stack.callback(lambda: self.head and self.kill_head())
            self.node = Node(self.address, self.env)
            stack.callback(self.node.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start_head(self):
        durable = {
            "RAY_GCS_SERVER_PORT": str(self._port),
            "RAY_REDIS_ADDRESS": f"127.0.0.1:{self._redis.port}",
            "RAY_external_storage_namespace": "splitserve",
        }
        self.head = Node(None, self.env | durable)

    def kill_head(self):
        self.head.kill()
        self.head = None
