"""Keeps a worker's set in Redis equal to its prefix cache, off the step loop."""

import asyncio
import contextlib
import logging

from redis import RedisError

from splitserve.directory.store import TTL_S, connect, key_of, member_of

logger = logging.getLogger(__name__)
_BATCH_S = 0.05  # changes within this time share a round trip
_REFRESH_S = 2.0
_COMMAND_MEMBERS = 4096


class Publisher:
    def __init__(self, url: str, boot_id: str) -> None:
        self._redis = connect(url)
        self._key = key_of(boot_id)
        self._held = {b""}  # Redis drops an empty set, and a missing set must mean a flush
        self._changed: set[bytes] = set()
        self._has_changes = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def update(self, changes: dict[bytes, bool]) -> None:
        for block_hash, held in changes.items():
            member = member_of(block_hash)
            (self._held.add if held else self._held.discard)(member)
            self._changed.add(member)
        self._has_changes.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        with contextlib.suppress(RedisError, OSError):
            await self._redis.delete(self._key)
        await self._redis.aclose()

    async def _run(self) -> None:
        in_step, reachable = False, True
        while True:
            self._has_changes.clear()
            try:
                in_step, reachable = await self._write(afresh=not in_step), True
            except (RedisError, OSError) as error:
                if reachable:
                    logger.warning("cannot publish to Redis: %s", error)
                in_step = reachable = False
            await asyncio.sleep(_BATCH_S if reachable else _REFRESH_S)
            if in_step:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REFRESH_S):
                        await self._has_changes.wait()

    async def _write(self, afresh: bool) -> bool:
        """Whether Redis is now known to hold the whole set."""
        changed, self._changed = self._changed, set()
        added = list(self._held if afresh else changed & self._held)
        removed = [] if afresh else list(changed - self._held)
        async with self._redis.pipeline(transaction=True) as pipeline:
            (pipeline.delete if afresh else pipeline.exists)(self._key)
            for command, members in ((pipeline.sadd, added), (pipeline.srem, removed)):
                for start in range(0, len(members), _COMMAND_MEMBERS):
                    command(self._key, *members[start : start + _COMMAND_MEMBERS])
            pipeline.expire(self._key, TTL_S)
            existed, *_ = await pipeline.execute()
        return afresh or bool(existed)
