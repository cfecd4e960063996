"""The store's own connection to Redis, so that a large record never delays a prefix look-up."""

import functools
from typing import Any

from splitserve.core.errors import UnavailableError
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError, Script

_DEADLINE_S = 2.0
_script = functools.cache(Script)


class Connections:
    def __init__(self, url: str) -> None:
        self._redis = RedisClient(url, "responses are neither stored nor read", _DEADLINE_S)

    async def ask(self, _: str, source: str, __: int, *arguments: str | bytes | int) -> Any:
        try:
            return await self._redis.run(_script(source), ["splitserve:responses"], *arguments)
        except RedisUnavailableError:
            raise UnavailableError(
                "the Redis that stores responses cannot be used now; try again"
            ) from None

    async def close(self) -> None:
        await self._redis.close()
