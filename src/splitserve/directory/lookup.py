"""Asks Redis how much of a prompt each worker holds, in one round trip."""

import asyncio
import logging
import time

from redis import RedisError

from splitserve.directory.store import connect, key_of, member_of

logger = logging.getLogger(__name__)
_DEADLINE_S = 0.1
_RETRY_S = 1.0
# A pool evicts tails before their prefixes, so what it holds of a chain can be bisected.
_LONGEST_PREFIXES = """
local chain, width, lengths = ARGV[1], tonumber(ARGV[2]), {}
for i, key in ipairs(KEYS) do
  local held, most, probe = 0, #chain / width, 1
  while held < most do
    local member = string.sub(chain, (probe - 1) * width + 1, probe * width)
    if redis.call('SISMEMBER', key, member) == 1 then held = probe else most = probe - 1 end
    probe = math.ceil((held + most) / 2)
  end
  lengths[i] = held
end
return lengths
"""


class Directory:
    def __init__(self, url: str) -> None:
        self.reachable = True
        self._redis = connect(url)
        self._script = self._redis.register_script(_LONGEST_PREFIXES)
        self._retry_at_s = 0.0

    async def longest_prefixes(self, hashes: list[bytes], boot_ids: list[str]) -> list[int] | None:
        """In blocks, for each worker; None if Redis does not answer in time."""
        if time.monotonic() < self._retry_at_s:
            return None
        members = [member_of(block_hash) for block_hash in hashes]
        try:
            async with asyncio.timeout(_DEADLINE_S):
                lengths: list[int] = await self._script(
                    [key_of(boot_id) for boot_id in boot_ids], [b"".join(members), len(members[0])]
                )
        except (RedisError, OSError) as error:
            if self.reachable:
                cause = str(error) or "timed out"
                logger.warning("Redis does not answer (%s): routing on remembered prefixes", cause)
            self.reachable, self._retry_at_s = False, time.monotonic() + _RETRY_S
            return None
        self.reachable = True
        return lengths

    async def close(self) -> None:
        await self._redis.aclose()
