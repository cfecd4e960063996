"""One router process in front of instant workers."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack

import numpy as np
import psutil

from benchmarks.cpu.instant_worker import instant_workers
from benchmarks.cpu.race import request, serve, ttft_s
from benchmarks.cpu.servers import Server, redis, splitserve
from benchmarks.table import figure
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target

_STREAMS, _STREAM_TOKENS = (256, 1024, 1536), 600  # a worker gives each stream 100 tokens a second
_LONE_REQUESTS, _WARM_UP = 2000, 50


async def router_rows(model: str) -> list[list[str]]:
    """The router has two workers and a Redis, so that it hashes each prompt and looks it up."""
    rows = []
    async with AsyncExitStack() as stack:
        groups = [stack.enter_context(instant_workers(model, 1)) for _ in range(2)]
        workers = [instant.addresses[0] for instant in groups]
        redis_url = stack.enter_context(redis())
        router = await stack.enter_async_context(router_of(model, workers, redis_url))
        for front, url, direct_url in (
            ("HTTP", router.url, groups[1].url),
            ("gRPC", f"grpc://{router.grpc_address}", f"grpc://{workers[1]}"),
        ):
            async with open_target(url) as routed, open_target(direct_url, model=model) as direct:
                rows.append(await _added_row(front, routed, direct))
                for streams in _STREAMS:
                    rows.append(await _throughput_row(front, routed, router.process, streams))
    return rows


def router_of(
    model: str, workers: list[str], redis_url: str, *flags: str
) -> AbstractAsyncContextManager[Server]:
    flags += "--model", model, "--worker-addresses", ",".join(workers), "--redis-url", redis_url
    return splitserve("router", *flags)


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def _added_row(front: str, routed: Target, direct: Target) -> list[str]:
    times_ms = [
        [ttft_s((await serve(target, [request(32, 1)]))[0]) * 1e3 for target in (routed, direct)]
        for _ in range(_WARM_UP + _LONE_REQUESTS)
    ]
    through_ms, without_ms = np.percentile(times_ms[_WARM_UP:], 99, axis=0)
    name = f"router, {front}: added at P99 ({through_ms:.1f} ms with it, {without_ms:.1f} without)"
    return figure(name, through_ms - without_ms, " ms")


async def _throughput_row(
    front: str, routed: Target, process: psutil.Process, streams: int
) -> list[str]:
    """The busier a router is, the more tokens a chunk has, and the less each of them costs."""
    before_s = cpu_s(process)
    requests = [request(32, _STREAM_TOKENS, send_s=at / streams) for at in range(streams)]
    records = await serve(routed, requests)
    busy_s = cpu_s(process) - before_s
    wall_s, tokens = max(record.ended_s for record in records), streams * _STREAM_TOKENS
    per_chunk = tokens / sum(len(record.chunk_s) for record in records)
    detail = f"{per_chunk:.1f} tokens a chunk, {busy_s / wall_s:.0%} of a core"
    name = f"router, {front}: {streams:,} streams ({detail})"
    return figure(name, tokens / busy_s, " tokens/s a core", 0)
