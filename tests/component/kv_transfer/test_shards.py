"""Reads between pools that split their KV heads differently, over the real transports."""

import asyncio
import contextlib
import itertools

import pytest
import torch

from splitserve.config import Config
from splitserve.core.cache_layout import CacheGroup, CacheLayout
from splitserve.kv_transfer.grpc_transport import GrpcTransport
from splitserve.kv_transfer.pool_bytes import PoolBytes
from splitserve.kv_transfer.shards import Place, plan_read
from splitserve.kv_transfer.transport import TransferError, all_ended
from splitserve.kv_transfer.ucx import UcxTransport
from splitserve.rpc.channels import Channels
from splitserve.v1.transfer_pb2 import PoolEndpoint
from splitserve.v1.transfer_pb2_grpc import add_BlockSourceServicer_to_server

HEADS, SIZES = 6, (1, 2, 3, 12)
KV = CacheGroup(parts=HEADS, part_bytes=74)
STATE = CacheGroup("state", parts=12, part_bytes=100)  # its blocks differ in number by ranks


def endpoint(ranks):
    size = KV.rank_bytes(ranks)
    return PoolEndpoint(shards=[Place(r, ranks).shard(str(r), size) for r in range(ranks)])


def share(whole, group, rank, ranks):
    own = group.own_parts(rank, ranks)
    return whole[..., own.start : own.stop, :].flatten(-2)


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
    whole = torch.randint(1, 256, (12, HEADS, KV.part_bytes), dtype=torch.uint8)
    state = torch.randint(1, 256, (STATE.parts, STATE.part_bytes), dtype=torch.uint8)
    async with contextlib.AsyncExitStack() as stack:
        workers = {size: [] for size in SIZES}
        for size, ranks in workers.items():
            for rank in range(size):
                pool, place = share(whole, KV, rank, size).clone().contiguous(), Place(rank, size)
                transport = await open_transport(stack, kind, pool, f"{size}-{rank}", place)
                memory, own = PoolBytes(pool), share(state, STATE, rank, size).numpy().tobytes()
                count = CacheLayout(1, (KV, STATE), size).state_blocks
                memory.put(memory.spans([7, 5, 6][:count], len(own)), own)
                ranks.append((pool, memory, own, count, transport))
        for source, reader in itertools.permutations(SIZES, 2):
            peer = PoolEndpoint(shards=[each[-1].endpoint.shards[0] for each in workers[source]])
            for rank, (pool, memory, own, count, transport) in enumerate(workers[reader]):
                pool[3:5] = pool[8:] = 0
                await transport.read(KV, peer, [2, 0], [3, 4])
                assert torch.equal(pool[:5], share(whole[[0, 1, 2, 2, 0]], KV, rank, reader))
                remote, local = [7, 5, 6][: workers[source][0][3]], [9, 11, 8][:count]
                await transport.read(STATE, peer, remote, local)
                assert memory.get(memory.spans(local, len(own))) == own, (source, reader)
                assert pool[8:].count_nonzero() == len(own)


def test_readers_spread_over_the_ranks_that_hold_the_same_head():
    source = endpoint(12)
    plans = [plan_read(KV, own, source, [0], [0]) for own in endpoint(12).shards]
    assert [piece.source.rank for plan in plans for piece in plan] == list(range(12))


def test_a_peer_that_lacks_a_head_is_refused():
    source = endpoint(3)
    del source.shards[1]
    with pytest.raises(TransferError, match="holds part 2 of the full cache"):
        plan_read(KV, endpoint(1).shards[0], source, [0], [0])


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
