"""Re-shards by KV head: which of a peer's ranks each rank reads, and what from each."""

import asyncio
from collections.abc import Awaitable
from typing import Any, NamedTuple, TypeVar

from splitserve.kv_transfer.transport import TransferError
from splitserve.v1.transfer_pb2 import PoolEndpoint, PoolShard

Result = TypeVar("Result")


class Place(NamedTuple):
    """Of a rank's pool in its worker's."""

    rank: int
    first_head: int

    def shard(self, boot_id: str, heads: int, **transport: Any) -> PoolShard:
        return PoolShard(boot_id=boot_id, heads=heads, **self._asdict(), **transport)


FIRST = Place(0, 0)


class ShardRead(NamedTuple):
    """A run of heads, which is contiguous in a block on both sides."""

    source: PoolShard
    remote_head: int  # this and the next count from their own shard's first
    local_head: int
    heads: int


def pieces(own: PoolShard, source: PoolEndpoint) -> list[ShardRead]:
    """Where several of the source's ranks hold a head, readers spread over them."""
    found, head, end = [], own.first_head, own.first_head + own.heads
    while head < end:
        if not (holders := [s for s in source.shards if 0 <= head - s.first_head < s.heads]):
            raise TransferError(f"no rank of the peer holds KV head {head}")
        holder = holders[own.rank % len(holders)]
        heads = min(end, holder.first_head + holder.heads) - head
        found.append(ShardRead(holder, head - holder.first_head, head - own.first_head, heads))
        head += heads
    return found


async def all_ended(*reads: Awaitable[Result]) -> list[Result]:
    """Raises the first failure, but only once no read can write any more."""
    if len(reads) == 1:
        return [await reads[0]]
    results = []
    for outcome in await asyncio.gather(*reads, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
