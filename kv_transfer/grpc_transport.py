"""Moves blocks through gRPC, for machines where NIXL cannot be installed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

import grpc
import torch

from splitserve.core.cache_layout import CacheGroup
from splitserve.kv_transfer.connections import Connections
from splitserve.kv_transfer.pool_bytes import PoolBytes, Span
from splitserve.kv_transfer.shards import ONLY, Place, ShardRead, plan_read
from splitserve.kv_transfer.transport import TransferError, all_ended
from splitserve.rpc.channels import Channels
from splitserve.v1.transfer_pb2 import PoolEndpoint, ReadBlocksRequest, ReadBlocksResponse
from splitserve.v1.transfer_pb2_grpc import BlockSourceServicer, BlockSourceStub

_MESSAGE_BYTES = 2 * 2**20


class GrpcTransport(BlockSourceServicer):
    """Peers can read the pool once this is added to the gRPC server at `address`."""

    def __init__(
        self,
        pool: torch.Tensor,
        boot_id: str,
        address: str,
        channels: Channels,
        timeout_s: float,
        place: Place = ONLY,
    ) -> None:
        self._place = place
        self._shard = place.shard(boot_id, pool[0].nbytes, grpc_address=address)
        self.endpoint = PoolEndpoint(boot_id=boot_id, shards=[self._shard])
        self.on_read: Callable[[PoolEndpoint], None] = lambda _: None
        self._pool = PoolBytes(pool)
        self._channels = channels
        self._timeout_s = timeout_s
        self._peers: Connections[grpc.aio.Channel] = Connections(lambda c: c.close())

    def describe(self) -> str:
        return "grpc"

    def peer_lanes(self) -> set[str]:
        return {"tcp"}

    @contextlib.asynccontextmanager
    async def twin(self, pool: torch.Tensor) -> AsyncIterator["GrpcTransport"]:
        twin = GrpcTransport(pool, "", "", self._channels, self._timeout_s, self._place)
        try:
            yield twin
        finally:
            await twin.close()

    async def read(
        self,
        group: CacheGroup,
        source: PoolEndpoint,
        remote_blocks: Sequence[int],
        local_blocks: Sequence[int],
    ) -> None:
        pieces = plan_read(group, self._shard, source, remote_blocks, local_blocks)
        await all_ended(*map(self._read_piece, pieces))
        self.on_read(source)

    async def _read_piece(self, piece: ShardRead) -> None:
        source = piece.source
        if not source.grpc_address:
            raise TransferError("the peer's transport is ucx, and this worker's is grpc")
        lengths = piece.lengths.tolist()
        request = ReadBlocksRequest(
            boot_id=source.boot_id, offsets=piece.remote.tolist(), lengths=lengths
        )
        remaining = _messages(zip(piece.local.tolist(), lengths, strict=True))
        try:
            async with self._peers.use(
                source.boot_id, lambda: self._channels.channel(source.grpc_address)
            ) as channel:
                async for response in BlockSourceStub(channel).ReadBlocks(
                    request, timeout=self._timeout_s, metadata=self._channels.metadata
                ):
                    await asyncio.to_thread(self._pool.put, remaining.pop(0), response.data)
        except grpc.aio.AioRpcError as error:
            raise TransferError(f"gRPC read failed: {error.code().name.lower()}") from error
        if remaining:
            raise TransferError(f"gRPC read ended {len(remaining)} messages short")

    async def close(self) -> None:
        await self._peers.close()

    async def ReadBlocks(
        self, request: ReadBlocksRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[ReadBlocksResponse]:
        if request.boot_id != self.endpoint.boot_id:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the worker has restarted")
        spans = list(zip(request.offsets, request.lengths, strict=False))
        if max(map(sum, spans), default=0) > self._pool.blocks * self._pool.block_bytes:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "no such block")
        for message in _messages(spans):
            data = await asyncio.to_thread(self._pool.get, message)
            yield ReadBlocksResponse(data=bytes(data))


def _messages(spans: Iterable[Span]) -> list[list[Span]]:
    """Both ends cut a read in the same places, since they go by the lengths alone."""
    messages: list[list[Span]] = []
    room = 0
    for offset, length in spans:
        if not messages or length > room:
            messages.append([])
            room = _MESSAGE_BYTES
        messages[-1].append((offset, length))
        room -= length
    return messages
