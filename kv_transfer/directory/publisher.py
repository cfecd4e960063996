"""Keeps a worker's hash in Redis equal to its prefix caches, off the step loop."""

import asyncio
import contextlib
import itertools
from collections import deque

from splitserve.core.holding import ON_THE_WAY, TIERS
from splitserve.core.tasks import restart_on_error
from splitserve.kv_transfer.directory.store import MEMBER_BYTES, TTL_S, key_of
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError, Script

_BATCH_S = 0.05  # changes within this time share a round trip
_REFRESH_S = 2.0
_CLOSE_S = 1.0
_SLICE_BLOCKS = 512  # under a millisecond of Redis, which look-ups queue behind, or of this loop
# For each set of tiers, with a bit for each tier's number, the number of the fastest.
_FASTEST = [
    next((b"%d" % number for number in (*TIERS.values(), ON_THE_WAY) if bits & (1 << number)), b"-")
    for bits in range(2 << ON_THE_WAY)
]
# The empty field counts writes. A flush, an expiry or an older snapshot shows as a wrong count.
_WRITE = Script(f"""
local key, entries, width = KEYS[1], ARGV[3], {MEMBER_BYTES}
if ARGV[1] == '0' then redis.call('UNLINK', key) end
local writes = redis.call('HINCRBY', key, '', 1)
redis.call('EXPIRE', key, ARGV[2])
for at = 1, #entries, width + 1 do
  local member = string.sub(entries, at, at + width - 1)
  local tier = string.sub(entries, at + width, at + width)
  if tier == '-' then redis.call('HDEL', key, member) else redis.call('HSET', key, member, tier) end
end
return writes
""")


class Publisher:
    def __init__(self, url: str, boot_id: str) -> None:
        self._redis = RedisClient(url, "this worker's prefixes are not published")
        self._key = key_of(boot_id)
        self._tier_bits: dict[bytes, int] = {}
        self._writes = 0  # that Redis is known to have; with none, the next starts afresh
        self._updates: deque[tuple[int, dict[bytes, bool]]] = deque()
        self._has_updates = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def update(self, tier: int, changes: dict[bytes, bool]) -> None:
        """For each block's hash, whether the tier now holds it."""
        self._updates.append((1 << tier, changes.copy()))
        self._has_updates.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        with contextlib.suppress(RedisUnavailableError, TimeoutError):
            async with asyncio.timeout(_CLOSE_S):
                await self._redis.ask("UNLINK", self._key)
        await self._redis.close()

    @restart_on_error
    async def _run(self) -> None:
        self._writes = 0  # after an error, Redis's copy cannot be trusted
        while True:
            self._has_updates.clear()
            changed = await self._apply_updates()
            try:
                await self._publish(changed if self._writes else list(self._tier_bits))
            except RedisUnavailableError:
                self._writes = 0
                await asyncio.sleep(_REFRESH_S)
            await asyncio.sleep(_BATCH_S)
            if self._writes:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REFRESH_S):
                        await self._has_updates.wait()

    async def _apply_updates(self) -> list[bytes]:
        """Gives the members whose fastest tier changed."""
        changed: list[bytes] = []
        applied = itertools.count(1)
        for _ in range(len(self._updates)):
            bit, changes = self._updates.popleft()
            for block_hash, held in changes.items():
                member = block_hash[:MEMBER_BYTES]
                before = self._tier_bits.get(member, 0)
                if after := before | bit if held else before & ~bit:
                    self._tier_bits[member] = after
                elif before:
                    del self._tier_bits[member]
                if _FASTEST[after] != _FASTEST[before]:
                    changed.append(member)
                if next(applied) % _SLICE_BLOCKS == 0:
                    await asyncio.sleep(0)
        return changed

    async def _publish(self, members: list[bytes]) -> None:
        """Writes even if there are no members, to put off the expiry."""
        for start in range(0, len(members) or 1, _SLICE_BLOCKS):
            entries = b"".join(
                member + _FASTEST[self._tier_bits.get(member, 0)]
                for member in members[start : start + _SLICE_BLOCKS]
            )
            writes = await self._redis.run(_WRITE, [self._key], self._writes, TTL_S, entries)
            self._writes += 1
            if writes != self._writes:
                self._writes = 0
                return
