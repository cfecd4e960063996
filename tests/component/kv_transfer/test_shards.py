"""Reads between pools that split their KV heads differently, over the real transports."""

import asyncio
import contextlib
import itertools

import pytest
import torch

from splitserve.config import Config
from splitserve.engine.ranks import Ranks
from splitserve.kv_transfer.grpc_transport import GrpcTransport
from splitserve.kv_transfer.transport import Place, TransferError, all_ended, pieces
from splitserve.kv_transfer.ucx import UcxTransport
from splitserve.rpc.channels import Channels
from splitserve.v1.transfer_pb2 import PoolEndpoint
from splitserve.v1.transfer_pb2_grpc import add_BlockSourceServicer_to_server

HEADS, SIZES = 6, (1, 2, 3, 12)


def shares(ranks):
    return [Ranks(rank, ranks).share(HEADS) for rank in range(ranks)]


def endpoint(ranks):
    shards = [
        Place(rank, own.start).shard(str(rank), own.stop - own.start)
        for rank, own in enumerate(shares(ranks))
    ]
    return PoolEndpoint(shards=shards)


async def open_transport(stack, kind, pool, name, place):
    if kind == "ucx":
        transport = UcxTransport(pool, name, place)
    else:
        wire = Channels(Config())
        server, port = wire.server("127.0.0.1", 0, "--port")
        transport = GrpcTransport(pool, name, f"127.0.0.1:{port}", wire, 60, place)
        add_BlockSourceServicer_to_server(transport, server)
        await server.start()
        stack.push_async_callback(server.stop, None)
    stack.push_async_callback(transport.close)
    return transport


@pytest.mark.parametrize("kind", ["ucx", "grpc"])
async def test_each_rank_gets_its_heads_and_nothing_else_changes(kind):
    whole = torch.randint(1, 256, (5, HEADS, 2, 37), dtype=torch.uint8)
    async with contextlib.AsyncExitStack() as stack:
        workers = {size: [] for size in SIZES}
        for size, ranks in workers.items():
            for rank, own in enumerate(shares(size)):
                pool, place = whole[:, own].clone().contiguous(), Place(rank, own.start)
                transport = await open_transport(stack, kind, pool, f"{size}-{rank}", place)
                ranks.append((own, pool, transport))
        for source, reader in itertools.permutations(SIZES, 2):
            shards = [transport.endpoint.shards[0] for *_, transport in workers[source]]
            for own, pool, transport in workers[reader]:
                pool[3:] = 0
                await transport.read(PoolEndpoint(shards=shards), [2, 0], [3, 4])
                assert torch.equal(pool, whole[[0, 1, 2, 2, 0], own]), (source, reader)


def test_readers_spread_over_the_ranks_that_hold_the_same_head():
    source = endpoint(12)
    read = [piece.source.rank for own in endpoint(12).shards for piece in pieces(own, source)]
    assert read == list(range(12))


def test_a_peer_that_lacks_a_head_is_refused():
    source = endpoint(3)
    del source.shards[1]
    with pytest.raises(TransferError, match="holds KV head 2"):
        pieces(endpoint(1).shards[0], source)


async def test_a_read_fails_only_once_all_its_parts_have_ended():
    failed, slow = asyncio.Future(), asyncio.Future()
    failed.set_exception(TransferError("cut"))
    read = asyncio.create_task(all_ended(failed, slow))
    for _ in range(10):
        await asyncio.sleep(0)
    assert not read.done()
    slow.set_result(None)
    with pytest.raises(TransferError, match="cut"):
        await read
