"""What a cluster takes: time to start, CPU while idle, and memory."""

import asyncio

from benchmarks.cpu.servers import Server
from benchmarks.table import figure
from splitserve.loadtest.targets.connect import open_target

_IDLE_S = 20


async def idle_rows(server: Server) -> list[list[str]]:
    family = [server.process, *server.process.children(recursive=True)]
    before_s = sum(sum(process.cpu_times()[:2]) for process in family)
    await asyncio.sleep(_IDLE_S)
    busy_s = sum(sum(process.cpu_times()[:2]) for process in family) - before_s
    return [
        figure("start: 1 prefill + 1 decode, caches warm", server.ready_s, " s", 1),
        figure("idle: all its processes together", 100 * busy_s / _IDLE_S, "% of a core", 1),
    ]


async def memory_rows(server: Server, weight_bytes: int) -> list[list[str]]:
    async with open_target(server.url) as target:
        gauges = await target.gauges()
    largest_mb = max(gauges[f"{worker['id']}_resident_mb"] for worker in target.info.workers)
    name = "memory: a worker beyond its weights and pool"
    return [figure(name, largest_mb - weight_bytes / 1e6, " MB", 0)]
