"""One router process in front of an instant worker."""

import sys

import numpy as np

from splitserve.control.children import child
from splitserve.loadtest.bench import instant_worker
from splitserve.loadtest.bench.race import request, serve, ttft_s
from splitserve.loadtest.bench.servers import free_port, splitserve
from splitserve.loadtest.bench.table import at_least, at_most
from splitserve.loadtest.targets.connect import open_target

_STREAMS, _STREAM_TOKENS = 256, 1000


async def router_rows(model: str) -> list[list[str]]:
    port, rows = free_port(), []
    flags = ["--model", model, "--worker-addresses", f"127.0.0.1:{port}"]
    with child([sys.executable, "-m", instant_worker.__name__, model, str(port)]):
        async with splitserve("router", *flags) as router:
            for front, url in (("HTTP", router.url), ("gRPC", f"grpc://{router.grpc_address}")):
                async with open_target(url) as target:
                    # The whole round trip, so the client's and the worker's time count against us.
                    alone = [(await serve(target, [request(32, 1)]))[0] for _ in range(1050)][50:]
                    p99_ms = float(np.percentile([ttft_s(record) for record in alone], 99)) * 1e3
                    before_s = sum(router.process.cpu_times()[:2])
                    streams = [request(32, _STREAM_TOKENS) for _ in range(_STREAMS)]
                    records = await serve(target, streams)
                    busy_s = sum(router.process.cpu_times()[:2]) - before_s
                wall_s = max(record.ended_s for record in records)
                tokens = _STREAMS * _STREAM_TOKENS
                per_chunk = tokens / sum(len(record.chunk_s) for record in records)
                detail = f"{per_chunk:.2f} tokens a chunk, {busy_s / wall_s:.0%} of a core"
                rows += [
                    at_least(
                        f"router, {front}: 256 streams ({detail})",
                        tokens / wall_s,
                        20_000,
                        " tokens/s",
                        0,
                    ),
                    at_most(f"router, {front}: P99 round trip of a lone request", p99_ms, 3, " ms"),
                ]
    return rows
