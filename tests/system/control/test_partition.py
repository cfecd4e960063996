"""Workers that are cut off silently. Run as a script, this file is the scenario.

It runs in a network namespace of its own, which holds the router and a bridge. Two more hang on
the bridge: `near` with decode-0, and `far` with decode-1 and prefill-0.
"""

import asyncio
import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from splitserve.client import AsyncClient
from support.checkpoints import write_checkpoint
from support.clusters import GREEDY
from support.processes import Server
from support.traffic import Router, reasons
from support.waiting import until

# With process ids of its own too, so that none of its processes can outlive it.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
PROBE = "ip link add name hub type bridge && ip link add name one type veth peer name two"
CLONE_NEWNET = 0x40000000
CONTEXT_TOKENS, BLOCK_TOKENS = 32_768, 16
libc = ctypes.CDLL(None)


def test_streams_and_hand_offs_survive_a_partition(tmp_path):
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and ip")
    if subprocess.run([*UNSHARE, "sh", "-c", PROBE], capture_output=True).returncode:
        pytest.skip("needs the privilege to make network namespaces, with veth and bridge")
    model = write_checkpoint(tmp_path, max_position_embeddings=CONTEXT_TOKENS)
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.getenv("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "SPLITSERVE_CLUSTER_SECRET": "secret"}
    env |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}  # shared memory would cross the cut
    subprocess.run([*UNSHARE, sys.executable, __file__, model], env=env, check=True, timeout=500)


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Machine:
    """Within `with`, this thread's new sockets and processes are on it."""

    def __init__(self, name, host):
        self.host, self._hub = host, os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        assert libc.unshare(CLONE_NEWNET) == 0
        self._own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.__exit__()
        peer = f"peer name eth0 netns /proc/{os.getpid()}/fd/{self._own}"
        ip(f"link add name {name} type veth {peer}", f"link set {name} master hub up")
        with self:
            ip("link set lo up", f"address add {host}/24 dev eth0", "link set eth0 up")

    def __enter__(self):
        assert libc.setns(self._own, CLONE_NEWNET) == 0

    def __exit__(self, *_):
        assert libc.setns(self._hub, CLONE_NEWNET) == 0


async def scenario(model, stack):
    ip("link set lo up", "link add name hub type bridge", "link set hub up")
    ip("address add 192.0.2.1/24 dev hub")
    near, far = Machine("near", "192.0.2.2"), Machine("far", "192.0.2.3")
    places = {"decode-0": (near, 7000), "decode-1": (far, 7000), "prefill-0": (far, 7001)}
    addresses = {name: f"{machine.host}:{port}" for name, (machine, port) in places.items()}
    workers = []
    for name, (machine, port) in places.items():
        flags = ["--name", name, "--role", name[:-2], "--host", machine.host, "--port", port]
        flags += ["--model", model, "--device", "cpu", "--kv-blocks", 4096, "--peer-timeout-s", 2]
        with machine:
            workers.append(Server("worker", *flags))
    flags = ["--handoff", "always", "--liveness-timeout-s", 5, "--worker-addresses"]
    router = Router(model, *flags, ",".join(addresses.values()))
    with far:
        witness = Router(model, *flags, f"{addresses['decode-1']},{addresses['prefill-0']}")
    for server in (*workers, router, witness):
        stack.callback(lambda server=server: print(server.output))
    for worker in workers:
        worker.wait_for("ready on")
    router.wait_until_up(), witness.wait_until_up()

    def far_blocks():
        with far:
            return sum(worker["blocks"]["in_use"] for worker in witness.workers().values())

    async def hand_offs():
        routes = [await router.same(300), await router.same(300)]
        return {route.decode_worker: route for route in routes}

    async def both_pull():
        return [route.transferred_tokens for route in (await hand_offs()).values()] == [288, 288]

    async def all_are_used():
        await router.until(lambda: router.pids().keys() == places.keys())
        await until(both_pull)  # a read has little time here, and may miss it on a busy machine

    await all_are_used()
    pids = router.pids()

    # The router reaches both machines, but they do not reach each other.
    ip(*(f"link set {name} type bridge_slave isolated on" for name in ("near", "far")))
    route = (await hand_offs())["decode-0"]
    assert "the hand-off from prefill-0 failed" in route.reason and not route.transferred_tokens
    ip(*(f"link set {name} type bridge_slave isolated off" for name in ("near", "far")))

    # Streams that would last for minutes show that blocks are freed for the cut, not at an end.
    async with AsyncClient(router.address) as client:
        endless = [client.stream([i], max_tokens=CONTEXT_TOKENS - 1, **GREEDY) for i in (0, 1)]
        for stream in endless:
            await anext(stream)
        await router.until(far_blocks)
        async with router.streams(2) as streams:
            ip("link set far nomaster")  # its link stays up, and every packet is dropped
            route = await router.same(300)
            assert route.decode_worker == "decode-0" and not route.transferred_tokens, route
            for stream in endless:
                await stream.aclose()  # which decode-1 cannot hear
    assert "resumed after decode-1 was lost" in reasons(streams), reasons(streams)
    await router.until(lambda: router.pids().keys() == {"decode-0"})
    await router.until(lambda: not far_blocks())
    with far:
        blocks = witness.workers()["decode-1"]["blocks"]
    assert blocks["total"] and blocks["cached"] < CONTEXT_TOKENS / BLOCK_TOKENS, blocks

    ip("link set far master hub")
    await all_are_used()
    assert router.pids() == pids


if __name__ == "__main__":
    assert os.getpid() == 1, "run it through its test, which makes the namespaces"
    with contextlib.ExitStack() as stack:
        asyncio.run(scenario(sys.argv[1], stack))
