"""How the directory lies in Redis: one expiring set of block hashes for each boot of a worker.

A dead worker's entries go with one key, and no set outgrows its worker's pool.
"""

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from splitserve.errors import StartupError

TTL_S = 15
TIMEOUT_S = 2.0


def key_of(boot_id: str) -> str:
    return f"splitserve:v1:blocks:{boot_id}"


def member_of(block_hash: bytes) -> bytes:
    return block_hash[:12]  # a collision only misplaces a request: workers compare whole hashes


def connect(url: str, timeout_s: float | None = TIMEOUT_S) -> Redis:
    try:
        client: Redis = Redis.from_url(
            url,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            retry=Retry(NoBackoff(), 0),
        )
    except ValueError as error:
        raise StartupError(f"redis_url: {error}") from None
    return client
