"""Checks that Redis can hold the prefix directory."""

import asyncio
import time

from splitserve.core.check import Check
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError, Script

_TIMEOUT_S = 3.0
# The directory needs scripts that write. This one counts as a write, and changes nothing.
_WRITE = Script("return redis.call('EXPIRE', KEYS[1], 1)")
_KEYS = [f"splitserve:doctor:{number}" for number in range(64)]  # spread over a cluster's nodes
_ADVICE = "check redis_url, and that it names a primary that allows scripts"


async def check_redis(url: str) -> Check:
    """The outcome never holds the URL's password."""
    try:
        redis = RedisClient(url, None, _TIMEOUT_S)
    except StartupError as error:
        return Check("redis", "fail", str(error))
    try:
        causes = await asyncio.gather(*(_write(redis, key) for key in _KEYS))
        began_s = time.perf_counter()
        causes[0] = causes[0] or await _write(redis, _KEYS[0])
        took_ms = (time.perf_counter() - began_s) * 1e3
        for key, cause in zip(_KEYS, causes, strict=True):
            if cause:
                advice = "" if "redis_url" in cause else f": {_ADVICE}"
                return Check("redis", "fail", f"cannot use {redis.place_of(key)} ({cause}){advice}")
        places = set(map(redis.place_of, _KEYS))
        others = f", as do {len(places) - 1} more of the cluster" if len(places) > 1 else ""
        first = redis.place_of(_KEYS[0])
        return Check("redis", "ok", f"{first} answers in {took_ms:.1f} ms{others}")
    finally:
        await redis.close()


async def _write(redis: RedisClient, key: str) -> str | None:
    """Gives the cause if it fails."""
    try:
        await redis.run(_WRITE, [key])
    except RedisUnavailableError as error:
        return error.cause
    return None
