"""One router process in front of instant workers."""

import shutil
import sys
from contextlib import AsyncExitStack

import numpy as np
import psutil

from splitserve.control.children import child
from splitserve.control.private_redis import private_redis
from splitserve.errors import StartupError
from splitserve.loadtest.bench import instant_worker
from splitserve.loadtest.bench.race import request, serve, ttft_s
from splitserve.loadtest.bench.servers import free_port, splitserve
from splitserve.loadtest.bench.table import at_least, at_most
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target

_STREAMS, _STREAM_TOKENS = 256, 1000
_LONE_REQUESTS, _WARM_UP = 2000, 50


async def router_rows(model: str) -> list[list[str]]:
    """With two workers and a Redis, so that it hashes each prompt and looks it up."""
    if not (redis := shutil.which("redis-server")):
        raise StartupError("the router's benchmark needs redis-server on PATH")
    rows, workers = [], []
    async with AsyncExitStack() as stack:
        for _ in range(2):
            ports = [str(free_port()), str(free_port())]
            command = [sys.executable, "-m", instant_worker.__name__, model, *ports]
            stack.enter_context(child(command))
            workers.append(f"127.0.0.1:{ports[0]}")
        flags = ["--model", model, "--worker-addresses", ",".join(workers)]
        flags += ["--redis-url", stack.enter_context(private_redis(redis))]
        router = await stack.enter_async_context(splitserve("router", *flags))
        for front, url, direct_url in (
            ("HTTP", router.url, f"http://127.0.0.1:{ports[1]}"),
            ("gRPC", f"grpc://{router.grpc_address}", f"grpc://{workers[1]}"),
        ):
            async with open_target(url) as routed, open_target(direct_url, model=model) as direct:
                rows.append(await _added_row(front, routed, direct))
                rows.append(await _throughput_row(front, routed, router.process))
    return rows


async def _added_row(front: str, routed: Target, direct: Target) -> list[str]:
    times_ms = [
        [ttft_s((await serve(target, [request(32, 1)]))[0]) * 1e3 for target in (routed, direct)]
        for _ in range(_WARM_UP + _LONE_REQUESTS)
    ]
    through_ms, without_ms = np.percentile(times_ms[_WARM_UP:], 99, axis=0)
    name = f"router, {front}: added at P99 ({through_ms:.1f} ms with it, {without_ms:.1f} without)"
    return at_most(name, through_ms - without_ms, 3, " ms")


async def _throughput_row(front: str, routed: Target, process: psutil.Process) -> list[str]:
    before_s = sum(process.cpu_times()[:2])
    records = await serve(routed, [request(32, _STREAM_TOKENS) for _ in range(_STREAMS)])
    busy_s = sum(process.cpu_times()[:2]) - before_s
    wall_s, tokens = max(record.ended_s for record in records), _STREAMS * _STREAM_TOKENS
    per_chunk = tokens / sum(len(record.chunk_s) for record in records)
    detail = f"{per_chunk:.1f} tokens a chunk, {busy_s / wall_s:.0%} of a core"
    name = f"router, {front}: {_STREAMS} streams ({detail})"
    return at_least(name, tokens / wall_s, 20_000, " tokens/s", 0)
