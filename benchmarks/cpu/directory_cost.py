"""What the directory costs Redis in a large cluster, and how long a long prompt's look-up takes."""

import asyncio
import gc
import itertools
import random
import resource
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple

import numpy as np
from redis import Redis

from benchmarks.cpu import servers
from benchmarks.cpu.directory_load import (
    BLOCK_S,
    PROMPT_BLOCKS,
    REPLY_BLOCKS,
    FullPool,
    links_of,
    random_chain,
    serve,
)
from benchmarks.cpu.placement_cost import placement_rows
from benchmarks.table import figure
from splitserve.core.block_hash import extend_hashes
from splitserve.core.holding import Holding
from splitserve.kv_transfer.directory.layout import shards_of
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.kv_transfer.redis_client.client import RedisClient
from splitserve.rpc.network import check_port

_WORKERS, _WORKER_BLOCKS, _SHORTLIST = 200, 5000, 16
_PROMPT_TOKENS, _BLOCK_SIZE, _SYSTEM_BLOCKS = 32_000, 16, 128
_LOOKUPS, _WARM_UP, _HASHINGS = 2000, 50, 21
_FILL_S = 300
_FLEET, _FLEET_REQUESTS_PER_S = 1000, 1500
_BUSY_PAIRS, _PAIR_REQUESTS_PER_S = 25, 3
_POOL_REQUESTS, _POOL_RUNS = 54, 450  # as in the 28,000 blocks of an 8B model on an H100
_SYSTEM_PROMPTS, _SYSTEM_PROMPT_BLOCKS = 12, 4
_MEASURE_S = 6.0  # a whole number of refreshes


class RedisCost(NamedTuple):
    """Redis's CPU time. A fleet costs the sum of both kinds."""

    request_ms: float  # its look-up, and what its two workers publish
    idle_worker_ms: float  # for each worker and second


async def redis_cost(workers: int = _FLEET) -> RedisCost:
    """With requests of 8,000 tokens in and 300 out, each on a prefill and a decode worker."""
    with _tcp_redis() as url, Redis.from_url(url) as redis:
        return await measure(url, lambda: _cpu_ms(redis), workers)


async def measure(url: str, cpu_ms: Callable[[], float], workers: int) -> RedisCost:
    """One process cannot play a busy fleet, so some workers run at full rate and the rest stop.

    Redis then wakes for each command, which costs it more than a full load's commands do.
    """
    system_prompts = [random_chain(_SYSTEM_PROMPT_BLOCKS) for _ in range(_SYSTEM_PROMPTS)]
    pairs = min(_BUSY_PAIRS, workers // 2)
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        directory = Directory(url)
        stack.push_async_callback(directory.close)
        fleet = await stack.enter_async_context(_fleet(url, workers, 2 * pairs, system_prompts))
        requests: list[asyncio.Task[bool]] = []

        async def run(duration_s: float, rate_per_s: float) -> tuple[float, float]:
            """Gives Redis's CPU time, and the time that passed, which is more on a busy machine."""
            before_ms, began_s = cpu_ms(), time.monotonic()
            for number in range(round(duration_s * rate_per_s)):
                await asyncio.sleep(began_s + number / rate_per_s - time.monotonic())
                pair = fleet[len(requests) % pairs], fleet[pairs + len(requests) % pairs]
                request = serve(directory, fleet, *pair, random.choice(system_prompts))
                requests.append(tasks.create_task(request))
            await asyncio.sleep(began_s + duration_s - time.monotonic())
            return cpu_ms() - before_ms, time.monotonic() - began_s

        rate_per_s = pairs * _PAIR_REQUESTS_PER_S
        await asyncio.sleep(_MEASURE_S / 2)  # in which each worker learns the fleet's size
        idle_ms, idle_s = await run(_MEASURE_S, 0)
        await _silence(url, fleet[2 * pairs :])
        await run(REPLY_BLOCKS * BLOCK_S, rate_per_s)  # until the batches are full
        loaded_ms, loaded_s = await run(_MEASURE_S, rate_per_s)
        if sum(await asyncio.gather(*requests)) < 0.95 * len(requests):
            raise RuntimeError("Redis was late for many look-ups: run this on an idle machine")
    idle_worker_ms = idle_ms / idle_s / workers
    requests_ms = loaded_ms - 2 * pairs * idle_worker_ms * loaded_s
    return RedisCost(requests_ms / (rate_per_s * _MEASURE_S), idle_worker_ms)


async def redis_rows() -> list[list[str]]:
    cost = await redis_cost()
    cores = (_FLEET_REQUESTS_PER_S * cost.request_ms + _FLEET * cost.idle_worker_ms) / 1e3
    name = (
        f"directory: Redis's cores for {_FLEET:,} workers at {_FLEET_REQUESTS_PER_S:,} requests/s, "
        f"from {cost.request_ms:.2f} ms a request and {cost.idle_worker_ms:.3f} ms a worker-second"
    )
    return [figure(name, cores, "")]


async def directory_rows() -> list[list[str]]:
    return [*await _lookup_rows(), *await redis_rows()]


async def _lookup_rows() -> list[list[str]]:
    """The workers' publishers stay alive, so their refreshes compete with the look-ups."""
    chain, hashing_ms = _hashed_prompt()
    expected = {uuid.uuid4().hex: _holding(worker, len(chain)) for worker in range(_WORKERS)}
    async with AsyncExitStack() as stack:
        url = stack.enter_context(servers.redis())
        await stack.enter_async_context(published(url, chain, expected, _WORKER_BLOCKS))
        directory = Directory(url)
        stack.push_async_callback(directory.close)
        times_ms = [
            await _lookup_ms(directory, chain, expected) for _ in range(_WARM_UP + _LOOKUPS)
        ]
        used_bytes = stack.enter_context(Redis.from_url(url)).info("memory")["used_memory"]
    name = (
        f"directory: P99 look-up of {len(chain):,} blocks among {_WORKERS * _WORKER_BLOCKS:,} on "
        f"{_WORKERS} workers (Redis uses {used_bytes / 2**20:.0f} MiB; "
        f"hashing the {_PROMPT_TOKENS:,} tokens takes another {hashing_ms:.1f} ms)"
    )
    p99_ms = np.percentile(times_ms[_WARM_UP:], 99, method="higher")
    return [figure(name, float(p99_ms), " ms"), *placement_rows(chain, expected, _BLOCK_SIZE)]


@asynccontextmanager
async def published(
    url: str, chain: list[bytes], holdings: dict[str, Holding], worker_blocks: int
) -> AsyncIterator[list[Publisher]]:
    """A publisher for each boot id, once Redis has its part of the chain among so many blocks."""
    publishers = []
    async with AsyncExitStack() as stack:
        directory = Directory(url)
        stack.push_async_callback(directory.close)
        for boot_id, holding in holdings.items():
            publishers.append(publisher := Publisher(url, boot_id))
            stack.push_async_callback(publisher.close)
            publisher.update(holding.tier, links_of(chain[: holding.blocks]))
            publisher.update(0, links_of(chain[: holding.device_blocks]))
            others = random_chain(max(worker_blocks - holding.blocks, 1))
            publisher.update(0, links_of(others))
            await _listed(directory, others, boot_id)
        yield publishers


@asynccontextmanager
async def _fleet(
    url: str, workers: int, busy: int, system_prompts: list[list[bytes]]
) -> AsyncIterator[list[FullPool]]:
    """To fit in memory, an idle worker has as many runs as a busy one, but of one block each."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    fleet = []
    async with AsyncExitStack() as stack:
        directory = Directory(url)
        stack.push_async_callback(directory.close)
        gc.disable()  # a collection among millions of blocks would stall this loop
        stack.callback(gc.enable)
        for number in range(workers):
            fleet.append(pool := FullPool(url))
            stack.push_async_callback(pool.close)
            for prompt in system_prompts:
                pool.publisher.update(0, links_of(prompt))
            count, blocks = (_POOL_REQUESTS, PROMPT_BLOCKS) if number < busy else (_POOL_RUNS, 1)
            for prompt in itertools.islice(itertools.cycle(system_prompts), count):
                pool.fill(chain := prompt + random_chain(blocks), len(prompt))
            await _listed(directory, chain, pool.boot_id)
        yield fleet


async def _silence(url: str, pools: list[FullPool]) -> None:
    """Ends their publishers, and keeps their runs in Redis."""
    redis = RedisClient(url, None, _FILL_S)
    for pool in pools:
        keys = [shard.runs + pool.boot_id for shard in shards_of(redis.is_cluster)]
        copies = await asyncio.gather(*(redis.ask("DUMP", key) for key in keys))
        await pool.close()
        pairs = zip(keys, copies, strict=True)
        await asyncio.gather(*(redis.ask("RESTORE", key, 0, copy) for key, copy in pairs))
    await redis.close()


async def _listed(directory: Directory, chain: list[bytes], boot_id: str) -> None:
    async with asyncio.timeout(_FILL_S):
        while True:
            await asyncio.sleep(0.003)
            found = await directory.holdings(chain, [boot_id]) or {}
            if boot_id in found and found[boot_id].blocks == len(chain):
                return


@contextmanager
def _tcp_redis() -> Iterator[str]:
    """A Unix socket would cost Redis less than a cluster's connections do."""
    with servers.redis() as url, Redis.from_url(url) as redis:
        redis.config_set("bind", "127.0.0.1")
        redis.config_set("port", port := check_port("127.0.0.1", 0, ""))
        yield f"redis://127.0.0.1:{port}"


def _cpu_ms(redis: Redis) -> float:
    info = redis.info("cpu")
    return 1e3 * float(info["used_cpu_user"] + info["used_cpu_sys"])


def _hashed_prompt() -> tuple[list[bytes], float]:
    token_ids, times_ms = list(range(_PROMPT_TOKENS)), []
    for _ in range(_HASHINGS):
        started_s = time.perf_counter()
        chain = extend_hashes([], b"root", token_ids, _BLOCK_SIZE)
        times_ms.append((time.perf_counter() - started_s) * 1e3)
    return chain, float(np.median(times_ms))


def _holding(worker: int, prompt_blocks: int) -> Holding:
    """Every tenth holds its own length past the system prompt, half of those partly on the host."""
    if worker % 10:
        return Holding(_SYSTEM_BLOCKS, _SYSTEM_BLOCKS, 0)
    blocks = prompt_blocks - 9 * worker
    return Holding(blocks, blocks * 2 // 3, 1) if worker % 20 else Holding(blocks, blocks, 0)


async def _lookup_ms(
    directory: Directory, chain: list[bytes], expected: dict[str, Holding]
) -> float:
    """Infinite if it went unanswered, since giving up is quick."""
    shortlist, started_s = random.sample(list(expected), _SHORTLIST), time.perf_counter()
    holdings = await directory.holdings(chain, shortlist)
    elapsed_ms = (time.perf_counter() - started_s) * 1e3
    if holdings is None:
        await asyncio.sleep(0.1)
        return float("inf")
    best = max(expected, key=expected.__getitem__)
    if holdings != {boot_id: expected[boot_id] for boot_id in (*holdings, *shortlist, best)}:
        raise RuntimeError("the directory's answer differs from what the workers published")
    return elapsed_ms
