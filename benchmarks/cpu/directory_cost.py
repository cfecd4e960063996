"""A long prompt's look-up in the directory of a large cluster."""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
from redis.asyncio import Redis

from benchmarks.cpu import servers
from benchmarks.cpu.placement_cost import placement_rows
from benchmarks.table import figure
from splitserve.core.block_hash import extend_hashes
from splitserve.core.holding import Holding
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.kv_transfer.directory.store import key_of

_WORKERS, _WORKER_BLOCKS = 200, 5000
_PROMPT_TOKENS, _BLOCK_SIZE, _SYSTEM_BLOCKS = 32_000, 16, 128
_LOOKUPS, _WARM_UP, _HASHINGS = 2000, 50, 21
_FILL_S = 120


async def directory_rows() -> list[list[str]]:
    """The workers' publishers stay alive, so their refreshes compete with the look-ups."""
    chain, hashing_ms = _hashed_prompt()
    expected = {uuid.uuid4().hex: _holding(worker, len(chain)) for worker in range(_WORKERS)}
    async with AsyncExitStack() as stack:
        url = stack.enter_context(servers.redis())
        redis = await stack.enter_async_context(Redis.from_url(url))
        await stack.enter_async_context(published(url, chain, expected, _WORKER_BLOCKS))
        directory = Directory(url)
        stack.push_async_callback(directory.close)
        times_ms = [
            await _lookup_ms(directory, chain, expected) for _ in range(_WARM_UP + _LOOKUPS)
        ]
        used_bytes = (await redis.info("memory"))["used_memory"]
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
        redis = await stack.enter_async_context(Redis.from_url(url))
        async with asyncio.timeout(_FILL_S):
            for boot_id, holding in holdings.items():
                publishers.append(publisher := Publisher(url, boot_id))
                stack.push_async_callback(publisher.close)
                _fill(publisher, chain, holding, worker_blocks)
                # One more field counts the writes.
                while await redis.hlen(key_of(boot_id)) <= worker_blocks:  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        yield publishers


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


def _fill(publisher: Publisher, chain: list[bytes], holding: Holding, blocks: int) -> None:
    others = [os.urandom(32) for _ in range(blocks - holding.blocks)]
    publisher.update(holding.tier, dict.fromkeys(chain[: holding.blocks], True))
    publisher.update(0, dict.fromkeys(chain[: holding.device_blocks] + others, True))


async def _lookup_ms(
    directory: Directory, chain: list[bytes], expected: dict[str, Holding]
) -> float:
    """Infinite if it went unanswered, since giving up is quick."""
    started_s = time.perf_counter()
    holdings = await directory.holdings(chain, list(expected))
    elapsed_ms = (time.perf_counter() - started_s) * 1e3
    if holdings is None:
        await asyncio.sleep(0.1)
        return float("inf")
    if holdings != expected:
        raise RuntimeError("the directory's answer differs from what the workers published")
    return elapsed_ms
