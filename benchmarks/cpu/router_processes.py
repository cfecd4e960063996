"""How a router's streams, CPU time and memory spread over two processes."""

import asyncio
import contextlib
from collections.abc import Iterable

import psutil

from benchmarks.cpu.instant_worker import instant_workers
from benchmarks.cpu.race import request, serve
from benchmarks.cpu.router_cost import cpu_s, router_of
from benchmarks.cpu.servers import redis
from benchmarks.table import figure
from splitserve.loadtest.targets.connect import open_target

_STREAMS, _STREAM_TOKENS = 256, 500
_GRPC_CLIENTS = 32


async def process_rows(model: str) -> list[list[str]]:
    rows = []
    with instant_workers(model, 2) as workers, redis() as redis_url:
        flags = "--api-server-count", "2"
        async with router_of(model, workers.addresses, redis_url, *flags) as router:
            processes = router.process.children()
            for front, url, clients in (
                ("HTTP", router.url, 1),  # which opens a connection for each stream
                ("gRPC", f"grpc://{router.grpc_address}", _GRPC_CLIENTS),
            ):
                rows += await _spread_rows(front, url, clients, router.process)
            memory_mib = [each.memory_full_info().pss / 2**20 for each in processes]
            parent_mib = router.process.memory_full_info().pss / 2**20
    return [
        *rows,
        figure("memory of the larger process", max(memory_mib), " MiB", 0),
        figure("memory of their parent", parent_mib, " MiB", 0),
    ]


async def _spread_rows(
    front: str, url: str, clients: int, parent: psutil.Process
) -> list[list[str]]:
    processes, port = parent.children(), int(url.rpartition(":")[2])
    async with contextlib.AsyncExitStack() as stack:
        targets = [await stack.enter_async_context(open_target(url)) for _ in range(clients)]
        loads = [[request(32, _STREAM_TOKENS) for _ in range(_STREAMS // clients)] for _ in targets]
        before_s = {each: cpu_s(each) for each in (parent, *processes)}
        serving = asyncio.gather(*map(serve, targets, loads))
        connections = [0] * len(processes)  # at their most
        while not serving.done():
            now = [_connections(each, port) for each in processes]
            connections = max(connections, now, key=sum)
            await asyncio.wait([serving], timeout=1)
        await serving
        parent_s, *busy_s = (cpu_s(each) - was_s for each, was_s in before_s.items())
    name = f"{front}, {_STREAMS} streams"
    return [
        [f"{name}: each one's connections", _listed(connections, ",")],
        [
            f"{name}: each one's CPU time (the parent's: {parent_s:.2f} s)",
            _listed(busy_s, ".2f") + " s",
        ],
    ]


def _connections(process: psutil.Process, port: int) -> int:
    return sum(bool(x.raddr) and x.laddr[1:] == (port,) for x in process.net_connections("tcp"))


def _listed(values: Iterable[float], spec: str) -> str:
    return " and ".join(format(value, spec) for value in values)
