"""What a worker needs from a transport, and how a read is split by KV head among ranks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from splitserve.v1.transfer_pb2 import PoolEndpoint, PoolShard

Result = TypeVar("Result")


class TransferError(Exception):
    """A read failed, and will write nothing more."""


class Transport(Protocol):
    endpoint: PoolEndpoint  # what peers need to read this worker's pool
    on_read: Callable[[PoolEndpoint], None]  # told of each read from a peer that succeeds

    def describe(self) -> str:
        """The transport in use, for operators."""

    def peer_lanes(self) -> set[str] | None:
        """The lanes of its connections with peers, whoever opened them. None if it cannot tell."""

    def twin(self, pool: torch.Tensor) -> AbstractAsyncContextManager["Transport"]:
        """One of its kind with no connections yet, to read into another pool."""

    async def read(
        self, source: PoolEndpoint, remote_blocks: Sequence[int], local_blocks: Sequence[int]
    ) -> None:
        """Copy a peer's blocks into this pool: the heads that it holds, from whichever rank.

        Never cancel it: bytes may land in `local_blocks` until it returns or raises.
        """

    async def close(self) -> None: ...


class Place(NamedTuple):
    """Which part of its worker's KV heads a rank holds."""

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
        holders = [s for s in source.shards if 0 <= head - s.first_head < s.heads]
        if not holders:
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
