"""Writes a worker's changed runs to one shard, and all of them again if Redis has lost any."""

import itertools

from splitserve.kv_transfer.directory.layout import TTL_S, Shard
from splitserve.kv_transfer.directory.runs import ShardRuns
from splitserve.kv_transfer.directory.write_script import WRITE
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError

_SLICE_RUNS = 64  # under a millisecond of Redis, which look-ups queue behind, or of this loop


class ShardWriter:
    def __init__(self, redis: RedisClient, shard: Shard, boot_id: str, runs: ShardRuns) -> None:
        self.runs = runs
        self.key = shard.runs + boot_id
        self.workers = 1  # that publish to the shard, as of the last sweep
        self._redis = redis
        self._index = shard.index_keys
        self._boot_id = boot_id
        self._numbers = itertools.count(1)
        self._confirmed = 0  # the last write that Redis is known to have; with none, it starts anew

    def start_afresh(self) -> None:
        self._confirmed = 0
        self.runs.change_all()

    async def write(self, sweep: int) -> bool:
        """One slice, even if empty, which puts off the expiry. Gives whether more should follow.

        It also checks about so many entries of the index.
        """
        taken, number = self.runs.take_changed(_SLICE_RUNS), next(self._numbers)
        head = self._boot_id, self._confirmed, number, TTL_S, sweep
        content = itertools.chain.from_iterable(map(self.runs.encode, taken))
        try:
            workers = await self._redis.run(WRITE, [*self._index, self.key], *head, *content)
        except RedisUnavailableError:
            self.runs.changed.update(dict.fromkeys(taken))
            if len(self.runs.changed) > 2 * len(self.runs.runs) + _SLICE_RUNS:
                self.start_afresh()  # or the runs that come and go in an outage would pile up
            return False
        if not workers:
            self.start_afresh()
            return False
        self._confirmed = number
        self.workers = workers if sweep else self.workers
        return bool(self.runs.changed)
