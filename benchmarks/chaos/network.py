"""Puts a proxy on each path between the parts of a local cluster, so that any can be cut.

The router learns the workers' addresses from the controller, and workers learn their peers' from
the router. So it is enough to stand in for the controller, and to name the proxies instead.
"""

import asyncio
import contextlib
import functools
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import grpc
import psutil

from benchmarks.chaos.proxy import Callers, Proxy
from benchmarks.cpu.servers import Server, free_port, splitserve
from splitserve.config import Config
from splitserve.control.children import child
from splitserve.core.errors import StartupError
from splitserve.core.tasks import first_to_end
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import join_address, split_address
from splitserve.v1 import controller_pb2 as pb
from splitserve.v1.controller_pb2_grpc import (
    ControllerServicer,
    ControllerStub,
    add_ControllerServicer_to_server,
)


class Network(ControllerServicer):
    controller: Proxy
    redis: Proxy

    def __init__(self, controller_address: str) -> None:
        self._controller_address, self._wire = controller_address, Channels(Config())
        self._by_address: dict[str, Proxy] = {}
        self._workers: dict[str, Proxy] = {}  # by id

    @contextlib.asynccontextmanager
    async def open(self, redis_socket: Path) -> AsyncIterator[None]:
        server, port = self._wire.server("127.0.0.1", 0, "")
        add_ControllerServicer_to_server(self, server)
        await server.start()
        self.controller = await Proxy.to_port(join_address("127.0.0.1", port))
        self.redis = await Proxy.to_socket(redis_socket, redis_socket.with_name("proxy.sock"))
        try:
            yield
        finally:
            await server.stop(None)
            for proxy in (self.controller, self.redis, *self._by_address.values()):
                await proxy.close()

    @property
    def cut_connections(self) -> dict[str, int]:
        return {
            "workers": sum(proxy.cut_connections for proxy in self._by_address.values()),
            "Redis": self.redis.cut_connections,
            "the controller": self.controller.cut_connections,
        }

    async def Watch(
        self, request: pb.WatchRequest, context: Any
    ) -> AsyncIterator[pb.WatchResponse]:
        with contextlib.suppress(grpc.aio.AioRpcError):  # the router asks again
            async with self._wire.channel(self._controller_address) as channel:
                async for response in ControllerStub(channel).Watch(request):
                    for member in (member for member in response.members if member.address):
                        if member.address not in self._by_address:
                            self._by_address[member.address] = await Proxy.to_port(member.address)
                        self._workers[member.id] = self._by_address[member.address]
                        member.address = self._workers[member.id].address
                    yield response

    async def Scale(self, request: pb.ScaleRequest, context: Any) -> Any:
        async with self._wire.channel(self._controller_address) as channel:
            return await ControllerStub(channel).Scale(request)

    async def Observe(self, request: pb.ObserveRequest, context: Any) -> Any:
        async with self._wire.channel(self._controller_address) as channel:
            return await ControllerStub(channel).Observe(request)

    @contextlib.contextmanager
    def cut_from_workers(self, pid: int) -> Iterator[None]:
        """That process reaches no worker."""
        with contextlib.ExitStack() as stack:
            for proxy in self._workers.values():
                stack.enter_context(proxy.holding(_calls_of(pid, proxy)))
            yield

    @contextlib.contextmanager
    def cut_between_workers(self, router_pid: int) -> Iterator[None]:
        def others(callers: Callers) -> Callers:
            return lambda port: not callers(port)

        with contextlib.ExitStack() as stack:
            for proxy in self._workers.values():
                stack.enter_context(proxy.holding(others(_calls_of(router_pid, proxy))))
            yield

    @contextlib.contextmanager
    def isolate(self, worker_id: str, pid: int, by_reset: bool) -> Iterator[None]:
        """Cuts a worker off from the router, and from its peers in both directions."""
        proxy = self._workers[worker_id]
        with proxy.resetting() if by_reset else proxy.holding(), self.cut_from_workers(pid):
            yield


@contextlib.asynccontextmanager
async def proxied_cluster(
    flags: list[str], redis_socket: Path
) -> AsyncIterator[tuple[Server, Network]]:
    """A controller with its workers, and a router."""
    network = Network(address := join_address("127.0.0.1", free_port()))
    async with network.open(redis_socket), contextlib.AsyncExitStack() as stack:
        flags = [*flags, "--redis-url", f"unix://{network.redis.address}", "--controller-address"]
        command = [sys.executable, "-m", "splitserve", "controller", *flags, address]
        controller = stack.enter_context(child(command, grace_s=60, stop=signal.SIGINT))

        async def fail_with_controller() -> None:
            while controller.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            raise StartupError("splitserve controller ended before the cluster was ready")

        router = splitserve("router", *flags, network.controller.address)
        starting = asyncio.ensure_future(stack.enter_async_context(router))
        await first_to_end(starting, fail_with_controller())
        yield starting.result(), network


def _calls_of(pid: int, proxy: Proxy) -> Callers:
    _, proxy_port = split_address(proxy.address)

    @functools.cache
    def is_its(port: int) -> bool:
        try:
            connections = psutil.Process(pid).net_connections("tcp")
        except psutil.NoSuchProcess:
            return False
        return any(c.raddr and (c.laddr[1], c.raddr[1]) == (port, proxy_port) for c in connections)

    return is_its
