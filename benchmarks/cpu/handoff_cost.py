"""What a hand-off costs: the raw transfer, and its share of the time to the first token."""

import asyncio
import multiprocessing
import os
import random
import statistics
import time
from multiprocessing.connection import Connection

import torch

from benchmarks.cpu.race import LONG_TOKENS, request
from benchmarks.cpu.servers import Server
from benchmarks.table import figure
from splitserve.backends.cpu.memory import map_zeros
from splitserve.client import AsyncClient
from splitserve.core.cache_layout import CacheGroup
from splitserve.kv_transfer.ucx import UcxTransport
from splitserve.v1.transfer_pb2 import PoolEndpoint

_POOL_BLOCKS, _READ_BLOCKS = 2048, 32  # far beyond the caches; one prefill chunk


async def added_ttft_rows(split: Server) -> list[list[str]]:
    shares = []
    async with AsyncClient(split.grpc_address) as client:
        for _ in range(5):
            prompt, began_s = request(LONG_TOKENS + 1, 1).prompt, time.perf_counter()
            route = (await client.generate(prompt, max_tokens=1)).route
            assert route.transferred_tokens == LONG_TOKENS
            shares.append(1 - route.prefill_ms / 1e3 / (time.perf_counter() - began_s))
    name = "hand-off: TTFT not spent computing, 2,048 tokens"
    return [figure(name, 100 * statistics.median(shares), "%")]


async def transfer_rows(block_bytes: int) -> list[list[str]]:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    source = context.Process(target=_lend_pool, args=(block_bytes, theirs), daemon=True)
    source.start()
    pool, other = _pool(block_bytes, 0), _pool(block_bytes, 2).numpy()
    group = CacheGroup(part_bytes=block_bytes)
    transport, local = UcxTransport(pool, "reader"), pool.numpy()
    endpoint = PoolEndpoint.FromString(await asyncio.to_thread(ours.recv_bytes))
    read_s, copy_s = [], []
    for _ in range(100):
        blocks = random.sample(range(_POOL_BLOCKS), 2 * _READ_BLOCKS)
        began_s = time.perf_counter()
        await transport.read(group, endpoint, blocks[:_READ_BLOCKS], blocks[:_READ_BLOCKS])
        read_s.append(time.perf_counter() - began_s)
        began_s = time.perf_counter()
        for block in blocks[_READ_BLOCKS:]:
            local[block] = other[block]
        copy_s.append(time.perf_counter() - began_s)
        assert local[blocks[0], -1] == 1
    label = transport.describe()
    await transport.close()
    source.kill()
    read, copy = (_READ_BLOCKS * block_bytes / statistics.median(s) / 1e9 for s in (read_s, copy_s))
    name = f"hand-off: {label} at {read:.1f} GB/s, against a plain copy at {copy:.1f}"
    return [figure(name, read / copy, "x")]


def _pool(block_bytes: int, value: int) -> torch.Tensor:
    return map_zeros(_POOL_BLOCKS * block_bytes).view(_POOL_BLOCKS, block_bytes).fill_(value)


def _lend_pool(block_bytes: int, pipe: Connection) -> None:
    transport = UcxTransport(_pool(block_bytes, 1), "source")
    pipe.send_bytes(transport.endpoint.SerializeToString())
    pipe.poll(None)
