"""What a cluster takes: time to start, CPU while idle, and memory."""

import asyncio

import httpx
import psutil

from splitserve.loadtest.bench.servers import Server
from splitserve.loadtest.bench.table import at_most

_IDLE_S = 20


async def idle_rows(server: Server) -> list[list[str]]:
    family = [server.process, *server.process.children(recursive=True)]
    before_s = sum(sum(process.cpu_times()[:2]) for process in family)
    await asyncio.sleep(_IDLE_S)
    busy_s = sum(sum(process.cpu_times()[:2]) for process in family) - before_s
    return [
        at_most("start: 1 prefill + 1 decode, caches warm", server.ready_s, 30, " s", 1),
        at_most("idle: all its processes together", 100 * busy_s / _IDLE_S, 15, "% of a core", 1),
    ]


async def memory_rows(server: Server, weight_bytes: int, block_bytes: int) -> list[list[str]]:
    """Only blocks that hold something count as pool: the others have never been touched."""
    async with httpx.AsyncClient(trust_env=False) as http:
        workers = (await http.get(f"{server.url}/admin/status")).json()["workers"]
    beyond_mb = (
        max(
            psutil.Process(worker["pid"]).memory_info().rss
            - weight_bytes
            - (worker["blocks"]["total"] - worker["blocks"]["free"]) * block_bytes
            for worker in workers
        )
        / 1e6
    )
    return [at_most("memory: a worker beyond its weights and pool", beyond_mb, 700, " MB", 0)]
