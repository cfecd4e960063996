"""Keeps a worker's runs in Redis equal to its prefix caches, off the step loop.

A write costs Redis more than what it carries, so workers write less often the more there are.
"""

import asyncio
import contextlib
import itertools
import math
import random
from collections import deque
from collections.abc import Mapping

from splitserve.core.holding import FEW_BLOCKS, FEW_BLOCKS_DELAY_S
from splitserve.core.tasks import restart_on_error
from splitserve.engine.eviction import CacheEntry
from splitserve.kv_transfer.directory.layout import shards_of
from splitserve.kv_transfer.directory.runs import Link, Runs
from splitserve.kv_transfer.directory.writer import ShardWriter
from splitserve.kv_transfer.redis_client.client import RedisClient

# Changes within a pause share a write. A router's promises last at least twice the longest.
_LEAST_PAUSE_S, _MOST_PAUSE_S, _PAUSE_PER_WORKER_S = 0.05, 0.25, 0.00025
# A few blocks, as when streams decode, wait longer: this long for each worker and each shard.
_FEW_WAIT_S = 0.001
_REFRESH_S = FEW_BLOCKS_DELAY_S  # a refresh writes whatever has waited
_SWEPT = 6  # entries of one shard's index, at each refresh
_DEADLINE_S, _CLOSE_S = 3.0, 1.0
_SLICE_BLOCKS = 512  # under a millisecond of this loop

Changes = Mapping[bytes, Link | CacheEntry | None]


class Publisher:
    def __init__(self, url: str, boot_id: str) -> None:
        self._redis = RedisClient(url, "this worker's prefixes are not published", _DEADLINE_S)
        shards = shards_of(self._redis.is_cluster)
        self._runs = Runs(len(shards))
        self._writers = [
            ShardWriter(self._redis, shard, boot_id, runs)
            for shard, runs in zip(shards, self._runs.shards, strict=True)
        ]
        self._updates: deque[tuple[int, Changes]] = deque()
        self._has_updates = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def update(self, tier: int, changes: Changes) -> None:
        """For each block's hash, its place if the tier now holds it. It keeps `changes`."""
        self._updates.append((tier, changes))
        self._has_updates.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_S):
                removals = (self._redis.ask("UNLINK", writer.key) for writer in self._writers)
                await asyncio.gather(*removals, return_exceptions=True)
        await self._redis.close()

    @restart_on_error
    async def _run(self) -> None:
        for writer in self._writers:  # after an error, Redis's copy cannot be trusted
            writer.start_afresh()
        clock_s = asyncio.get_running_loop().time
        refresh_s = few_due_s = -math.inf
        while True:
            self._has_updates.clear()
            await self._apply_updates()
            now_s, workers = clock_s(), max(writer.workers for writer in self._writers)
            least_blocks = FEW_BLOCKS
            if now_s >= min(few_due_s, refresh_s):
                few_due_s, least_blocks = now_s + _FEW_WAIT_S * workers * len(self._writers), 0
            if now_s >= refresh_s:
                refresh_s = now_s + _REFRESH_S
                await self._write(self._writers, swept=random.choice(self._writers))
            else:
                changed = (writer for writer in self._writers if writer.runs.changed)
                await self._write([w for w in changed if w.runs.changed_blocks >= least_blocks])
            await asyncio.sleep(
                min(max(workers * _PAUSE_PER_WORKER_S, _LEAST_PAUSE_S), _MOST_PAUSE_S)
            )
            is_behind = any(writer.runs.changed for writer in self._writers)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(min(refresh_s, few_due_s if is_behind else math.inf)):
                    await self._has_updates.wait()

    async def _apply_updates(self) -> None:
        applied = itertools.count(1)
        for _ in range(len(self._updates)):
            tier, changes = self._updates.popleft()
            for block_hash, link in changes.items():
                if link:
                    self._runs.gain(block_hash, link, tier)
                else:
                    self._runs.lose(block_hash, tier)
                if next(applied) % _SLICE_BLOCKS == 0:
                    await asyncio.sleep(0)

    async def _write(self, writers: list[ShardWriter], swept: ShardWriter | None = None) -> None:
        while writers:
            writes = [writer.write(_SWEPT if writer is swept else 0) for writer in writers]
            have_more = await asyncio.gather(*writes)
            writers, swept = list(itertools.compress(writers, have_more)), None
