"""Asks Redis how much of a prompt each worker holds, in one round trip."""

import asyncio
import logging
import time

from redis import ConnectionError as RedisConnectionError
from redis import RedisError
from redis.asyncio.connection import AbstractConnection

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
    """Every request waits for this, so it uses bare connections: the client doubles the time."""

    def __init__(self, url: str) -> None:
        self.reachable = True
        self._pool = connect(url, timeout_s=None).connection_pool  # only makes connections
        self._idle: list[AbstractConnection] = []
        self._retry_at_s = 0.0

    async def longest_prefixes(self, hashes: list[bytes], boot_ids: list[str]) -> list[int] | None:
        """In blocks, for each worker; None if Redis does not answer in time."""
        if time.monotonic() < self._retry_at_s:
            return None
        members = [member_of(block_hash) for block_hash in hashes]
        arguments = [len(boot_ids), *map(key_of, boot_ids), b"".join(members), len(members[0])]
        try:
            async with asyncio.timeout(_DEADLINE_S):
                lengths = await self._evaluate(arguments)
        except (RedisError, OSError) as error:
            if self.reachable:
                cause = str(error) or "timed out"
                logger.warning("Redis does not answer (%s): routing on remembered prefixes", cause)
            self.reachable, self._retry_at_s = False, time.monotonic() + _RETRY_S
            return None
        self.reachable = True
        return lengths

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    async def _evaluate(self, arguments: list[object]) -> list[int]:
        while True:
            reused = bool(self._idle)
            connection = self._idle.pop() if reused else self._pool.make_connection()  # type: ignore[no-untyped-call]
            try:
                await connection.send_command("EVAL", _LONGEST_PREFIXES, *arguments)
                lengths: list[int] = await connection.read_response()
            except BaseException as error:  # its reply may still come, so it is not used again
                await connection.disconnect(nowait=True)
                if not (reused and isinstance(error, RedisConnectionError)):  # closed while idle
                    raise
            else:
                self._idle.append(connection)
                return lengths
