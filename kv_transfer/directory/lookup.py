"""Asks Redis who holds how much of a prompt, in one round trip, whatever the fleet's size."""

import asyncio
import heapq
import random
from collections.abc import Sequence

from splitserve.core.holding import Holding
from splitserve.kv_transfer.directory.layout import (
    STEM_BYTES,
    Shard,
    shard_number,
    shards_of,
)
from splitserve.kv_transfer.directory.lookup_script import BEST_HOLDERS, HOLDING, LOOK_UP
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError

_DEADLINE_S = 0.1


class Directory:
    def __init__(self, url: str) -> None:
        self._redis = RedisClient(url, "routing on remembered prefixes", _DEADLINE_S)
        self._shards = shards_of(self._redis.is_cluster)

    async def answers(self) -> bool:
        """Whether every shard answers a look-up in time."""
        replies = await asyncio.gather(*(self._ask(shard, b"", ()) for shard in self._shards))
        return None not in replies

    async def holdings(
        self, chain: list[bytes], boot_ids: Sequence[str] = ()
    ) -> dict[str, Holding] | None:
        """Of those of `boot_ids` that hold any of the chain, and of a few of the best others.

        Of many that are about equal, it gives other ones each time. It gives None if Redis is down
        or late. Its cost grows with `boot_ids`.
        """
        shard = self._shards[shard_number(chain[0], len(self._shards)) if chain else 0]
        stems = b"".join([block_hash[:STEM_BYTES] for block_hash in chain])
        if (reply := await self._ask(shard, stems, boot_ids)) is None:
            return None
        holdings = map(Holding._make, HOLDING.iter_unpack(reply[0]))
        found = dict(zip(reply[1].decode().split(), holdings, strict=True))
        named = {boot_id: found.pop(boot_id) for boot_id in boot_ids if boot_id in found}
        best = heapq.nlargest(BEST_HOLDERS, found, key=found.__getitem__)
        return named | {boot_id: found[boot_id] for boot_id in best}

    async def close(self) -> None:
        await self._redis.close()

    async def _ask(self, shard: Shard, stems: bytes, boot_ids: Sequence[str]) -> list[bytes] | None:
        head = shard.runs, stems, random.getrandbits(31)
        try:
            reply: list[bytes] = await self._redis.run(LOOK_UP, shard.index_keys, *head, *boot_ids)
        except RedisUnavailableError:
            return None
        return reply
