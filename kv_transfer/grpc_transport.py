"""Moves blocks through gRPC, for machines where NIXL cannot be installed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import grpc
import torch

from splitserve.kv_transfer.connections import Connections
from splitserve.kv_transfer.pool_bytes import PoolBytes
from splitserve.kv_transfer.transport import (
    FIRST,
    Place,
    ShardRead,
    TransferError,
    all_ended,
    pieces,
)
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
        place: Place = FIRST,
    ) -> None:
        self._place = place
        self._shard = place.shard(boot_id, pool.shape[1], grpc_address=address)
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
        self, source: PoolEndpoint, remote_blocks: Sequence[int], local_blocks: Sequence[int]
    ) -> None:
        wanted = pieces(self._shard, source)
        await all_ended(*(self._read_piece(p, remote_blocks, local_blocks) for p in wanted))
        self.on_read(source)

    async def _read_piece(
        self, piece: ShardRead, remote_blocks: Sequence[int], local_blocks: Sequence[int]
    ) -> None:
        source = piece.source
        if not source.grpc_address:
            raise TransferError("the peer's transport is ucx, and this worker's is grpc")
        request = ReadBlocksRequest(
            boot_id=source.boot_id,
            blocks=remote_blocks,
            first_head=piece.remote_head,
            heads=piece.heads,
        )
        remaining, span = list(local_blocks), self._pool.span(piece.local_head, piece.heads)
        try:
            async with self._peers.use(
                source.boot_id, lambda: self._channels.channel(source.grpc_address)
            ) as channel:
                async for response in BlockSourceStub(channel).ReadBlocks(
                    request, timeout=self._timeout_s, metadata=self._channels.metadata
                ):
                    stored = await asyncio.to_thread(self._store, response.data, remaining, span)
                    del remaining[:stored]
        except grpc.aio.AioRpcError as error:
            raise TransferError(f"gRPC read failed: {error.code().name.lower()}") from error
        if remaining:
            raise TransferError(f"gRPC read ended {len(remaining)} blocks short")

    async def close(self) -> None:
        await self._peers.close()

    async def ReadBlocks(
        self, request: ReadBlocksRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[ReadBlocksResponse]:
        if request.boot_id != self.endpoint.boot_id:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the worker has restarted")
        if max(request.blocks, default=0) >= self._pool.blocks:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "no such block")
        if not 0 < request.heads <= self._pool.heads - request.first_head:
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "no such heads")
        span = self._pool.span(request.first_head, request.heads)
        step = max(1, _MESSAGE_BYTES // (span.stop - span.start))
        for start in range(0, len(request.blocks), step):
            data = await asyncio.to_thread(self._load, request.blocks[start : start + step], span)
            yield ReadBlocksResponse(data=data)

    def _load(self, blocks: list[int], span: slice) -> bytes:
        return b"".join(self._pool.get(block, span) for block in blocks)

    def _store(self, data: bytes, blocks: list[int], span: slice) -> int:
        size: int = span.stop - span.start
        for block, start in zip(blocks, range(0, len(data), size), strict=False):
            self._pool.put(block, memoryview(data)[start : start + size], span)
        return len(data) // size
