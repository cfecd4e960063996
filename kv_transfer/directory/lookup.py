"""Asks Redis how much of a prompt each worker holds, in one round trip."""

import struct
from collections.abc import Sequence

from splitserve.core.holding import ON_THE_WAY, Holding
from splitserve.kv_transfer.directory.store import MEMBER_BYTES, key_of
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError, Script

_DEADLINE_S = 0.1
_HOLDING = struct.Struct("<IIB")
# A cache evicts tails before their prefixes, so what it holds of a chain can be bisected.
# Most workers hold the same system prompt and no more: two probes confirm the last one's answer.
# A worker that lacks a snapshot where the chains part is then searched backwards for one.
_HOLDINGS = Script(f"""
local chain, width = ARGV[1], {MEMBER_BYTES}
local function longest(key, most, guess, slowest)
  local held, tier, probe = 0, 0, math.max(1, math.min(guess, most))
  while held < most do
    local member = string.sub(chain, (probe - 1) * width + 1, probe * width)
    local found = tonumber(redis.call('HGET', key, member))
    if found and found <= slowest then held, tier = probe, found else most = probe - 1 end
    probe = probe == guess and held + 1 or math.ceil((held + most) / 2)
  end
  return held, tier
end
local function last_snapshot(key, before)
  for top = before - 1, 1, -64 do
    local members = {{}}
    for depth = top, math.max(top - 63, 1), -1 do
      members[#members + 1] = string.sub(chain, (depth - 1) * width + 1, depth * width)
    end
    for back, found in ipairs(redis.call('HMGET', key, unpack(members))) do
      if found and tonumber(found) ~= {ON_THE_WAY} then return top - back + 1, tonumber(found) end
    end
  end
  return 0, 0
end
local holdings, shared, blocks, on_device, tier = {{}}, 0, 0, 0, 0
for i, key in ipairs(KEYS) do
  shared, tier = longest(key, #chain / width, shared, math.huge)
  blocks = shared
  if tier == {ON_THE_WAY} then blocks, tier = last_snapshot(key, shared) end
  on_device = tier == 0 and blocks or longest(key, blocks - 1, on_device, 0)
  holdings[i] = struct.pack('{_HOLDING.format}', blocks, on_device, tier)
end
return table.concat(holdings)
""")


class Directory:
    def __init__(self, url: str) -> None:
        self._redis = RedisClient(url, "routing on remembered prefixes", _DEADLINE_S)

    @property
    def reachable(self) -> bool:
        return self._redis.reachable

    async def holdings(
        self, hashes: list[bytes], boot_ids: Sequence[str] = ()
    ) -> dict[str, Holding] | None:
        """Of the workers that hold any of the chain; None if Redis is down or late."""
        chain = b"".join([block_hash[:MEMBER_BYTES] for block_hash in hashes])
        try:
            reply = await self._redis.run(_HOLDINGS, [*map(key_of, boot_ids or [""])], chain)
        except RedisUnavailableError:
            return None
        rows = zip(boot_ids, _HOLDING.iter_unpack(reply), strict=False)
        return {boot_id: Holding(*row) for boot_id, row in rows if row[0]}

    async def close(self) -> None:
        await self._redis.close()
