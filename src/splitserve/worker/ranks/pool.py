"""The ranks' pools as one, for hand-offs, tiers and probes. Only a tier's bytes pass the first."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import torch

from splitserve.core.cache_layout import CacheGroup, CacheLayout
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.pool_bytes import PoolBytes
from splitserve.kv_transfer.probe import Measured, Prober
from splitserve.kv_transfer.transport import TransferError, Transport, all_ended
from splitserve.v1.transfer_pb2 import PoolEndpoint
from splitserve.worker.ranks.connection import RankConnection, RankLostError
from splitserve.worker.ranks.group import RankGroup

_OPEN_S = 120


class RankedTransport:
    """Each rank reads its own parts, and a read has ended only once it has on all."""

    def __init__(
        self, own: Transport, others: list[RankConnection], endpoint: PoolEndpoint
    ) -> None:
        self.endpoint = endpoint
        self.on_read: Callable[[PoolEndpoint], None] = lambda _: None
        self._own = own
        self._others = others

    @classmethod
    async def open(cls, own: Transport, group: RankGroup, probed: CacheGroup) -> "RankedTransport":
        endpoint = PoolEndpoint(boot_id=own.endpoint.boot_id, shards=own.endpoint.shards)
        try:
            async with asyncio.timeout(_OPEN_S):
                opened = await all_ended(*(other.ask("open", probed) for other in group.others))
        except TimeoutError:
            raise StartupError(f"its ranks did not open their pools in {_OPEN_S} s") from None
        for other, (shard, status) in zip(group.others, opened, strict=True):
            endpoint.shards.append(shard)
            other.status = status
        return cls(own, group.others, endpoint)

    def describe(self) -> str:
        return _describe(
            [self._own.describe(), *(other.status.transport for other in self._others)]
        )

    def peer_lanes(self) -> set[str] | None:
        return _lanes([self._own.peer_lanes(), *(other.status.lanes for other in self._others)])

    def twin(self, pool: torch.Tensor) -> AbstractAsyncContextManager[Transport]:
        return self._own.twin(pool)

    async def read(
        self,
        group: CacheGroup,
        source: PoolEndpoint,
        remote_blocks: Sequence[int],
        local_blocks: Sequence[int],
    ) -> None:
        read = group, source, list(remote_blocks), list(local_blocks)

        async def read_at(other: RankConnection) -> None:
            other.status = await _transferring(other.ask("read", *read))

        await all_ended(*map(read_at, self._others), self._own.read(*read))
        self.on_read(source)

    async def close(self) -> None:
        await self._own.close()


class RankedProber(Prober):
    """All ranks read at once, as in a hand-off."""

    def __init__(
        self, own: Transport, pool: torch.Tensor, group: CacheGroup, others: list[RankConnection]
    ) -> None:
        super().__init__(own, pool, group)
        self._others = others

    async def _measure(self, source: PoolEndpoint, count: int) -> Measured:
        probes = [_transferring(other.ask("probe", source, count)) for other in self._others]
        found: list[Measured] = await all_ended(super()._measure(source, count), *probes)
        return Measured(
            _describe([each.transport for each in found]),
            _lanes([each.lanes for each in found]),
            sum(each.read_bytes for each in found),
            max(each.read_s for each in found),
        )


class RankedBytes:
    """A block as one rank alone would hold it, so what a tier stores suits any number."""

    def __init__(
        self, pool: torch.Tensor, layout: CacheLayout, others: list[RankConnection]
    ) -> None:
        self._own = PoolBytes(pool)
        self._layout = layout
        self._others = others

    def get(self, blocks: Sequence[int], group: int) -> memoryview:
        size, starts = self._shares(group)
        spans = self._own.spans(blocks, size)
        sources = [o for o in self._others if starts[o.rank] != starts[o.rank - 1]]
        answers = [other.call("get", spans) for other in sources]
        own = self._own.get(spans)
        return memoryview(b"".join([own, *(a.result() for a in answers)])) if answers else own

    def put(self, blocks: Sequence[int], group: int, data: memoryview) -> None:
        size, starts = self._shares(group)
        spans = self._own.spans(blocks, size)
        answers = [
            other.call("put", spans, bytes(data[starts[other.rank] :][:size]))
            for other in self._others
        ]
        self._own.put(spans, data[:size])
        for error in [answer.exception() for answer in answers]:  # waits for all
            if error:
                raise error

    def _shares(self, index: int) -> tuple[int, list[int]]:
        """The bytes that each rank holds, and where in the whole each rank's begin."""
        group, ranks = self._layout.groups[index], self._layout.ranks
        firsts = (group.own_parts(rank, ranks).start for rank in range(ranks))
        return group.rank_bytes(ranks), [first * group.part_bytes for first in firsts]


async def _transferring(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except RankLostError as error:
        raise TransferError(str(error)) from error


def _describe(transports: list[str]) -> str:
    return "+".join(sorted(set(transports)))


def _lanes(of_ranks: list[set[str] | None]) -> set[str] | None:
    return None if None in of_ranks else {lane for lanes in of_ranks for lane in lanes or ()}
