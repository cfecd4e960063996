import contextlib
import itertools
import socket
import subprocess
import tempfile
import time

import redis
from redis.crc import key_slot

from splitserve.rpc.network import check_port


class RedisServer:
    def __init__(self, *options, file=None):
        """`url` and `client` are plain, with no password, whatever the options ask for."""
        self.options = [str(option) for option in options]
        self.file = [str(file)] if file else []
        self.port = check_port("127.0.0.1", 0, "")
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        command = ["redis-server", *self.file, "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--save", ""]
        self.process = subprocess.Popen([*command, *self.options], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.01)
        raise RuntimeError("redis-server ended")

    def stop(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, stop


class RedisCluster:
    """`nodes` has the primaries first. Each of them gets `replicas` replicas."""

    def __init__(self, primaries=3, replicas=0, node_timeout_ms=60_000):
        self._primaries = primaries
        self._folder = tempfile.TemporaryDirectory()
        self.nodes = [RedisServer() for _ in range(primaries * (1 + replicas))]
        for node in self.nodes:
            node.options += ["--cluster-enabled", "yes", "--dir", self._folder.name]
            node.options += ["--cluster-config-file", f"{node.port}.conf"]
            node.options += ["--dbfilename", f"{node.port}.rdb", "--repl-diskless-sync-delay", "0"]
            node.options += ["--cluster-node-timeout", str(node_timeout_ms)]
            node.bus_port = check_port("127.0.0.1", 0, "")
            node.options += ["--cluster-port", str(node.bus_port)]
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{n.port}" for n in self.nodes[:2])

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._folder)
            for node in self.nodes:
                stack.enter_context(node)
            self._form()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def primary_of(self, key):
        """As the last node sees it."""
        slot = key_slot(key.encode())
        rows = tell(self.nodes[-1], "SLOTS")
        port = next(primary[1] for first, last, primary, *_ in rows if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def flush(self):
        for node in self.nodes[: self._primaries]:
            node.client.flushall()

    def _form(self):
        primaries, replicas = self.nodes[: self._primaries], self.nodes[self._primaries :]
        for i, node in enumerate(primaries):
            first, end = (16384 * share // len(primaries) for share in (i, i + 1))
            tell(node, "ADDSLOTSRANGE", first, end - 1)
            tell(node, "SET-CONFIG-EPOCH", i + 1)
        for node, other in itertools.combinations(self.nodes, 2):
            tell(node, "MEET", "127.0.0.1", other.port, other.bus_port)
        self._wait(lambda node: b"cluster_state:ok" in tell(node, "INFO"))
        for replica, primary in zip(replicas, itertools.cycle(primaries)):
            tell(replica, "REPLICATE", tell(primary, "MYID"))
        self._wait(lambda node: tell(node, "NODES").count(b"slave") == len(replicas))
        self._wait(lambda node: node.client.info().get("master_link_status", "up") == "up")

    def _wait(self, holds):
        deadline_s = time.monotonic() + 60
        while not all(map(holds, self.nodes)):
            assert time.monotonic() < deadline_s, "the cluster did not form"
            time.sleep(0.02)


def tell(node, *words):
    """The raw reply to a CLUSTER command."""
    connection = redis.Connection(port=node.port, host="127.0.0.1", protocol=2)
    try:
        connection.send_command("CLUSTER", *words)
        return connection.read_response()
    finally:
        connection.disconnect()
